"""Reads the start of a recipe's data in a plain loop, and fits on that, with no Beam."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Array
from shardmill.chunks import Chunk, Reject
from shardmill.errors import DataError
from shardmill.io_connectors.scan import Task, make_tasks
from shardmill.pipelines.lookups import lookups_among, needs_other_rows
from shardmill.pipelines.plan import Plan, with_wider_types
from shardmill.pipelines.processor import Lookups, Processor
from shardmill.pipelines.summaries import (
    PassSummarizer,
    RowScreen,
)
from shardmill.pipelines.tally import Tally, check_bad_rows, describe
from shardmill.transforms.decoder import Decoder
from shardmill.transforms.feature import Chain, Known, stored_among
from shardmill.transforms.statistics.passes import passes_of
from shardmill.units import count_of

_REJECTS_KEPT = 5
_TASKS_SAMPLED = 6
_LARGEST_PARTITION_SAMPLED = 64 << 20
_MOST_PARTITIONS_SAMPLED = 500
"""Each costs a file's opening, however few rows it has."""
_SEARCH_FACTOR = 16
"""How many times the size of the sample is read in search of rows that pass the filters."""


@dataclass
class SourceSample:
    plan: Plan
    """With the types that reading has shown."""
    chunks: list[tuple[Task, Chunk]] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)
    """The first few."""
    tally: Tally = field(default_factory=Tally)
    is_everything: bool = True
    _ahead: dict[int, list[Chunk]] | None = None
    _lookups: Lookups = field(default_factory=dict)

    @functools.cached_property
    def processor(self) -> Processor:
        return self.plan.processor

    def read_ahead(self, groups: Iterable[Sequence[Task]], size: int | None = None) -> None:
        """Where steps need other rows, these are all that they see: `size` bytes of each group."""
        if not needs_other_rows(self.processor):
            return
        self._ahead, tasks = {}, {}
        for own, left in zip(groups, itertools.repeat(size or math.inf)):
            for task, chunk in ((t, chunk) for t in own for chunk in self.plan.reader.chunks(t)):
                if left < 0:
                    self.is_everything = False
                    break
                self._ahead.setdefault(task.number, []).append(chunk)
                tasks[task.number], left = task, left - chunk.batch.nbytes
        read = [(task, self._ahead[number]) for number, task in tasks.items()]
        self._lookups = lookups_among(self.processor, read)
        self.is_everything &= not any(
            each.step.is_keyed for each in self.plan.inputs.joined.values()
        )

    def read(self, task: Task) -> Iterator[Chunk]:
        """Counts the rows, and keeps none. After `read_ahead` it has only those of that."""
        select = functools.partial(self.processor.select, lookups=self._lookups, source=task.source)
        ahead = self._ahead
        chunks = self.plan.reader.chunks(task) if ahead is None else ahead.pop(task.number, [])
        for done in itertools.chain.from_iterable(map(select, chunks)):
            self.tally.add(done.counts, done.rejects)
            self.rejects += done.rejects[: _REJECTS_KEPT - len(self.rejects)]
            yield done.inputs

    def table(self) -> pa.Table:
        schema = self.plan.schema
        return pa.Table.from_batches([c.batch.select(schema.names) for _, c in self.chunks], schema)

    def statistics_rows(self) -> Iterator[Chunk]:
        split, processor = self.plan.recipe.statistics.split, self.processor
        for task, chunk in self.chunks:
            if processor.may_have(split, task.source):
                yield chunk.keep(processor.in_split(split, task.source, chunk.batch))

    def fit(self, chains: Sequence[Chain] | None = None, uses_kernels: bool = False) -> Known:
        known, schema = self.plan.inputs.known_ahead, self.plan.schema
        chains = self.plan.chains if chains is None else chains
        for each in passes_of(chains, bool(self.plan.recipe.bad_rows.max)):
            summarizer = PassSummarizer(
                self.processor, schema, each, known, uses_kernels=uses_kernels
            )
            summaries = summarizer.summarize(self.statistics_rows() if each.needs else ())
            known = each.finish(summaries, schema, known)
        return known

    def check(self) -> None:
        """Raises what a build would, as far as these rows can tell."""
        plan, tally = self.plan, self.tally
        if self._ahead is not None and not self.is_everything:
            # A window that lacks the other rows may well be null, or fail.
            return
        rejects = self._refused(plan.inputs.loaded, (chunk for _, chunk in self.chunks))
        self._check_bad_rows(rejects)
        if plan.inputs.frozen or {"dedup", "near_dedup"} & set(plan.inputs.keyed_steps):
            return
        if self.is_everything and not (len(self.table()) - len(rejects)):
            raise DataError(
                f"no row is left to write: of {count_of(tally.read, 'row')}, "
                f"{sum(tally.counts.filtered.values()):,} were filtered and the others were bad. "
                "Check the files, and the steps under rows."
            )
        is_whole = self.is_everything and plan.inputs.statistics_files is None
        try:
            known = self.fit([c for c in plan.chains if any(s.op.refuses for s in c.steps)])
        except DataError:
            if is_whole:
                raise
            return
        # Other rows may have a class that only the sample lacks.
        chunks = (chunk for _, chunk in self.chunks) if is_whole else self.statistics_rows()
        self._check_bad_rows(self._refused(known, chunks))

    def _refused(self, known: Known, chunks: Iterable[Chunk]) -> list[Reject]:
        views = self.plan.views.values()
        chains = [replace(chain, selection=view.rows) for view in views for chain in view.chains]
        screen = RowScreen(self.processor, self.plan.schema, chains, known)
        decoder = Decoder.of(stored_among(chains), self.plan.schema, known)
        pieces = (piece for chunk in chunks for piece in decoder.pieces(chunk))
        return [reject for piece in pieces for reject in screen.screened(piece).rejects]

    def _check_bad_rows(self, refused: list[Reject]) -> None:
        count, allowed = self.tally.rejected + len(refused), self.plan.recipe.bad_rows
        read = self.tally.read if self.is_everything else None
        first = next(map(describe, [*self.rejects, *refused]), None)
        check_bad_rows(allowed, count, first, read)


def take_sample(plan: Plan, size: int) -> SourceSample:
    """Keeps about `size` bytes, shared among the sources. It leaves duplicates in."""
    return with_wider_types(_with_joined_rows(plan), functools.partial(_first_rows, size))


def _with_joined_rows(plan: Plan) -> Plan:
    inputs = plan.inputs
    return plan if inputs.reads_joined else Plan.of(replace(inputs, reads_joined=True))


def _first_rows(size: int, plan: Plan) -> SourceSample:
    sample, tasks = SourceSample(plan), make_tasks(plan.inputs.sampled, largest=0)
    by_source = [list(own) for _, own in itertools.groupby(tasks, lambda task: task.source)]
    sample.read_ahead(by_source, size := size // len(plan.scan.sources))
    for own in by_source:
        _read_source(sample, own, size)
    return sample


def _read_source(sample: SourceSample, tasks: list[Task], size: int) -> None:
    kept = passed_over = 0
    for task in tasks:
        for chunk in sample.read(task):
            if kept > size or passed_over > size * _SEARCH_FACTOR:
                sample.is_everything = False
                return
            sample.chunks.append((task, chunk))
            kept += chunk.batch.nbytes
        passed_over += task.size


def take_spread_sample(plan: Plan, size: int) -> tuple[SourceSample, Array, float]:
    """Reads a few whole tasks from all over each source, and keeps about `size` bytes of them.

    Also returns how many rows of the whole each kept row stands for, and the share that it read.
    """
    return with_wider_types(_with_joined_rows(plan), functools.partial(_spread_sample, size))


def _spread_sample(size: int, plan: Plan) -> tuple[SourceSample, Array, float]:
    tasks = make_tasks(plan.inputs.sampled, largest=0)
    by_source = [list(own) for _, own in itertools.groupby(tasks, lambda task: task.source)]
    sample, weights, read = SourceSample(plan), [np.zeros(0)], 0
    sample.read_ahead(spread := [_spread(plan, own) for own in by_source])
    for own, chosen in zip(by_source, spread, strict=True):
        read += (chosen_size := sum(task.size for task in chosen))
        scale = sum(task.size for task in own) / max(chosen_size, 1)
        for task in chosen:
            kept, rows = _keep_start(sample, task, size // len(by_source) // len(chosen))
            weights.append(np.full(kept, scale * rows / max(kept, 1)))
    return sample, np.concatenate(weights), max(read, 1) / max(sum(task.size for task in tasks), 1)


def _spread(plan: Plan, tasks: Sequence[Task]) -> list[Task]:
    places = np.unique(np.linspace(0, len(tasks) - 1, _TASKS_SAMPLED).round().astype(int))
    return [_head(plan, task) for task in thinned([tasks[place] for place in places])]


def thinned(tasks: Sequence[Task]) -> list[Task]:
    """Of very many small partitions, it keeps some that are evenly spaced."""
    step = -(-sum(len(task.partitions) for task in tasks) // _MOST_PARTITIONS_SAMPLED)
    return [replace(task, partitions=task.partitions[::step]) for task in tasks]


def _head(plan: Plan, task: Task) -> Task:
    source = plan.scan.sources[task.source]
    heads = (source.head(each, _LARGEST_PARTITION_SAMPLED) for each in task.partitions)
    return replace(task, partitions=tuple(heads))


def _keep_start(sample: SourceSample, task: Task, size: int) -> tuple[int, int]:
    """Returns how many rows it kept, and how many the task has."""
    kept = rows = 0
    for chunk in sample.read(task):
        rows += len(chunk.batch)
        if size > 0:
            sample.chunks.append((task, chunk))
            kept, size = kept + len(chunk.batch), size - chunk.batch.nbytes
    return kept, rows
