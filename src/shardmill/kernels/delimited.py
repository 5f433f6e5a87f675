"""Splits rows of delimited text into Arrow columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numba import uint64

from shardmill.arrow.arrays import Array, Ints, offsets_of, pooled
from shardmill.kernels.compiler import (
    SLACK,
    bytes_between,
    copy,
    inlined,
    kernel,
    lowest_bit,
    prefetch,
)

_LF, _CR = 10, 13
_WINDOW = 64
_FIELDS_AT_A_TIME = 10_000
"""Their text stays in the processor's cache while one column after another is copied."""


def split(
    text: bytes, delimiter: bytes, quote: bytes, width: int, wanted: Sequence[int]
) -> list[pa.Array] | None:
    """Gives the wanted columns as binary, or None if some row does not have `width` fields.

    The text must end with a line end, and each quote that opens a field must close at its end.
    Blank lines are skipped, and an empty field is null unless it is quoted.
    """
    data, mark = np.frombuffer(text, np.uint8), quote[0] if quote else -1
    tail = np.full(_WINDOW, _LF, np.uint8)
    tail[: len(data) % _WINDOW] = data[len(data) - len(data) % _WINDOW :]
    bounds = pooled(len(data) + len(data) // width + width + 2, np.int32)
    if (rows := _find_fields(data, tail, delimiter[0], mark, width, bounds)) < 0:
        return None
    fields, chosen = bounds[: rows * (width + 1)].reshape(rows, width + 1), np.array(wanted)
    _add_up(fields, totals := np.zeros(width + 1, np.int64))
    starts = offsets_of(np.diff(totals)[chosen] - rows + SLACK)
    values, offsets = (
        pooled(starts[-1], np.uint8),
        pooled(len(chosen) * (rows + 1), np.int32).reshape(len(chosen), -1),
    )
    offsets[:, 0] = 0
    nulls, null_counts = np.zeros((len(chosen), rows // 8 + 1), np.uint8), np.zeros_like(chosen)
    _copy_fields(data, fields, chosen, mark, values, starts, offsets, nulls, null_counts)
    columns, sizes = [], offsets[:, -1].tolist()
    for n, (start, count) in enumerate(zip(starts.tolist(), null_counts.tolist(), strict=False)):
        validity = pa.py_buffer(~nulls[n]) if count else None
        own = pa.py_buffer(offsets[n]), pa.py_buffer(values[start : start + sizes[n]])
        columns.append(pa.Array.from_buffers(pa.binary(), rows, [validity, *own], count))
    return columns


@inlined
def _marks(data: Array, place: int, delimiter: int, quote: int) -> Any:
    found = bytes_between(data, place, delimiter, delimiter)
    found |= bytes_between(data, place, _LF, _LF) | bytes_between(data, place, _CR, _CR)
    return found | bytes_between(data, place, quote, quote) if quote >= 0 else found


@kernel
def _find_fields(
    data: Array, tail: Array, delimiter: int, quote: int, width: int, bounds: Array
) -> int:
    """Stores for each row the place before its first field, and the end of every field."""
    rows, count, start, closed, is_quoted = 0, 1, 0, -2, False
    row_end, bounds[0] = width, -1
    for window in range(0, len(data), _WINDOW):
        if window + _WINDOW <= len(data):
            marks = _marks(data, window, delimiter, quote)
        else:
            marks = _marks(tail, 0, delimiter, quote) & ~(~uint64(0) << uint64(len(data) - window))
        while marks:
            place = window + lowest_bit(marks)
            marks &= marks - uint64(1)
            byte = data[uint64(place)]
            if byte == quote:
                if is_quoted:
                    is_quoted, closed = False, place
                elif place == start or place == closed + 1:
                    is_quoted = True
            elif not is_quoted:
                if byte == delimiter or place > start or count > row_end - width + 1:
                    bounds[uint64(count)] = place
                    count += 1
                if byte != delimiter:
                    if count == row_end + 1:
                        rows, count, row_end = rows + 1, count + 1, row_end + width + 1
                    elif count != row_end - width + 1:
                        return -1
                    bounds[uint64(count - 1)] = place
                start = place + 1
    return rows if count == row_end - width + 1 else -1


@kernel
def _add_up(fields: Array, totals: Ints) -> None:
    for row in range(len(fields)):
        for column in range(len(totals)):
            totals[column] += fields[row, column]


@kernel
def _copy_fields(
    data: Array,
    fields: Array,
    chosen: Ints,
    quote: int,
    values: Array,
    starts: Ints,
    offsets: Array,
    nulls: Array,
    null_counts: Ints,
) -> None:
    step = max(_FIELDS_AT_A_TIME // fields.shape[1], 16)
    for first in range(0, len(fields), step):
        last = min(first + step, len(fields)) - 1
        # The processor does not foresee reads that go down a column.
        for place in range(
            fields[first, 0] + 1, fields[last, -1] if len(chosen) > 2 else 0, _WINDOW
        ):
            prefetch(data, place)
        for place in range(first * fields.strides[0], last * fields.strides[0], _WINDOW):
            prefetch(fields, place)
        for number in range(len(chosen)):
            column, base = uint64(chosen[number]), starts[number]
            place = base + offsets[number, first]
            for row in range(first, last + 1):
                start = fields[uint64(row), column] + 1
                size = fields[uint64(row), column + uint64(1)] - start
                if not size:
                    nulls[number, row >> 3] |= 1 << (row & 7)
                    null_counts[number] += 1
                elif data[uint64(start)] == quote:
                    size = _unquote(values, place, data, start + 1, start + size - 1, quote)
                else:
                    copy(values, place, data, start, size)
                place += size
                offsets[number, uint64(row + 1)] = place - base


@inlined
def _unquote(target: Array, place: int, data: Array, start: int, stop: int, quote: int) -> int:
    """Copies the inside of a quoted field, with one quote for each pair. Returns the size."""
    size = 0
    while start < stop:
        if start + _WINDOW <= len(data):
            run = min(lowest_bit(bytes_between(data, start, quote, quote)), stop - start)
            copy(target, place + size, data, start, run)
            start, size = start + run, size + run
        if start < stop:
            target[place + size] = data[start]
            start, size = start + 1 + (data[start] == quote), size + 1
    return size
