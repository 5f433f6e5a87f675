"""Finds the rows that a `dedup` step leaves out, by exchanging 24 bytes of each row.

The first exchange brings equal fingerprints together. The second sends the id of each later copy
back to its task.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardmill.arrow.hashing import Hashes, fingerprint_rows
from shardmill.chunks import Chunk
from shardmill.io_connectors.scan import Task
from shardmill.pipelines.exchange import MOST_BUCKETS, RUN_BYTES, Bucket, Spill, even_starts
from shardmill.pipelines.job import Job, TaskReport, Work
from shardmill.pipelines.processor import Processor
from shardmill.pipelines.reader import ROW_BITS, row_ids
from shardmill.pipelines.stages import Exchange, Reduce, Stage, State
from shardmill.pipelines.tally import Tally
from shardmill.transforms.rows.steps import Dedup, RowStep, Steps, key_of

_SOURCE_BYTES_PER_BUCKET = 64 << 20
_ROW_BYTES = 24


def dedups_in(lists: Iterable[Steps]) -> list[Steps]:
    """Each distinct run of steps that ends in `dedup`, after those that it depends on."""
    runs = (own[:end] for own in lists for end, s in enumerate(own, 1) if isinstance(s, Dedup))
    return list({key_of(steps): steps for steps in runs}.values())


def dedup_stages(job: Job, steps: Steps, tasks: Sequence[Task]) -> list[Stage]:
    """Adds the duplicates of the last of `steps` to the state."""
    before = replace(job, processor=job.processor.up_to(steps[:-1]))
    read = functools.partial(_read, before, steps[-1], fingerprint_buckets(tasks))
    name = f"Finding duplicates by {', '.join(steps[-1].columns() or ['all columns'])}"
    return [
        job.each_task(name, tasks, read),
        Reduce(functools.partial(_settle, job)),
        *compare_stages(steps, tasks, job.spill),
    ]


def _read(
    job: Job, step: RowStep, buckets: Hashes, work: Work, tally: Tally, _: State, spill: Spill
) -> None:
    spill_fingerprints(job.processor, step, job.selected(work, tally), buckets, spill)


def _settle(job: Job, reports: list[TaskReport], state: State) -> State:
    job.settle(reports)
    return state


def fingerprint_buckets(tasks: Sequence[Task]) -> Hashes:
    size = sum(task.size for task in tasks)
    return even_starts(min(size // _SOURCE_BYTES_PER_BUCKET + 1, MOST_BUCKETS))


def spill_fingerprints(
    processor: Processor, step: RowStep, chunks: Iterable[Chunk], buckets: Hashes, spill: Spill
) -> None:
    """One half of each fingerprint is the row's key."""

    def flush() -> None:
        keys, rest, ids = np.concatenate(waiting).T
        spill.add_by_key(pa.record_batch({"rest": rest, "id": ids}), keys, buckets)
        waiting.clear()

    waiting: list[Hashes] = []
    for chunk in chunks:
        fingerprints = fingerprint_rows(processor.columns(chunk.batch, step.columns()))
        waiting.append(np.column_stack([fingerprints, row_ids(chunk.batch)]))
        if sum(map(len, waiting)) * _ROW_BYTES > RUN_BYTES:
            flush()
    if waiting:
        flush()


def compare_stages(steps: Steps, tasks: Sequence[Task], folder: str) -> list[Stage]:
    """They follow a stage that has spilled the fingerprints of `tasks`."""
    first_ids = np.array([task.first_partition << ROW_BITS for task in tasks], np.uint64)
    return [
        Exchange(functools.partial(_spill_later_copies, first_ids), spill=folder),
        Exchange(functools.partial(_sorted_ids, folder)),
        Reduce(functools.partial(_with_duplicates, key_of(steps))),
    ]


def _spill_later_copies(first_ids: Hashes, bucket: Bucket, _: State, spill: Spill) -> None:
    for batch, keys in bucket.by_key():
        rest, ids = batch["rest"].to_numpy(), batch["id"].to_numpy()
        order = np.lexsort([ids, rest, keys])
        is_later = (np.diff(keys[order]) == 0) & (np.diff(rest[order]) == 0)
        later = ids[order[1:][is_later]]
        spill.add_by_key(pa.record_batch({"id": later}), later, first_ids)


def _sorted_ids(folder: str, bucket: Bucket, _: State, __: Spill) -> Bucket:
    """Puts a task's ids in one place, so that the state has one entry for each task."""
    spill = Spill(folder, bucket.number)
    for _batch, ids in bucket.by_key():
        spill.add(bucket.number, pa.record_batch({"id": np.sort(ids)}))
    return Bucket(bucket.number, spill.finish())


def _with_duplicates(key: str, buckets: list[Bucket], state: State) -> State:
    by_task = {bucket.number: bucket for bucket in buckets}
    return replace(state, duplicates={**state.duplicates, key: by_task})
