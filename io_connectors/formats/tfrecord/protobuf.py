"""Writes and reads one Protocol Buffers message for each row of a batch, a field at a time."""

import functools
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardmill import kernels
from shardmill.arrow.arrays import Array, Ints, Mask, offsets_of, pack_bytes, unpack_bytes
from shardmill.io_connectors.formats.blocks import gather, join_rows
from shardmill.io_connectors.formats.column_streams import ColumnStream, WireType
from shardmill.io_connectors.formats.tfrecord.varints import (
    MAX_VARINT_BYTES,
    decode_varints,
    decode_varints_at,
)

Bytes = npt.NDArray[np.uint8]

FEATURE_FIELDS: dict[WireType, int] = {"bytes": 1, "float64": 1, "float32": 2, "int64": 3}
"""The field of `tf.train.Feature` that holds each wire type."""

_FEW_ROWS = 16


def encode_varints(values: Array) -> tuple[Bytes, Ints]:
    """Returns the encoded values end to end, and the offset of each. A negative one takes ten."""
    return kernels.records.varints(values, np.arange(len(values) + 1))


def encode_varint(value: int) -> bytes:
    shifts = range(0, max(value.bit_length(), 1), 7)
    return bytes(value >> shift & 127 | (shift < shifts[-1]) << 7 for shift in shifts)


def tag(field: int) -> bytes:
    """Starts a field that has a length."""
    return bytes([field << 3 | 2])


@dataclass(frozen=True)
class ProtoMessages:
    """A string of bytes for each row, kept in parts so that wrapping it copies nothing."""

    parts: tuple[pa.Array | bytes, ...]
    sizes: Ints

    @classmethod
    def of(cls, array: pa.Array) -> "ProtoMessages":
        return cls((array,), np.diff(unpack_bytes(array)[1]))

    def after(self, prefix: bytes) -> "ProtoMessages":
        return ProtoMessages((prefix, *self.parts), self.sizes + len(prefix))

    def as_field(self, field: int) -> "ProtoMessages":
        data, offsets = encode_varints(self.sizes)
        parts = (tag(field), pack_bytes(data, offsets), *self.parts)
        return ProtoMessages(parts, self.sizes + np.diff(offsets) + 1)

    def joined(self) -> pa.Array:
        if len(self.parts) == 1:
            return self.parts[0]
        return join_rows(
            [_scalar(part) if isinstance(part, bytes) else part for part in self.parts]
        )


def _scalar(data: bytes) -> pa.Scalar:
    return pa.scalar(data, pa.large_binary())


def regroup(messages: pa.Array, offsets: Ints) -> pa.Array:
    """Joins runs of neighbouring messages, without a copy."""
    data, starts = unpack_bytes(messages)
    return pack_bytes(data, starts[offsets])


def feature_contents(stream: ColumnStream, wire_type: WireType) -> tuple[Bytes, Ints]:
    """The bytes of each row's values, end to end: packed numbers, or a field for each string."""
    if wire_type == "bytes":
        data, starts = unpack_bytes(ProtoMessages.of(stream.values).as_field(1).joined())
        return data, starts[stream.offsets]
    values = stream.values.to_numpy()
    if wire_type == "int64":
        return kernels.records.varints(values, stream.offsets)
    return values.view(np.uint8), stream.offsets * values.itemsize


def as_feature(contents: ProtoMessages, wire_type: WireType) -> ProtoMessages:
    """Wraps `feature_contents` into a `tf.train.Feature`."""
    values = contents if wire_type == "bytes" else contents.as_field(1)
    return values.as_field(FEATURE_FIELDS[wire_type])


def as_map_entry(name: str, value: ProtoMessages) -> ProtoMessages:
    """An entry of `tf.train.Features` or of `tf.train.FeatureLists`."""
    return value.as_field(2).after(key_field(name)).as_field(1)


@functools.lru_cache(maxsize=1 << 12)
def key_field(name: str) -> bytes:
    key = name.encode()
    return tag(1) + encode_varint(len(key)) + key


def feature_entries(
    name: str, stream: ColumnStream, wire_type: WireType
) -> "kernels.records.Entries":
    head = key_field(name), tag(FEATURE_FIELDS[wire_type])[0], wire_type != "bytes"
    return kernels.records.Entries(*head, *feature_contents(stream, wire_type), stream.present)


def distinct_sizes(contents: pa.Array) -> tuple[Ints, Ints]:
    """Returns candidate sizes, and for each row the index of its size among them."""
    sizes = np.diff(unpack_bytes(contents)[1])
    low, high = (int(sizes.min()), int(sizes.max())) if len(sizes) else (0, 0)
    if high - low <= len(sizes):
        return np.arange(low, high + 1), sizes - low
    return sizes, np.arange(len(sizes))


@dataclass(frozen=True)
class MapEntry:
    """One key of a map: which rows have it, and for those rows the bytes of its value."""

    present: Mask
    starts: Ints
    ends: Ints


class ProtoCursor:
    """A position in each of many serialized messages, all of which advance together."""

    def __init__(self, records: pa.Array, skip: int) -> None:
        """Starts after each record's header, which has `skip` bytes, and at least eight."""
        self.data, offsets = unpack_bytes(records)
        self.places = offsets[:-1] + skip
        # Eight bytes from each place, for comparing keys.
        self._words = np.ndarray(max(len(self.data) - 7, 0), "<u8", self.data, strides=(1,))

    def enter_field(self) -> Ints:
        """Steps into the next field of each row, and returns where it ends."""
        self.places, ends = self.field_at(self.places)
        return ends

    def field_at(self, places: Ints) -> tuple[Ints, Ints]:
        sizes, starts = decode_varints_at(self.data, places + 1)
        return starts, starts + sizes

    def next_entry(self, name: str, map_ends: Ints) -> MapEntry:
        """Steps over an entry in the rows where it comes next."""
        key = key_field(name)
        starts, ends = self.field_at(self.places)
        present = (self.places < map_ends) & self._starts_with(starts, key)
        if present.all():
            self.places = ends
        else:
            self.places = np.where(present, ends, self.places)
            starts, ends = starts[present], ends[present]
        return MapEntry(present, self.field_at(starts + len(key))[0], ends)

    def feature(self, entry: MapEntry, wire_type: WireType) -> ColumnStream:
        """Reads an entry's value as a `tf.train.Feature`."""
        values, counts = self.features_at(entry.starts, wire_type)
        return ColumnStream(values, offsets_by_row(counts, entry.present), entry.present)

    def features_at(self, places: Ints, wire_type: WireType) -> tuple[pa.Array, Ints]:
        """Returns the values of many `tf.train.Feature`s end to end, and how many each has."""
        starts, ends = self.field_at(places)
        if wire_type == "bytes":
            starts, ends, counts = self.repeated_fields(starts, ends)
            return gather(self.data, starts, ends), counts
        starts, ends = self.field_at(starts)
        if wire_type == "int64":
            return self._integers(starts, ends)
        data = unpack_bytes(gather(self.data, starts, ends))[0]
        return pa.array(data.view(wire_type)), (ends - starts) // np.dtype(wire_type).itemsize

    def repeated_fields(self, starts: Ints, ends: Ints) -> tuple[Ints, Ints, Ints]:
        """Finds the fields that fill each range: their starts, their ends and their number."""
        counts = np.zeros(len(starts), np.int64)
        rows = np.flatnonzero(starts < ends)
        places, found = starts[rows], [np.zeros(0, np.int64)]
        while len(rows) > _FEW_ROWS:
            found.append(places)
            counts[rows] += 1
            places = self.field_at(places)[1]
            more = places < ends[rows]
            rows, places = rows[more], places[more]
        # A step costs the same for one row as for hundreds, so the longest lists go one by one.
        for row, place in zip(rows.tolist(), places.tolist(), strict=True):
            found.append(self._fields_between(place, int(ends[row])))
            counts[row] += len(found[-1])
        return *self.field_at(np.sort(np.concatenate(found))), counts

    def _fields_between(self, place: int, end: int) -> Ints:
        data, found = self.data.data, []
        while place < end:
            found.append(place)
            size = shift = 0
            while data[place := place + 1] > 127:
                size, shift = size | (data[place] & 127) << shift, shift + 7
            place += 1 + (size | data[place] << shift)
        return np.array(found, np.int64)

    def _integers(self, starts: Ints, ends: Ints) -> tuple[pa.Array, Ints]:
        if (ends - starts).max(initial=0) <= MAX_VARINT_BYTES:
            values, after = decode_varints_at(self.data, starts)
            if np.array_equal(after, ends):
                return pa.array(values), np.ones(len(values), np.int64)
        values, offsets = decode_varints(*unpack_bytes(gather(self.data, starts, ends)))
        return pa.array(values), np.diff(offsets)

    def _starts_with(self, places: Ints, prefix: bytes) -> Mask:
        matches = np.ones(len(places), bool)
        for start in range(0, len(prefix), 8):
            piece = prefix[start : start + 8]
            # The word that ends with the piece, since the data may end soon after it.
            before = 8 - len(piece)
            words = self._words[np.minimum(places + (start - before), len(self._words) - 1)]
            matches &= words >> 8 * before == int.from_bytes(piece, "little")
        return matches


def offsets_by_row(counts: Ints, present: Mask) -> Ints:
    """Offsets for all rows, from the counts of those that are present."""
    if len(counts) == len(present):
        return offsets_of(counts)
    all_counts = np.zeros(len(present), np.int64)
    all_counts[present] = counts
    return offsets_of(all_counts)
