"""The stages that find a `KeyedStep`'s results: one exchange by key, and one back to each task."""

import collections
import functools
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from shardmill.arrow.hashing import BatchHasher, Hashes
from shardmill.chunks import Chunk
from shardmill.errors import list_names
from shardmill.io_connectors.scan import Scan, Task, TypesWidened
from shardmill.io_connectors.source import TRAIN, Survey
from shardmill.limits import BATCH_BYTES
from shardmill.pipelines.exchange import MOST_BUCKETS, Bucket, Slice, Spill, even_starts
from shardmill.pipelines.job import Job, TaskReport, Work, lookups_of
from shardmill.pipelines.joined import JoinedSource
from shardmill.pipelines.near_duplicates import SHINGLES, NearDuplicates
from shardmill.pipelines.processor import Lookups, Processor
from shardmill.pipelines.reader import ROW_BITS
from shardmill.pipelines.stages import Exchange, Map, Reduce, Stage, State, run_in_threads
from shardmill.pipelines.tally import Tally
from shardmill.transforms.rows.dedup import Dedup, Deduplication
from shardmill.transforms.rows.join import RepeatedKey
from shardmill.transforms.rows.keyed import KeyedStep
from shardmill.transforms.rows.lookup import Lookup
from shardmill.transforms.rows.near_dedup import NearDedup
from shardmill.transforms.rows.steps import RowStep, Steps, key_of

_SOURCE_BYTES_PER_BUCKET = 16 << 20
_PART_BYTES = 2 * BATCH_BYTES
_BATCHES_A_PART = 16
_ROW = np.uint64((1 << ROW_BITS) - 1)


def keyed_in(lists: Iterable[Steps]) -> list[Steps]:
    """Each distinct run of steps that ends in a keyed one, after those that it depends on."""
    runs = (own[:end] for own in lists for end, step in enumerate(own, 1) if step.is_keyed)
    return list({key_of(steps): steps for steps in runs}.values())


@dataclass(frozen=True)
class _Exchange:
    """That of the last of `steps`. The tasks of a joined source follow the recipe's own."""

    processor: Processor
    steps: Steps
    first_ids: Hashes
    """Of the recipe's tasks."""
    buckets: Hashes
    joined: JoinedSource | None
    folder: str

    @classmethod
    def of(
        cls,
        processor: Processor,
        steps: Steps,
        tasks: Sequence[Task],
        joined: JoinedSource | None,
        folder: str,
    ) -> tuple["_Exchange", list[Task]]:
        """Also gives the tasks of its first pass."""
        work = [*tasks, *(joined.tasks if joined else ())]
        work = [replace(task, number=number) for number, task in enumerate(work)]
        # The bands of a short text are several times its size.
        size = sum(task.size for task in work) * (4 if isinstance(steps[-1], NearDedup) else 1)
        count = min(size // _SOURCE_BYTES_PER_BUCKET + 1, MOST_BUCKETS)
        first_ids = np.array([task.first_partition << ROW_BITS for task in tasks], np.uint64)
        return cls(processor, steps, first_ids, even_starts(count), joined, folder), work

    @property
    def step(self) -> KeyedStep:
        step = self.steps[-1]
        assert isinstance(step, KeyedStep)
        return step

    @property
    def _near_duplicates(self) -> NearDuplicates | None:
        if not isinstance(step := self.steps[-1], NearDedup):
            return None
        return NearDuplicates(step, self.buckets, self.first_ids, self.folder)

    def is_joined(self, task: Task) -> bool:
        return task.number >= len(self.first_ids)

    def send(self, task: Task, chunks: Iterable[Chunk], spill: Spill) -> Lookups:
        """`chunks` have been through the steps before, or are the joined source's.

        It returns what the task keeps for the later stages.
        """
        batches: Iterable[pa.RecordBatch]
        if near := self._near_duplicates:
            is_train = self.processor.source_splits[task.source] in (None, TRAIN)
            return near.send(task.number, is_train, chunks, spill)
        if self.joined and self.is_joined(task):
            batches = map(self.joined.exchanged, chunks)
        else:
            batches = (self.processor.exchanged(self.step, task.source, each) for each in chunks)
        keyed = ((each.drop_columns("key"), each["key"].to_numpy()) for each in batches)
        spill.add_all_by_key(keyed, self.buckets)
        return {}

    def stages(self) -> list[Stage]:
        """They follow the pass that sends, and add a lookup for each task to the state."""
        near, name = self._near_duplicates, f"Computing {self.steps[-1].name}"
        return [
            *(near.stages() if near else [Exchange(self._resolve, name=name, spill=self.folder)]),
            Exchange(functools.partial(_lookup_of, self.folder)),
            Reduce(functools.partial(_with_lookups, key_of(self.steps))),
        ]

    def _resolve(self, bucket: Bucket, _: State, spill: Spill) -> None:
        sides = list[Slice](), list[Slice]()
        for each in bucket.slices:
            sides[each.order[0] >= len(self.first_ids)].append(each)
        found = self.step.resolve(*(replace(bucket, slices=side) for side in sides))
        try:
            keyed = ((each, each["id"].to_numpy()) for each in found)
            spill.add_all_by_key(keyed, self.first_ids, sorts=True)
        except RepeatedKey as repeat:
            assert self.joined is not None
            raise self.joined.repeated_key(*repeat.args) from None


def _lookup_of(folder: str, bucket: Bucket, _: State, __: Spill) -> tuple[int, Lookup]:
    """Sorts what was found for one task's rows."""
    spill, hashers = (
        Spill(folder, bucket.number),
        collections.defaultdict[int, BatchHasher](BatchHasher),
    )
    try:
        for part in (part for runs in bucket.parts() for part in _merged(runs)):
            ids = part["id"].to_numpy()
            spill.add(bucket.number, part, (int(ids[0]), int(ids[-1])))
            # A partition's key stays the same when others are added before it.
            own = part.set_column(0, "id", pa.array(ids & _ROW))
            numbers, starts = np.unique(ids >> np.uint64(ROW_BITS), return_index=True)
            for number, start, stop in zip(numbers, starts, [*starts[1:], len(ids)], strict=True):
                hashers[int(number)].add(own[start:stop])
        keys = {number: hasher.key() for number, hasher in hashers.items()}
        return bucket.number, Lookup(spill.finish(), keys)
    finally:
        spill.discard()


def _merged(runs: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Takes batches that are each sorted by id. A `rank` orders the matches of one row."""
    ids = [run["id"].to_numpy() for run in runs]
    step = max(_PART_BYTES * sum(map(len, ids)) // sum(run.nbytes for run in runs), 1)
    cuts = np.unique(np.sort(np.concatenate(ids))[step::step])
    bounds = [[0, *np.searchsorted(own, cuts).tolist(), len(own)] for own in ids]
    names = [name for name in ("rank", "item", "id") if name in runs[0].schema.names]
    for part in range(len(cuts) + 1):
        own = [run[each[part] : each[part + 1]] for run, each in zip(runs, bounds, strict=True)]
        if len(batch := pa.concat_batches(own)):
            order = np.lexsort([batch[name].to_numpy() for name in names])
            yield batch.drop_columns([*names[:-2], "key"]).take(order)
    runs.clear()


def _with_lookups(key: str, found: list[tuple[int, Lookup]], state: State) -> State:
    others = {name: own for name, own in state.lookups.items() if name != SHINGLES}
    return replace(state, lookups={**others, key: dict(found)})


def _with_kept(kept: Sequence[Lookups], state: State) -> State:
    """`kept` is by task."""
    keys = dict.fromkeys(key for own in kept for key in own)
    added = {key: {task: own[key] for task, own in enumerate(kept) if key in own} for key in keys}
    return replace(state, lookups={**state.lookups, **added})


class _Findings:
    """Spills what costly steps find in a task, so that later passes need not run them again."""

    def __init__(self, folder: str, task: int) -> None:
        self._spills = collections.defaultdict[str, Spill](lambda: Spill(folder, task))
        self._waiting = collections.defaultdict[str, list[pa.RecordBatch]](list)

    def add(self, found: Sequence[tuple[str, pa.RecordBatch]]) -> None:
        for key, batch in found:
            waiting = self._waiting[key]
            is_full = len(waiting) >= _BATCHES_A_PART
            if is_full and waiting[-1]["id"][-1] != batch["id"][0]:
                self._spill(key)
            self._waiting[key].append(batch)

    def _spill(self, key: str) -> None:
        ids = (part := pa.concat_batches(self._waiting.pop(key)))["id"]
        self._spills[key].add(0, part, (ids[0].as_py(), ids[-1].as_py()))

    def finish(self) -> Lookups:
        for key in list(self._waiting):
            self._spill(key)
        return {key: Lookup(spill.finish()) for key, spill in self._spills.items()}

    def discard(self) -> None:
        for spill in self._spills.values():
            spill.discard()


def lookup_stages(
    job: Job, steps: Steps, tasks: Sequence[Task], sources: Mapping[int, JoinedSource]
) -> list[Stage]:
    """They add the lookups of the last of `steps` to the state. `sources` are by step."""
    exchange, work = _Exchange.of(
        job.processor, steps, tasks, sources.get(len(steps) - 1), job.spill
    )
    before = replace(job, processor=job.processor.before(steps))
    # The joined sources' surveys follow those of the recipe's own.
    surveys = {number: each.scan.surveys[0] for number, each in sources.items()}
    return [
        job.each_task(_name_of(steps[-1]), work, functools.partial(_send, before, exchange)),
        Reduce(functools.partial(_settle, job, exchange, surveys)),
        *exchange.stages(),
    ]


def _name_of(step: RowStep) -> str:
    if isinstance(step, NearDedup):
        return f"Finding near-duplicates by {list_names([step.column])}"
    doing = "Finding duplicates" if isinstance(step, Dedup) else f"Exchanging rows for {step.name}"
    return f"{doing} by {list_names(getattr(step, 'by', None) or ['all columns'])}"


def _send(
    job: Job, exchange: _Exchange, work: Work, tally: Tally, _: State, spill: Spill
) -> Lookups:
    findings = _Findings(exchange.folder, work.task.number)
    chunks = job.selected(work, tally, on_found=findings.add)
    if exchange.joined and exchange.is_joined(work.task):
        chunks = replace(job, reader=exchange.joined.reader).chunks(work.task)
    try:
        return {**exchange.send(work.task, chunks, spill), **findings.finish()}
    finally:
        findings.discard()


def _settle(
    job: Job,
    exchange: _Exchange,
    surveys: Mapping[int, Survey],
    reports: list[TaskReport],
    state: State,
) -> State:
    errors = (report.error for report in reports[len(exchange.first_ids) :])
    if wider := [error.surveys for error in errors if isinstance(error, TypesWidened)]:
        assert exchange.joined is not None
        (own,) = functools.reduce(Scan.widened, wider, exchange.joined.scan).surveys
        others = {**surveys, len(exchange.steps) - 1: own}
        raise TypesWidened([*job.reader.scan.surveys, *others.values()])
    job.settle(reports)
    return _with_kept([report.result for report in reports], state)


class _Folder:
    """Goes with its last user, but not with the copy that a forked process has of that."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="shardmill-")
        weakref.finalize(self, _remove_own, self.path, os.getpid())


def _remove_own(path: str, process: int) -> None:
    if process == os.getpid():
        shutil.rmtree(path, ignore_errors=True)


def find_lookups(
    processor: Processor,
    runs: Sequence[Steps],
    tasks: Sequence[Task],
    read: Callable[[Task], Iterable[Chunk]],
    sources: Mapping[int, JoinedSource] | None = None,
) -> Lookups:
    """Does the same in this process, among the rows that `read` gives, in a temporary folder.

    `sources` are by step. A join that has none there finds no match.
    """
    if not runs:
        return {}
    folder, state = _Folder(), State()
    for steps in runs:
        joined = sources.get(len(steps) - 1) if sources else None
        exchange, work = _Exchange.of(processor, steps, tasks, joined, folder.path)
        send = functools.partial(_send_here, exchange, read)
        sending: list[Stage] = [Map(send, work, spill=folder.path), Reduce(_with_kept)]
        state = run_in_threads([*sending, *exchange.stages()], state)
    found = lookups_of(state, range(len(tasks)))
    return {key: replace(lookup, owner=folder) for key, lookup in found.items()}


def _send_here(
    exchange: _Exchange,
    read: Callable[[Task], Iterable[Chunk]],
    task: Task,
    state: State,
    spill: Spill,
) -> Lookups:
    if exchange.joined and exchange.is_joined(task):
        return exchange.send(task, exchange.joined.chunks_of_fixed_types(task), spill)
    before, lookups = (
        exchange.processor.before(exchange.steps),
        lookups_of(state, [task.number]),
    )
    selected = (done for chunk in read(task) for done in before.select(chunk, lookups))
    return exchange.send(task, (done.inputs for done in selected), spill)


def needs_other_rows(processor: Processor) -> bool:
    """Whether a sample needs lookups. It can leave duplicates in."""
    return any(step.is_keyed and not isinstance(step, Deduplication) for step in processor.steps)


def lookups_among(processor: Processor, read: Sequence[tuple[Task, Sequence[Chunk]]]) -> Lookups:
    """For a sample, whose rows then see only each other, and no source that is too large."""
    runs = keyed_in([processor.steps]) if needs_other_rows(processor) else []
    tasks = [task for task, _ in read]
    return find_lookups(processor, runs, tasks, lambda task: read[task.number][1])
