"""Writes the bytes of Protocol Buffers and of TFRecord's frames."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import uint64

from shardmill.arrow.arrays import Array, Ints, Mask, offsets_of, read_only
from shardmill.kernels.compiler import SLACK, copy, inlined, kernel, load_word, store_word

HEADER_BYTES = 12
FOOTER_BYTES = 4

_CRC_POLYNOMIAL = 0x82F63B78
_CRC_MASK = 0xA282EAD8
_FIRST_FIELD, _SECOND_FIELD = 0x0A, 0x12


class Entries(NamedTuple):
    """One feature of each row's Example."""

    key: bytes
    """The field that has its name."""
    tag: int
    """Starts the field of `tf.train.Feature` that has the values."""
    is_packed: bool
    """Whether the values are the content of one field, and not fields themselves."""
    data: Array
    offsets: Ints
    present: Mask


def varints(values: Array, offsets: Ints) -> tuple[Array, Ints]:
    """Encodes runs of integers end to end. Turns offsets in values into offsets in bytes."""
    is_short = values.dtype.kind == "u" and values.itemsize < 8
    # Only the pages that get used cost memory.
    data = np.empty(len(values) * (values.itemsize + 1 if is_short else 10) + SLACK, np.uint8)
    starts = np.zeros(len(offsets), np.int64)
    _write_varints(read_only(values), read_only(offsets), data, starts)
    return data[: starts[-1]], starts


def examples(features: Sequence[Entries], rows: int) -> tuple[Array, Ints]:
    """A whole TFRecord for each row, with its features in the order given."""
    inputs = [
        (np.frombuffer(key, np.uint8), tag, is_packed, *map(read_only, arrays))
        for key, tag, is_packed, *arrays in features
    ]
    sizes = np.zeros(rows, np.int64)
    for key, _, is_packed, _, offsets, present in inputs:
        _add_entry_sizes(len(key), is_packed, offsets, present, sizes)
    starts, places = np.zeros(rows + 1, np.int64), np.empty(rows, np.int64)
    _place_examples(sizes, starts)
    records = np.empty(starts[-1] + SLACK, np.uint8)
    _start_examples(sizes, starts, records, places)
    for each in inputs:
        _write_entries(*each, records, places)
    _write_frames(records, starts, _crc_tables())
    return records[: starts[-1]], starts


def framed(data: Array, offsets: Ints) -> tuple[Array, Ints]:
    """Makes a whole TFRecord of each payload."""
    starts = offsets_of(np.diff(offsets) + (HEADER_BYTES + FOOTER_BYTES))
    records = np.empty(starts[-1] + SLACK, np.uint8)
    _copy_payloads(read_only(data), offsets, records, starts)
    _write_frames(records, starts, _crc_tables())
    return records[: starts[-1]], starts


@functools.cache
def _crc_tables() -> Array:
    """Row n has the CRC-32C of each byte that n zeros follow, so eight bytes take one step."""
    tables, crcs = np.empty((8, 256), np.uint32), np.arange(256, dtype=np.uint32)
    for row in tables:
        for _ in range(8):
            crcs = crcs >> 1 ^ (crcs & 1) * _CRC_POLYNOMIAL
        row[:] = crcs
    return tables


@inlined
def _write_varint(data: Array, place: int, value: Any) -> int:
    while value > uint64(127):
        data[uint64(place)] = value | uint64(128)
        place, value = place + 1, value >> uint64(7)
    data[uint64(place)] = value
    return place + 1


@kernel
def _write_varints(values: Array, offsets: Ints, data: Array, starts: Ints) -> None:
    place = 0
    for row in range(len(starts) - 1):
        for position in range(offsets[row], offsets[row + 1]):
            value = uint64(np.int64(values[uint64(position)]))
            if value < uint64(1 << 21):
                # With no branch on the size, which ids make hard to predict.
                second, third = uint64(value >= uint64(1 << 7)), uint64(value >= uint64(1 << 14))
                word = value & uint64(0x7F) | value << uint64(1) & uint64(0x7F00)
                word |= value << uint64(2) & uint64(0x7F0000)
                store_word(data, place, word | second << uint64(7) | third << uint64(15))
                place += 1 + np.int64(second + third)
            else:
                place = _write_varint(data, place, value)
        starts[row + 1] = place


@inlined
def _field_size(size: int) -> int:
    """With its tag and its length."""
    total, rest = size + 2, size >> 7
    while rest:
        total, rest = total + 1, rest >> 7
    return total


@inlined
def _start_field(data: Array, place: int, tag: int, size: int) -> int:
    data[uint64(place)] = tag
    return _write_varint(data, place + 1, uint64(size))


@kernel
def _add_entry_sizes(key: int, is_packed: bool, offsets: Ints, present: Mask, sizes: Ints) -> None:
    for row in range(len(sizes)):
        if present[row]:
            size = offsets[row + 1] - offsets[row]
            feature = _field_size(_field_size(size) if is_packed else size)
            sizes[row] += _field_size(key + _field_size(feature))


@kernel
def _place_examples(sizes: Ints, starts: Ints) -> None:
    for row in range(len(sizes)):
        starts[row + 1] = starts[row] + HEADER_BYTES + _field_size(sizes[row]) + FOOTER_BYTES


@kernel
def _start_examples(sizes: Ints, starts: Ints, records: Array, places: Ints) -> None:
    for row in range(len(sizes)):
        places[row] = _start_field(records, starts[row] + HEADER_BYTES, _FIRST_FIELD, sizes[row])


@kernel
def _write_entries(
    key: Array,
    tag: int,
    is_packed: bool,
    data: Array,
    offsets: Ints,
    present: Mask,
    records: Array,
    places: Ints,
) -> None:
    """What `copy` overwrites after a row is the frames, which are written last."""
    for row in range(len(places)):
        if present[row]:
            size = offsets[row + 1] - offsets[row]
            values = _field_size(size) if is_packed else size
            feature = _field_size(values)
            place = _start_field(
                records, places[row], _FIRST_FIELD, len(key) + _field_size(feature)
            )
            copy(records, place, key, 0, len(key))
            place = _start_field(records, place + len(key), _SECOND_FIELD, feature)
            place = _start_field(records, place, tag, values)
            if is_packed:
                place = _start_field(records, place, _FIRST_FIELD, size)
            copy(records, place, data, offsets[row], size)
            places[row] = place + size


@kernel
def _copy_payloads(data: Array, offsets: Ints, records: Array, starts: Ints) -> None:
    for row in range(len(starts) - 1):
        copy(
            records, starts[row] + HEADER_BYTES, data, offsets[row], offsets[row + 1] - offsets[row]
        )


@inlined
def _write_checksum(data: Array, start: int, stop: int, tables: Array) -> None:
    """Writes the masked CRC-32C of some bytes after them."""
    crc, byte = uint64(0xFFFFFFFF), uint64(255)
    while start + 8 <= stop:
        word, crc = load_word(data, start) ^ crc, uint64(0)
        for step in range(8):
            crc ^= tables[7 - step, word >> uint64(8 * step) & byte]
        start += 8
    for place in range(start, stop):
        crc = crc >> uint64(8) ^ tables[0, (crc ^ data[uint64(place)]) & byte]
    crc ^= uint64(0xFFFFFFFF)
    crc = (crc >> uint64(15) | crc << uint64(17)) + uint64(_CRC_MASK)
    for step in range(4):
        data[uint64(stop + step)] = crc >> uint64(8 * step)


@kernel
def _write_frames(records: Array, starts: Ints, tables: Array) -> None:
    for row in range(len(starts) - 1):
        start, stop = starts[row], starts[row + 1] - FOOTER_BYTES
        store_word(records, start, uint64(stop - start - HEADER_BYTES))
        _write_checksum(records, start, start + 8, tables)
        _write_checksum(records, start + HEADER_BYTES, stop, tables)
