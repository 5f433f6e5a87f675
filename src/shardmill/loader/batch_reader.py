"""Reads what a chain has planned, thousands of rows at a time."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, starmap
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Ints, offsets_of, ranges
from shardmill.arrow.types import list_depth
from shardmill.limits import BATCH_BYTES
from shardmill.loader.epochs import Epoch
from shardmill.loader.layout import (
    ArrayBuilder,
    Batch,
    BatchShapes,
    Layout,
    Stacks,
    as_batches,
    stack,
)
from shardmill.loader.node import Cursor, Node, StateAfter, function_name
from shardmill.loader.parallel import run_in_order, threads_for
from shardmill.loader.read_ahead import ReadSize
from shardmill.loader.rows import LoadedRows, Rows, as_dicts
from shardmill.loader.state import Position, RecentPositions, StateFormat
from shardmill.loader.steps.batch import Batched, BatchPlan, Bucketed, for_ranks
from shardmill.loader.values import call_for_dict

_MOST_BATCHES = 256
_MOST_PADDED_CELLS = BATCH_BYTES
# A rank plans for all ranks, and after `filter` or `map` it may hold their rows too.
_MOST_SHARES_PLANNED = 16

C = TypeVar("C")
D = TypeVar("D")


@dataclass(frozen=True)
class LoadedItems(Generic[C]):
    """Some rows or batches that were loaded together."""

    content: C
    nbytes: int
    numbers: Ints
    """For each of them, how many items of the whole run have been given once it has."""
    state_after: StateAfter
    """Takes one of those numbers."""

    def position_after(self, index: int) -> Position:
        given = int(self.numbers[index])
        return Position(given, self.state_after(given))

    def positions(self) -> list[Position]:
        return [self.position_after(index) for index in range(len(self.numbers))]

    def holding(self, content: D) -> "LoadedItems[D]":
        return LoadedItems(content, self.nbytes, self.numbers, self.state_after)


Chunks = Generator[LoadedItems[C], None, Position]
"""It returns the position at the very end."""


def converted(chunks: Chunks[C], convert: Callable[[C], D]) -> Chunks[D]:
    while True:
        try:
            chunk = next(chunks)
        except StopIteration as end:
            return end.value
        yield chunk.holding(convert(chunk.content))


def _counting_from(given: int, state_after: StateAfter, number: int) -> Any:
    return state_after(number - given)


def arrow_chunks(node: Node[Rows], start: Position) -> Chunks[pa.RecordBatch]:
    cursor, given = Cursor(node, start.at, Epoch.numbered(0)), start.given
    read_size = (
        ReadSize(most=1)
        if node.waits
        else ReadSize(least=max(each.workers for each in node.walk()))
    )
    while block := cursor.read(read_size.start()):
        batch = block.items.load(node.schema.names)
        read_size.record(len(batch), batch.nbytes)
        states = partial(_counting_from, given, block.state_after)
        yield LoadedItems(batch, batch.nbytes, given + 1 + np.arange(len(batch)), states)
        given += len(batch)
    return Position(given, cursor.finish())


def row_chunks(node: Node[Rows], start: Position) -> Chunks[list[Batch]]:
    return converted(arrow_chunks(node, start), as_dicts)


def plan_ahead(node: Node[Any], start: Position, count: int | None) -> Position:
    """The position `count` items on, or at the end. It loads only what the planning needs."""
    cursor, read_size, passed = Cursor(node, start.at, Epoch.numbered(0)), ReadSize(), 0
    while passed != count:
        wanted = read_size.start() if count is None else min(read_size.start(), count - passed)
        if not (block := cursor.read(wanted)):
            return Position(start.given + passed, cursor.finish())
        rows = len(block.items.rows if isinstance(block.items, BatchPlan) else block.items)
        read_size.record(rows / _MOST_SHARES_PLANNED, rows * node.row_bytes / _MOST_SHARES_PLANNED)
        passed += len(block.items)
    return Position(start.given + passed, cursor.state)


@dataclass(frozen=True)
class _Load:
    """Batches that were read together. Their first part is padded, and the others are when used."""

    parts: Iterator[LoadedItems[Stacks]]
    nbytes: int
    rows: int
    read_bytes: int
    asked: int
    """How many batches `ReadSize` asked for."""


@dataclass(frozen=True)
class BatchReader:
    """One rank's part of a chain of batches."""

    node: Node[BatchPlan]
    layout: Layout
    functions: Sequence[Callable[[Batch], Any]] = ()
    rank: int = 0
    world_size: int = 1
    worker: int = 0
    workers: int = 1
    """Processes within the rank, which take whole batches in turn."""
    allows_uneven: bool = False
    recent: RecentPositions = field(default_factory=RecentPositions)

    def over(self, node: Node[BatchPlan]) -> "BatchReader":
        return replace(self, node=node, recent=RecentPositions())

    def state_format(self) -> StateFormat:
        functions = [function_name(function) for function in self.functions]
        return StateFormat(self.node, self.layout.arguments, functions)

    def sharded(self, rank: int, world_size: int) -> "BatchReader":
        node = for_ranks(self.node, world_size)
        layout = self.layout
        (batching,) = (each for each in node.walk() if isinstance(each, Batched | Bucketed))
        if batching.may_be_below(world_size):
            layout = replace(layout, pads_rows=True)
        return replace(self.over(node), layout=layout, rank=rank, world_size=world_size)

    def batches_after(self, start: Position) -> int:
        """For a chain that has a length."""
        for node in self.node.walk():
            if isinstance(node, Batched) and node.may_have_joined(start.given):
                # Other ranks may have saved the state, with one batch more or less an epoch.
                return plan_ahead(self.node, start, None).given - start.given
        return (self.node.length or 0) - start.given

    def own_rows(self) -> int | None:
        """How many rows this rank has in every batch, if that is fixed."""
        if self.layout.rows is None:
            return None
        return int(self._share(np.array([self.layout.rows]))[1][0])

    def batch_chunks(self, start: Position, epoch: int = 0) -> Chunks[list[Batch]]:
        form = ArrayBuilder(owns_values=self.node.loads_independently)
        stacks = self.stack_chunks(start, epoch, form)
        return converted(stacks, lambda each: [self.mapped(batch) for batch in as_batches(each)])

    def mapped(self, batch: Batch) -> Batch:
        for function in self.functions:
            batch = call_for_dict(function, batch)
        return batch

    def stack_chunks(self, start: Position, epoch: int, form: ArrayBuilder) -> Chunks[Stacks]:
        read_size = ReadSize(most=1 if self.node.waits else _MOST_BATCHES)
        weight = max(self.world_size * self.workers / _MOST_SHARES_PLANNED, 1)
        jobs = self._jobs(start, epoch, form, read_size)
        with closing(run_in_order(jobs, threads_for(self.node, self.workers))) as loads:
            while True:
                try:
                    load = next(loads)
                except StopIteration as end:
                    return end.value
                yield from load.parts
                read_size.record(load.rows * weight, load.read_bytes * weight, load.asked)
                del load

    def _jobs(
        self, start: Position, epoch: int, form: ArrayBuilder, read_size: ReadSize
    ) -> Generator[Callable[[], _Load], None, Position]:
        """Plans the batches. What it yields reads and pads them, in any thread."""
        cursor, given = Cursor(self.node, start.at, Epoch.numbered(epoch)), start.given
        while block := cursor.read((asked := read_size.start()) * self.workers):
            own = np.arange(self.worker, len(block.items), self.workers)
            states = partial(_counting_from, given, block.state_after)
            if len(own):
                plan = block.items.take(own) if self.workers > 1 else block.items
                yield partial(self._run, LoadedItems(plan, 0, given + 1 + own, states), form, asked)
            given += len(block.items)
        return Position(given, cursor.finish())

    def _run(self, planned: LoadedItems[BatchPlan], form: ArrayBuilder, asked: int) -> _Load:
        batch, frame = self._load(planned.content, form)
        read_bytes = batch.nbytes

        def as_items(part: slice, stacks: Stacks) -> LoadedItems[Stacks]:
            size = max(sum(each.values.nbytes for each in stacks.values()), read_bytes)
            return LoadedItems(stacks, size, planned.numbers[part], planned.state_after)

        parts = starmap(as_items, self._padded(batch, frame, form))
        first = next(parts)
        return _Load(chain([first], parts), first.nbytes, len(batch), read_bytes, asked)

    def _share(self, sizes: Ints) -> tuple[Ints, Ints]:
        """Where this rank's slice of each batch starts, and its length."""
        start, stop = (-(-sizes * rank // self.world_size) for rank in (self.rank, self.rank + 1))
        return start, stop - start

    def _load(self, plan: BatchPlan, form: ArrayBuilder) -> tuple[pa.RecordBatch, BatchShapes]:
        rows, schema = plan.rows, self.node.schema
        if self.world_size == 1:
            # The lists are about to be read anyway, which is cheaper than their index as well.
            rows = LoadedRows(rows.load(schema.names), np.zeros(len(rows), np.uint64))
        padded = [each for each in schema if list_depth(each.type) and not form.is_ragged(each)]
        widths = {each.name: self.layout.widths_of(each, rows, plan.sizes) for each in padded}
        starts, slots = self._share(np.maximum(plan.sizes, self.layout.rows or 0))
        sizes = np.clip(plan.sizes - starts, 0, slots)
        borrowed = slots == 0
        starts, sizes, slots = np.where(borrowed, 0, starts), sizes + borrowed, slots + borrowed
        if self.world_size > 1:
            rows = rows.take(ranges(offsets_of(plan.sizes)[:-1] + starts, sizes))
        return rows.load(schema.names), BatchShapes(sizes, slots, widths, borrowed)

    def _padded(
        self, batch: pa.RecordBatch, frame: BatchShapes, form: ArrayBuilder
    ) -> Iterator[tuple[slice, Stacks]]:
        """In parts, because a few long lists can make batches far larger than their rows."""
        cells, rows, start = offsets_of(frame.cells()), offsets_of(frame.sizes), 0
        while start < len(frame.sizes):
            fitting = int(np.searchsorted(cells, cells[start] + _MOST_PADDED_CELLS, "right")) - 1
            stop = max(fitting, start + 1)
            own = batch.slice(rows[start], rows[stop] - rows[start])
            yield slice(start, stop), stack(own, frame.part(start, stop), self.layout, form)
            start = stop
