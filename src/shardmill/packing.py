"""Fits lists, such as documents' ids, into rows of one length, for the loader and for a build."""

import bisect
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import (
    Ints,
    Mask,
    batch_of,
    offsets_of,
    pack_tensors,
    positions_within,
    ranges,
    unpack_lists,
)
from shardmill.arrow.hashing import Hashes
from shardmill.arrow.padding import (
    NO_CLASS,
    default_pad_values,
    holds_labels,
    leading,
    tensor_values,
)
from shardmill.arrow.types import element_type, is_bytes, is_text, tensor_parts
from shardmill.errors import DataError, quote
from shardmill.permutation import random_order

SEGMENT_IDS = "segment_ids"
POSITIONS = "positions"
WINDOW_ROWS = 8192
"""Among how many documents the mode `whole` chooses, unless they are long."""

Mode = Literal["whole", "cut"]
TooLong = Literal["split", "truncate", "drop", "error"]


@dataclass(frozen=True)
class Arrangement:
    """Which parts of some documents each row has."""

    lengths: Ints
    """Of the documents."""
    pieces: Ints
    """Row after row, each piece's document, its start within that, and its length."""
    counts: Ints
    """How many pieces each row has."""

    @classmethod
    def cut(cls, lengths: Ints, cuts: Ints) -> "Arrangement":
        """A row from each cut to the next, through the documents end to end."""
        offsets = offsets_of(lengths)
        edges = np.union1d(cuts, offsets[(offsets > cuts[0]) & (offsets < cuts[-1])])
        owners = np.searchsorted(offsets, edges[:-1], "right") - 1
        pieces = np.stack([owners, edges[:-1] - offsets[owners], np.diff(edges)], axis=1)
        return cls(lengths, pieces, np.diff(np.searchsorted(edges, cuts)))

    def __len__(self) -> int:
        return len(self.counts)

    def take(self, rows: Ints) -> tuple["Arrangement", Ints]:
        """Also gives the documents that those rows use, which it then numbers from 0."""
        counts = self.counts[rows]
        pieces = self.pieces[ranges(offsets_of(self.counts)[rows], counts)]
        used, pieces[:, 0] = np.unique(pieces[:, 0], return_inverse=True)
        return Arrangement(self.lengths[used], pieces, counts), used


def documents_split(offsets: Ints, cuts: Ints) -> Ints:
    """Up to each cut, how many documents a cut after the first has fallen into."""
    starts = offsets[np.searchsorted(offsets, cuts[1:], "right") - 1]
    return offsets_of((starts < cuts[1:]) & (starts >= cuts[:-1]))


def with_labels(names: Iterable[str], schema: pa.Schema) -> list[str]:
    """Without its labels, a model would learn every token of a conversation."""
    labels = {each.name for each in schema if holds_labels(each)}
    names = list(names)
    return list(dict.fromkeys([*names, *(f"{n}_labels" for n in names if f"{n}_labels" in labels)]))


def assign_bins(lengths: Ints, capacity: int) -> Ints:
    """For each piece, the number of its bin. The longest go first, each where it fits best."""
    order = np.argsort(-lengths, kind="stable")
    rooms: list[int] = []
    bins_by_room: dict[int, list[int]] = {}
    chosen, opened = [], 0
    for length in lengths[order].tolist():
        place = bisect.bisect_left(rooms, length)
        if place == len(rooms):
            room, number, opened = capacity, opened, opened + 1
        else:
            room = rooms[place]
            number = bins_by_room[room].pop()
            if not bins_by_room[room]:
                del rooms[place], bins_by_room[room]
        chosen.append(number)
        if room - length not in bins_by_room:
            bisect.insort(rooms, room - length)
        bins_by_room.setdefault(room - length, []).append(number)
    bins = np.empty(len(lengths), np.int64)
    bins[order] = chosen
    return bins


@dataclass(frozen=True)
class PackLayout:
    """What the packed rows look like."""

    columns: Sequence[pa.Field]
    length: int
    pad_values: Mapping[str, pa.Array]

    @property
    def schema(self) -> pa.Schema:
        packed = [c.with_type(pa.list_(c.type.value_type, self.length)) for c in self.columns]
        numbers = pa.list_(pa.int32(), self.length)
        return pa.schema([*packed, (SEGMENT_IDS, numbers), (POSITIONS, numbers)])

    def pad_value(self, name: str) -> pa.Array | None:
        """None for the blank value of the column's type."""
        return {**default_pad_values(self.columns), **self.pad_values}.get(name)

    def options(self) -> dict[str, object]:
        pad_values = {name: one[0].as_py() for name, one in self.pad_values.items()}
        return {"length": self.length, "pad_values": pad_values or None}

    def cuts(self, start: int, stop: int, is_last: bool) -> Ints:
        """Only the very last row is short."""
        cuts = np.arange(start, stop + 1, self.length)
        return np.append(cuts, stop) if is_last and cuts[-1] < stop else cuts

    def whole(self, lengths: Ints, too_long: str, key: Hashes) -> tuple[Arrangement, Counter[str]]:
        """Fits whole documents together. Also counts what becomes of those longer than a row."""
        kept, dropped = self._kept_lengths(lengths, too_long)
        counts = -(-kept // self.length)
        owners = np.repeat(np.arange(len(lengths)), counts)
        starts = positions_within(offsets_of(counts)) * self.length
        sizes = np.minimum(kept[owners] - starts, self.length)
        bins = assign_bins(sizes, self.length)
        # Bins are opened longest piece first, which is no order to train in.
        bins = random_order(bins.max(initial=-1) + 1, key)[bins]
        pieces = np.stack([owners, starts, sizes], axis=1)[np.argsort(bins, kind="stable")]
        return Arrangement(lengths, pieces, np.bincount(bins)), dropped

    def _kept_lengths(self, lengths: Ints, too_long: str) -> tuple[Ints, Counter[str]]:
        length = self.length
        is_long = lengths > length
        if too_long == "truncate":
            cut = int((lengths - length)[is_long].sum())
            return np.minimum(lengths, length), Counter(truncated_values=cut)
        if too_long == "drop":
            return np.where(is_long, 0, lengths), Counter(too_long=int(is_long.sum()))
        if too_long == "error" and is_long.any():
            raise DataError(
                f"pack: a row has {lengths.max():,} values in {quote(self.columns[0].name)}"
                f', and length is {length:,}. Raise length, or set too_long to "split", '
                '"truncate" or "drop".'
            )
        return lengths, Counter(split_documents=int(is_long.sum()))

    def fill(
        self, rows: Arrangement, documents: pa.RecordBatch, columns: Sequence[str]
    ) -> pa.RecordBatch:
        used = np.diff(offsets_of(rows.pieces[:, 2])[offsets_of(rows.counts)])
        present = leading(used, self.length)
        values = {name: self._values(name, rows, documents, present) for name in columns}
        packed = {n: pack_tensors(each, len(rows), (self.length,)) for n, each in values.items()}
        return batch_of(packed, len(rows))

    def _values(
        self, name: str, rows: Arrangement, documents: pa.RecordBatch, present: Mask
    ) -> pa.Array:
        owners, starts, sizes = rows.pieces.T
        if name in (SEGMENT_IDS, POSITIONS):
            numbers = np.zeros(len(present), np.int32)
            numbers[present] = (
                np.repeat(positions_within(offsets_of(rows.counts)) + 1, sizes)
                if name == SEGMENT_IDS
                else positions_within(offsets_of(sizes))
            )
            return pa.array(numbers)
        values, offsets = self._unpack(name, documents[name], rows.lengths)
        taken, added = ranges(offsets[owners] + starts, sizes), [self._padding(name, values.type)]
        if holds_labels(self.schema.field(name)):
            # A piece's first token would be predicted from the piece before it.
            taken[offsets_of(sizes)[:-1]] = len(values) + 1
            added.append(pa.array([NO_CLASS], values.type))
        places = np.full(len(present), len(values))
        places[present] = taken
        return pa.concat_arrays([values, *added]).take(places)

    def _unpack(self, name: str, column: pa.Array, lengths: Ints) -> tuple[pa.Array, Ints]:
        if pa.types.is_fixed_size_list(column.type):
            values, offsets = (
                tensor_values(column),
                np.arange(len(column) + 1) * column.type.list_size,
            )
        else:
            values, offsets = unpack_lists(column)
        if len(odd := np.flatnonzero(np.diff(offsets) != lengths)):
            raise DataError(
                f"pack: a row has {np.diff(offsets)[odd[0]]:,} values in {quote(name)} and "
                f"{lengths[odd[0]]:,} in {quote(self.columns[0].name)}. Columns that "
                "are packed together need equal lengths in each row. Make them so, or pack fewer."
            )
        return values, offsets

    def _padding(self, name: str, kind: pa.DataType) -> pa.Array:
        one, shape = self.pad_value(name) or _blank(kind), tensor_parts(kind)[1]
        return pack_tensors(pa.repeat(one[0], int(np.prod(shape))), 1, shape).cast(kind)


def _blank(kind: pa.DataType) -> pa.Array:
    kind = element_type(kind)
    if pa.types.is_primitive(kind) and not pa.types.is_null(kind):
        return pa.Array.from_buffers(kind, 1, [None, pa.py_buffer(bytes(16))])
    if is_text(kind) or (is_bytes(kind) and not pa.types.is_fixed_size_binary(kind)):
        return pa.array([""], kind)
    return pa.nulls(1, kind)
