"""Reads one split's source rows for one rank, each of which lists the partitions on its own."""

import contextlib
import errno
import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Ints
from shardmill.arrow.hashing import digest
from shardmill.cache import Cache
from shardmill.chunks import Chunk
from shardmill.errors import DataError, StorageError, UsageError, list_names
from shardmill.io_connectors.files.source import FilePartition
from shardmill.io_connectors.scan import Scan, Task, TypesWidened, make_tasks
from shardmill.io_connectors.source import (
    Partition,
    is_ordered,
    lacks_version,
    lists_alike,
)
from shardmill.pipelines.inputs import Inputs
from shardmill.pipelines.lookups import find_lookups, keyed_in
from shardmill.pipelines.processor import Lookups, Processor
from shardmill.pipelines.reader import TaskReader, content_hashes
from shardmill.storage.objects import Unavailable
from shardmill.threads import map_ahead
from shardmill.transforms.rows.steps import Steps
from shardmill.transforms.transform import FittedTransform

RETRY_SECONDS = (0.2, 1, 3, 10, 30)

_LASTING = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ENOTDIR)


def _may_pass(error: StorageError) -> bool:
    """Object storage tells which of its faults pass, and a file system's errno does."""
    cause = error.__cause__
    return isinstance(error, Unavailable) or (
        isinstance(cause, OSError) and cause.errno not in _LASTING
    )


def check_places(
    scan: Scan, steps: Steps, partitions: Sequence[Sequence[Partition]], has_folds: bool
) -> None:
    """A stream has given its rows by the time that another order would show."""
    names = [step.name for step in steps if step.goes_by_place] + ["target_mean"] * has_folds
    for source, own in zip(scan.sources, partitions, strict=True):
        if names and not all(is_ordered(source, each) for each in own):
            raise UsageError(
                f"stream: {names[0]} knows a row by its place, and {own[0].label} may come in "
                "another order each time. Give sample a by, give a sql source an order_by, choose "
                "the rows in a query, or build the dataset."
            )


def with_lookups(reader: "SplitReader", inputs: Inputs) -> "SplitReader":
    """Takes a pass for each keyed step, and keeps what that finds in a temporary folder."""
    plain = SplitReader(reader.reader, reader.processor.up_to(()))

    def read(task: Task) -> Iterator[Chunk]:
        return (chunk for chunk, _ in plain.chunks(task))

    runs, tasks = (
        keyed_in([(*reader.processor.steps, *reader.further)]),
        make_tasks(inputs.partitions, 0),
    )
    return replace(reader, lookups=find_lookups(reader.processor, runs, tasks, read, inputs.joined))


def owners_by_content(processor: Processor, batch: pa.RecordBatch, ranks: int) -> Ints:
    """The same for a row whatever its partition and its place."""
    names = (name for name in processor.schema.names if name in batch.schema.names)
    hashes = content_hashes(batch.select(list(names)))
    return (hashes % np.uint64(ranks)).astype(np.int64)


@dataclass(frozen=True)
class Share:
    """Which rows of its tasks a rank keeps. Of a task that is not named here, it keeps all."""

    rank: int = 0
    ranks: int = 1
    runs: Mapping[int, range] = field(default_factory=dict)
    """By the number of a task, the places of its rows."""
    by_content: frozenset[int] = frozenset()
    """The tasks of which it keeps the rows with its hashes."""

    def of(
        self, processor: Processor, task: Task, batch: pa.RecordBatch, rows: Ints, seen: int
    ) -> Ints:
        """`seen` counts the task's rows before these."""
        if task.number in self.by_content:
            return rows[owners_by_content(processor, batch, self.ranks)[rows] == self.rank]
        if (run := self.runs.get(task.number)) is None:
            return rows
        places = seen + np.arange(len(rows))
        within = (places >= run.start) & (places < run.stop)
        return rows[within & ((places - run.start) % run.step == 0)]


@dataclass(frozen=True)
class SplitReader:
    """Gives the selected rows of one split, or without `split` those of all."""

    reader: TaskReader
    processor: Processor
    further: Steps = ()
    """The variant's own steps."""
    lookups: Lookups = field(default_factory=dict)
    split: str | None = None
    share: Share = field(default_factory=Share)

    @property
    def scan(self) -> Scan:
        return self.reader.scan

    def replays(self, task: Task) -> bool:
        """Whether another process, with a listing of its own, gets the same rows in this order."""
        return lists_alike(self.scan.sources[task.source]) and self.is_ordered(task)

    def is_ordered(self, task: Task) -> bool:
        source = self.scan.sources[task.source]
        return all(is_ordered(source, each) for each in task.partitions)

    def chunks(self, task: Task) -> Iterator[tuple[Chunk, int]]:
        """Gives chunks with their bad rows, and how many source rows each stands for.

        After a fault it reads the task again, and passes over the chunks that it has given.
        """
        reader, given, waits = self, 0, iter(RETRY_SECONDS)
        while True:
            try:
                for number, each in enumerate(reader._chunks_once(task)):
                    if number >= given:
                        given, waits = given + 1, iter(RETRY_SECONDS)
                        yield each
                return
            except TypesWidened as wider:
                reader = replace(reader, reader=reader._revised(task, wider, given))
            except StorageError as error:
                is_lasting = not _may_pass(error)
                # Only a source that cannot simply be read again knows how to resume, and has tried.
                is_lasting |= not self.scan.sources[task.source].replays_in_order
                if is_lasting or (wait := next(waits, None)) is None:
                    raise
                time.sleep(wait)

    def _chunks_once(self, task: Task) -> Iterator[tuple[Chunk, int]]:
        seen, reads = 0, self.reader.chunks(task)
        for done in (
            each
            for read in reads
            for each in self.processor.select(read, self.lookups, task.source)
        ):
            chunk = done.inputs
            kept = self.processor.mask(self.further, chunk.batch, self.lookups)
            if self.split is not None:
                kept &= self.processor.in_split(self.split, task.source, chunk.batch)
            rows = np.flatnonzero(kept)
            mine = self.share.of(self.processor, task, chunk.batch, rows, seen)
            yield chunk if len(mine) == len(kept) else chunk.take(mine), done.counts.read
            seen += len(rows)

    def _revised(self, task: Task, wider: TypesWidened, given: int) -> TaskReader:
        """Takes a revision that changes neither the types nor any row that is out already."""
        before = self.scan
        after, first = before.widened(wider.surveys), task.partitions[0]
        changed = [column.name for column in after.schema if column not in list(before.schema)]
        if changed:
            raise DataError(
                f"{first.label}: the columns {list_names(changed)} are new here or have a wider "
                "type, and a stream's types are fixed. Declare them under columns."
            )
        is_cut = any(isinstance(p, FilePartition) and (p.start or p.stop) for p in task.partitions)
        if is_cut or given:
            raise DataError(
                f"{first.label}: the rows here are not laid out or spelt as the sample's were, and "
                "a stream cannot start again. Run `shardmill build` once, or set the source's "
                "options, and for line breaks within fields a partition_size above the file's size."
            )
        return replace(self.reader, scan=after)


_MOST_LONE_PARTITIONS = 1000


class _Count(NamedTuple):
    """The rows that a task gives."""

    by_hash: list[int]
    """How many have each rank's hashes. A task that is not shared that way has one number."""
    refused: list[int]
    """The places of the rows that an op refuses, which are not among those."""

    def place_after(self, rows: int) -> int:
        """Among all of the task's rows, where so many good ones end."""
        return rows + sum(place - number < rows for number, place in enumerate(self.refused))


@dataclass(frozen=True)
class Ranks:
    """Gives each rank as many rows as any other, to within one, wherever rows have an order."""

    reader: SplitReader
    """It keeps every rank's rows."""
    tasks: Sequence[Task]
    rank: int
    count: int
    refusing: FittedTransform | None
    """The transform, if the rows that it refuses are set aside."""
    cache: Cache | None
    key: str
    """Covers all that the counts depend on."""

    @cached_property
    def own(self) -> tuple[SplitReader, list[Task]]:
        """Takes a pass to count the rows, unless their counts are cached."""
        ordered, whole, hashed = self._kinds
        counts = self._counts(ordered)
        total = sum(sum(each.by_hash) for each in counts)
        first, last = (total * rank // self.count for rank in (self.rank, self.rank + 1))
        runs, before = {}, 0
        for task, count in zip(ordered, counts, strict=True):
            rows = sum(count.by_hash)
            start, stop = max(first - before, 0), min(last - before, rows)
            # A task of bad rows alone must still be read, or they would go uncounted.
            if start < stop or (not rows and task.number % self.count == self.rank):
                end = sys.maxsize if stop == rows or not rows else count.place_after(stop)
                runs[task.number] = range(count.place_after(start) if rows else 0, end)
            before += rows
        own = [task for task in ordered if task.number in runs]
        return self._reading([*own, *whole[self.rank :: self.count], *hashed], runs, hashed)

    @cached_property
    def lengths(self) -> list[int]:
        """The rows of each rank."""
        ordered, whole, hashed = self._kinds
        total = sum(sum(each.by_hash) for each in self._counts(ordered))
        lengths = np.diff(total * np.arange(self.count + 1) // self.count)
        for number, count in enumerate(self._counts(whole)):
            lengths[number % self.count] += sum(count.by_hash)
        for count in self._counts(hashed):
            lengths += count.by_hash
        return lengths.tolist()

    def own_in_first_release(self) -> tuple[SplitReader, list[Task]]:
        """Release 0.1 dealt out whole tasks. Its states finish their epoch that way."""
        sources = self.reader.scan.sources
        hashed = [task for task in self.tasks if not lists_alike(sources[task.source])]
        dealt = [task for task in self.tasks if lists_alike(sources[task.source])]
        if len(dealt) >= self.count:
            return self._reading([*dealt[self.rank :: self.count], *hashed], {}, hashed)
        hashed += [task for task in dealt if not self.reader.is_ordered(task)]
        turns = {task.number: range(self.rank, sys.maxsize, self.count) for task in dealt}
        return self._reading(self.tasks, turns, hashed)

    def _reading(
        self, tasks: Sequence[Task], runs: Mapping[int, range], hashed: Sequence[Task]
    ) -> tuple[SplitReader, list[Task]]:
        share = Share(self.rank, self.count, runs, frozenset(task.number for task in hashed))
        return replace(self.reader, share=share), sorted(tasks, key=lambda task: task.number)

    @cached_property
    def _kinds(self) -> tuple[list[Task], list[Task], list[Task]]:
        """The tasks that can be cut anywhere, those dealt out whole, and those that all read."""
        sources, reader = self.reader.scan.sources, self.reader
        alike = [task for task in self.tasks if lists_alike(sources[task.source])]
        ordered = [task for task in alike if reader.is_ordered(task)]
        unordered = [task for task in alike if not reader.is_ordered(task)]
        whole = unordered[: len(unordered) // self.count * self.count]
        hashed = [task for task in self.tasks if not lists_alike(sources[task.source])]
        # In turns, so that each rank's run reaches into all parts of the data.
        ordered = [task for rank in range(self.count) for task in ordered[rank :: self.count]]
        return ordered, whole, [*hashed, *unordered[len(whole) :]]

    @cached_property
    def _hashed(self) -> set[int]:
        return {task.number for task in self._kinds[2]}

    @cached_property
    def _counted(self) -> dict[int, _Count]:
        return {}

    def _counts(self, tasks: Sequence[Task]) -> list[_Count]:
        # Ranks that start together begin in different places, and find the others' in the cache.
        start = len(tasks) * self.rank // self.count
        new = [t for t in (*tasks[start:], *tasks[:start]) if t.number not in self._counted]
        self._counted.update(zip((t.number for t in new), map_ahead(self._count, new), strict=True))
        return [self._counted[task.number] for task in tasks]

    def _count(self, task: Task) -> _Count:
        is_hashed = task.number in self._hashed
        cache, ranks = None if is_hashed else self.cache, self.count if is_hashed else 1
        entry = digest("rows", self.key, task.source, [p.fingerprint for p in task.partitions])
        if cache and (stored := cache.get(entry)):
            return _Count(*json.loads(stored))
        by_hash, refused, seen = np.zeros(ranks, np.int64), list[int](), 0
        for chunk, _ in self.reader.chunks(task):
            faults = list(self._refused(chunk.batch))
            owners = np.zeros(len(chunk.batch), np.int64)
            if is_hashed:
                owners = owners_by_content(self.reader.processor, chunk.batch, ranks)
            by_hash += np.bincount(np.delete(owners, faults), minlength=ranks)
            refused, seen = refused + [seen + row for row in faults], seen + len(chunk.batch)
        count = _Count(by_hash.tolist(), refused)
        with contextlib.suppress(StorageError):
            if cache:
                cache.put(entry, json.dumps(count).encode())
        return count

    def _refused(self, batch: pa.RecordBatch) -> Iterator[int]:
        if transform := self.refusing:
            features = transform.archive.description.features
            names = [name for name in transform.output_schema.names if features[name].refusing]
            pieces = transform.decoder.pieces(Chunk.of(batch), transform.rows_at_a_time)
            for piece in pieces if names and len(batch) else ():
                faults = transform.apply(piece.batch, names).faults
                yield from (piece.locate(row).row or 0 for row in sorted(faults))


def check_one_fit(inputs: Inputs) -> None:
    """Ranks share a stored fit only if each finds the fingerprints that it was made from."""
    for source, listed in zip(inputs.all_sources, inputs.all_partitions, strict=True):
        if lacks_version(source):
            again = source.partitions(inputs.recipe.base)
            if [each.fingerprint for each in again] != [each.fingerprint for each in listed]:
                raise UsageError(
                    f"stream: nothing says that {listed[0].label} is the same for every rank, so "
                    f"each would fit statistics of its own. Give the {source.name} source a "
                    "version, or run `shardmill fit` and set statistics: {frozen: true}."
                )


def tasks_of(reader: SplitReader, partitions: Sequence[Sequence[Partition]]) -> list[Task]:
    """No task depends on what another rank may find otherwise: a database's sizes and counts."""
    are_files = [source.replays_in_order for source in reader.scan.sources]
    files = sum(len(own) for own, counts in zip(partitions, are_files, strict=True) if counts)
    found = []
    for task in make_tasks(partitions, largest=0):
        if are_files[task.source] and files > _MOST_LONE_PARTITIONS:
            found.append((task.source, task.first_partition, task.partitions))
        else:
            places = enumerate(task.partitions, task.first_partition)
            found += [(task.source, place, (partition,)) for place, partition in places]
    tasks = (Task(number, *each) for number, each in enumerate(found))
    return [task for task in tasks if reader.processor.may_have(str(reader.split), task.source)]
