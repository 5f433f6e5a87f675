"""Writes the bytes of Protocol Buffers and TFRecord's frames, and reads long runs of integers."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import int64, uint64

from shardmill.arrow.arrays import Array, Ints, Mask, offsets_of, pooled, read_only
from shardmill.kernels.compiler import (
    HAS_CRC_INSTRUCTION,
    SLACK,
    bytes_between,
    copy,
    crc_of_word,
    inlined,
    kernel,
    load_bytes,
    load_word,
    lowest_bit,
    store_word,
)

HEADER_BYTES = 12
FOOTER_BYTES = 4

_CRC_POLYNOMIAL = 0x82F63B78
_CRC_MASK = 0xA282EAD8
_FIRST_FIELD, _SECOND_FIELD = 0x0A, 0x12
_WINDOW = 64
_SHORT_ENTRY = 120
_ROWS_AT_A_TIME = 128
"""Their records stay in the processor's cache while one feature after another is added."""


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
    data = pooled(len(values) * (values.itemsize + 1 if is_short else 10) + SLACK, np.uint8)
    starts = np.zeros(len(offsets), np.int64)
    _write_varints(read_only(values), read_only(offsets), data, starts)
    return data[: starts[-1]], starts


def integers(data: Array, offsets: Ints) -> tuple[Ints, Ints]:
    """Undoes `varints`."""
    values, counts = pooled(len(data), np.int64), np.zeros(len(offsets), np.int64)
    _read_varints(read_only(data), read_only(offsets), values, counts)
    return values[: counts[-1]], counts


def examples(features: Sequence[Entries], rows: int) -> tuple[Array, Ints]:
    """A whole TFRecord for each row, with its features in the order given."""
    key_starts = offsets_of(np.array([len(each.key) for each in features], np.int64))
    keys = np.frombuffer(b"".join([*(each.key for each in features), bytes(SLACK)]), np.uint8)
    kinds = np.array([(each.tag, each.is_packed) for each in features], np.int64).reshape(-1, 2)
    data, base = pooled(sum(len(each.data) for each in features), np.uint8), 0
    offsets = pooled(len(features) * (rows + 1), np.int64).reshape(len(features), rows + 1)
    present = np.empty((len(features), rows), bool)
    for number, each in enumerate(features):
        data[base : base + len(each.data)], present[number] = each.data, each.present
        np.add(each.offsets, base, out=offsets[number])
        base += len(each.data)
    columns, sizes = (key_starts, kinds, offsets, present), np.zeros(rows, np.int64)
    _measure_examples(*columns, sizes, starts := np.zeros(rows + 1, np.int64))
    records = pooled(starts[-1] + SLACK, np.uint8)
    _write_examples(keys, data, *columns, sizes, starts, records, _crc_tables())
    return records[: starts[-1]], starts


def framed(data: Array, offsets: Ints) -> tuple[Array, Ints]:
    """Makes a whole TFRecord of each payload."""
    starts = offsets_of(np.diff(offsets) + (HEADER_BYTES + FOOTER_BYTES))
    records = pooled(starts[-1] + SLACK, np.uint8)
    _write_payloads(read_only(data), offsets, records, starts, _crc_tables())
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
                place += 1 + int64(second + third)
            else:
                place = _write_varint(data, place, value)
        starts[row + 1] = place


@kernel
def _read_varints(data: Array, offsets: Ints, values: Ints, counts: Ints) -> None:
    count = 0
    for row in range(len(counts) - 1):
        start, stop = offsets[row], min(offsets[row + 1], len(data))
        for window in range(start, stop, _WINDOW):
            if window + _WINDOW <= stop:
                ends = bytes_between(data, window, 0, 127)
            else:
                ends = uint64(0)
                for step in range(stop - window):
                    ends |= uint64(data[window + step] < 128) << uint64(step)
            while ends:
                size = window + lowest_bit(ends) + 1 - start
                ends &= ends - uint64(1)
                if size <= 3:
                    word = load_bytes(data, start, size)
                    value = word & uint64(0x7F) | word >> uint64(1) & uint64(0x3F80)
                    value |= word >> uint64(2) & uint64(0x1FC000)
                else:
                    value = uint64(0)
                    for step in range(min(size, 10)):
                        value |= uint64(data[start + step] & 127) << uint64(7 * step)
                values[uint64(count)], count, start = value, count + 1, start + size
        counts[row + 1] = count


@inlined
def _field_size(size: int) -> int:
    """With its tag and its length."""
    if size < 128:
        return size + 2
    total, rest = size + 2, size >> 7
    while rest:
        total, rest = total + 1, rest >> 7
    return total


@inlined
def _start_field(data: Array, place: int, tag: int, size: int) -> int:
    data[uint64(place)] = tag
    return _write_varint(data, place + 1, uint64(size))


@inlined
def _write_checksum(data: Array, start: int, stop: int, tables: Array) -> None:
    """Writes the masked CRC-32C of some bytes after them."""
    crc, byte = uint64(0xFFFFFFFF), uint64(255)
    while start + 8 <= stop:
        if HAS_CRC_INSTRUCTION:
            crc = crc_of_word(crc, load_word(data, start))
        else:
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


@inlined
def _write_frame(records: Array, start: int, stop: int, tables: Array) -> None:
    """Comes last, because `copy` overwrites what follows a payload."""
    store_word(records, start, uint64(stop - start - HEADER_BYTES - FOOTER_BYTES))
    _write_checksum(records, start, start + 8, tables)
    _write_checksum(records, start + HEADER_BYTES, stop - FOOTER_BYTES, tables)


@kernel
def _write_payloads(
    data: Array, offsets: Ints, records: Array, starts: Ints, tables: Array
) -> None:
    for row in range(len(starts) - 1):
        copy(
            records, starts[row] + HEADER_BYTES, data, offsets[row], offsets[row + 1] - offsets[row]
        )
        _write_frame(records, starts[row], starts[row + 1], tables)


@kernel
def _measure_examples(
    key_starts: Ints, kinds: Ints, offsets: Ints, present: Mask, sizes: Ints, starts: Ints
) -> None:
    for number in range(len(kinds)):
        key_size, is_packed = key_starts[number + 1] - key_starts[number], kinds[number, 1]
        for row in range(len(sizes)):
            if present[number, row]:
                size = offsets[number, row + 1] - offsets[number, row]
                feature = _field_size(_field_size(size) if is_packed else size)
                sizes[row] += _field_size(key_size + _field_size(feature))
    for row in range(len(sizes)):
        starts[row + 1] = starts[row] + HEADER_BYTES + _field_size(sizes[row]) + FOOTER_BYTES


@kernel
def _write_examples(
    keys: Array,
    data: Array,
    key_starts: Ints,
    kinds: Ints,
    offsets: Ints,
    present: Mask,
    places: Ints,
    starts: Ints,
    records: Array,
    tables: Array,
) -> None:
    """`places` has the size of each row's features at first."""
    for first in range(0, len(places), _ROWS_AT_A_TIME):
        rows = range(first, min(first + _ROWS_AT_A_TIME, len(places)))
        for row in rows:
            places[row] = _start_field(
                records, starts[row] + HEADER_BYTES, _FIRST_FIELD, places[row]
            )
        for number in range(len(kinds)):
            key, tag, is_packed = key_starts[number], kinds[number, 0], kinds[number, 1]
            key_size = key_starts[number + 1] - key
            for row in rows:
                if not present[number, uint64(row)]:
                    continue
                start = offsets[number, uint64(row)]
                size = offsets[number, uint64(row + 1)] - start
                place = places[uint64(row)]
                if key_size + size < _SHORT_ENTRY:
                    # Every length is one byte, so whole words can be stored.
                    values = size + 2 * is_packed
                    head = _SECOND_FIELD | values + 2 << 8 | tag << 16 | values << 24
                    store_word(records, place, _FIRST_FIELD | key_size + values + 4 << 8)
                    copy(records, place + 2, keys, key, key_size)
                    store_word(
                        records, place + 2 + key_size, head | _FIRST_FIELD << 32 | size << 40
                    )
                    place += key_size + 6 + 2 * is_packed
                else:
                    values = _field_size(size) if is_packed else size
                    feature = _field_size(values)
                    place = _start_field(
                        records, place, _FIRST_FIELD, key_size + _field_size(feature)
                    )
                    copy(records, place, keys, key, key_size)
                    place = _start_field(records, place + key_size, _SECOND_FIELD, feature)
                    place = _start_field(records, place, tag, values)
                    if is_packed:
                        place = _start_field(records, place, _FIRST_FIELD, size)
                copy(records, place, data, start, size)
                places[uint64(row)] = place + size
        for row in rows:
            _write_frame(records, starts[row], starts[row + 1], tables)
