"""`pack`: whole documents side by side, or all of them end to end and cut."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrow.arrays import (
    Ints,
    offsets_of,
)
from shardmill.arrow.hashing import Hashes, derive
from shardmill.arrow.padding import flatten
from shardmill.arrow.types import (
    is_sequence,
    list_depth,
)
from shardmill.errors import DataError, UsageError, quote
from shardmill.limits import BATCH_BYTES
from shardmill.loader.epochs import Epoch
from shardmill.loader.node import (
    Block,
    Blocks,
    Cursor,
    Demand,
    Node,
    State,
    StateAfter,
    UnaryNode,
    call,
)
from shardmill.loader.read_ahead import rows_within
from shardmill.loader.rows import Rows
from shardmill.loader.steps.batch import lengths_of
from shardmill.loader.steps.buffer import Buffered
from shardmill.packing import POSITIONS, SEGMENT_IDS, Arrangement, PackLayout, documents_split


@dataclass(frozen=True, eq=False)
class PackedRows(Rows):
    packing: PackLayout
    documents: Rows
    arrangement: Arrangement

    def __len__(self) -> int:
        return len(self.arrangement)

    def take(self, positions: Ints) -> Rows:
        arrangement, used = self.arrangement.take(positions)
        return PackedRows(self.packing, self.documents.take(used), arrangement)

    def load(self, columns: Sequence[str]) -> pa.RecordBatch:
        documents = self.documents.load([c for c in columns if c not in (SEGMENT_IDS, POSITIONS)])
        return self.packing.fill(self.arrangement, documents, columns)

    def extents(self, column: str) -> list[Ints]:
        return []

    def keys(self) -> Hashes:
        owners, starts, _ = self.arrangement.pieces[offsets_of(self.arrangement.counts)[:-1]].T
        return derive(self.documents.keys()[owners], starts)


def repadded(batch: pa.RecordBatch, name: str, values: pa.Array, pad: pa.Array) -> pa.Array:
    """A column's flat values, with `pad` wherever `segment_ids` shows padding."""
    column, segments = batch[name], batch[SEGMENT_IDS]
    lengths = [pc.list_value_length(each).to_numpy(False) for each in (column, segments)]
    if list_depth(column.type.value_type) or not np.array_equal(*lengths):
        raise DataError(
            f"pad_values: {quote(name)} is not as long as {SEGMENT_IDS}, which shows where pack "
            "has padded it. Keep the two equally long in map, or give pad_values to pack."
        )
    is_padding = flatten(segments)[0].to_numpy(zero_copy_only=False) == 0
    each = len(values) // max(len(is_padding), 1)
    return pc.if_else(np.repeat(is_padding, each), pad[0], values)


class _Packs(UnaryNode[Rows, Rows]):
    packing: PackLayout

    @cached_property
    def schema(self) -> pa.Schema:
        return self.packing.schema

    @property
    def row_bytes(self) -> float:
        return 8.0 * self.packing.length * len(self.schema)

    @property
    def in_order(self) -> bool:
        return False

    def _call(self, **options: object) -> str:
        names = [column.name for column in self.packing.columns]
        return call("pack", names, **self.packing.options(), **options)


@dataclass(frozen=True, eq=False)
class PackedWhole(_Packs, Buffered[Rows]):
    """Fits whole documents together into rows of one length."""

    packing: PackLayout
    too_long: str

    def describe(self) -> str:
        return self._call(too_long=self.too_long, window=self.window)

    def arrange(self, rows: Rows, key: Hashes) -> tuple[Rows, Counter[str]]:
        lengths = lengths_of(rows, self.packing.columns[0])
        arrangement, dropped = self.packing.whole(lengths, self.too_long, key)
        return PackedRows(self.packing, rows, arrangement), dropped


@dataclass(frozen=True, eq=False)
class PackedEndToEnd(_Packs):
    """Joins all documents, and cuts them into rows of one length.

    Its state is the upstream state before a document, how many of its values were given, and
    how many documents were split. A stored state may lack the last.
    """

    packing: PackLayout

    def describe(self) -> str:
        return self._call(mode="cut")

    def blocks(self, state: State, epoch: Epoch, demand: Demand) -> Blocks[Rows]:
        at, given, split = [*(state or [None, 0]), 0][:3]
        cursor = Cursor(self.upstream, at, epoch)
        reach = rows_within(BATCH_BYTES, self.upstream.row_bytes)
        while block := cursor.peek(reach):
            lengths = lengths_of(block.items, self.packing.columns[0])
            offsets, is_last = offsets_of(lengths), len(lengths) < reach
            cuts = self.packing.cuts(given, offsets[-1], is_last)
            rows = PackedRows(self.packing, block.items, Arrangement.cut(lengths, cuts))
            splits = split + documents_split(offsets, cuts)
            yield Block(rows, partial(_state, block.state_after, offsets, cuts, splits))
            split = int(splits[-1])
            whole = int(np.searchsorted(offsets, cuts[-1], "right")) - 1
            cursor.advance(whole)
            given = int(cuts[-1] - offsets[whole])
            if len(cuts) == 1 and not whole:
                reach *= 2
        return [cursor.finish(), 0, split]

    def dropped(self, state: State) -> Counter[str]:
        at, _, split = [*(state or [None, 0]), 0][:3]
        return self.upstream.dropped(at) + Counter(split_documents=split)


def columns_to_repad(step: str, node: Node[Rows], pad_values: Mapping[str, pa.Array]) -> list[str]:
    """Of the columns that a batch has pad values for, those that `pack` has padded with others."""
    packings = [each.packing for each in node.walk() if isinstance(each, _Packs)]
    names = [
        name
        for name, one in pad_values.items()
        if is_sequence(node.schema.field(name).type)
        and not all(packing.pad_value(name) == one for packing in packings)
    ]
    if names and SEGMENT_IDS not in node.schema.names:
        raise UsageError(
            f"{step}: pad_values: without the column {SEGMENT_IDS}, nothing shows where pack has "
            f"padded {quote(names[0])}. Keep that column, or give pad_values to pack."
        )
    return names


def _state(upstream: StateAfter, offsets: Ints, cuts: Ints, splits: Ints, count: int) -> State:
    whole = int(np.searchsorted(offsets, cuts[count]))
    whole -= int(offsets[whole] > cuts[count])
    return [upstream(whole), int(cuts[count] - offsets[whole]), int(splits[count])]
