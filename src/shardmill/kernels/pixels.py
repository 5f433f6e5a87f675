"""Resizes images to the very pixels of Pillow's bilinear filter, and adds up their channels."""

import functools

import numpy as np

from shardmill.arrow.arrays import Array, Ints, read_only
from shardmill.kernels.compiler import WEIGHT_BITS, copy_pixel, kernel, weigh_bytes

_LANES = 64
_ROWS = _LANES // 4
"""So many rows are resized side by side, with four bytes for each pixel."""
_RUNS = 1 << 16
"""So many squares of bytes fit into 32 bits."""


def can_resize(before: tuple[int, int], after: tuple[int, int]) -> bool:
    """Where the height shrinks by far more than the width, Pillow takes the columns first."""
    return before[0] - after[0] <= max(2 * (before[1] - after[1]), 0)


def resize(pixels: Array, size: tuple[int, int]) -> Array:
    """Along each row and then along each column, with a rounding after both."""
    rows, columns, channels = pixels.shape
    line = size[1] * channels
    wide = np.empty((rows + _ROWS) * (line + 4) + _LANES, np.uint8)
    turned = np.empty((columns + size[1]) * _LANES, np.uint8)
    data = read_only(np.ascontiguousarray(pixels).reshape(-1))
    _along_rows(data, rows, columns, channels, *_weights(columns, size[1]), turned, wide)
    result = np.empty(size[0] * line + _LANES, np.uint8)
    _along_columns(wide, line, *_weights(rows, size[0]), result)
    return result[:-_LANES].reshape(*size, channels)


@functools.lru_cache(256)
def _weights(before: int, after: int) -> tuple[Ints, Ints, Array]:
    """For each new pixel: the first old one that counts, how many do, and their weights."""
    scale = before / after
    reach, centres = max(scale, 1.0), (np.arange(after) + 0.5) * scale
    first = np.maximum((centres - reach + 0.5).astype(np.int64), 0)
    counts = np.minimum((centres + reach + 0.5).astype(np.int64), before) - first
    taps = np.arange(counts.max())
    distances = np.abs((taps + first[:, None] - centres[:, None] + 0.5) * (1 / reach))
    weights = np.maximum(1 - distances, 0) * (taps < counts[:, None])
    weights /= weights.cumsum(1)[:, -1:]
    return first, counts, (weights * (1 << WEIGHT_BITS) + 0.5).astype(np.int32)


@kernel
def _along_rows(
    data: Array,
    rows: int,
    columns: int,
    channels: int,
    first: Ints,
    counts: Ints,
    weights: Array,
    turned: Array,
    wide: Array,
) -> None:
    stride, results = len(first) * channels + 4, columns * _LANES
    # Four bytes from one of the last pixels on would pass the end of the data.
    whole = max(columns - 3, 0)
    for top in range(0, rows, _ROWS):
        for row in range(min(_ROWS, rows - top)):
            start = (top + row) * columns * channels
            for x in range(whole):
                copy_pixel(turned, x * _LANES + 4 * row, data, start + x * channels)
            for x in range(whole, columns):
                for channel in range(channels):
                    turned[x * _LANES + 4 * row + channel] = data[start + x * channels + channel]
        for x in range(len(first)):
            place = results + x * _LANES
            weigh_bytes(turned, place, turned, first[x] * _LANES, _LANES, weights[x, : counts[x]])
        for row in range(_ROWS):
            for x in range(len(first)):
                place = (top + row) * stride + x * channels
                copy_pixel(wide, place, turned, results + x * _LANES + 4 * row)


@kernel
def _along_columns(
    wide: Array, line: int, first: Ints, counts: Ints, weights: Array, result: Array
) -> None:
    stride = line + 4
    for y in range(len(first)):
        own = weights[y, : counts[y]]
        for x in range(0, line, _LANES):
            weigh_bytes(result, y * line + x, wide, first[y] * stride + x, stride, own)


def channel_totals(values: Array, channels: int) -> tuple[Ints, Ints, Array, Array]:
    """For each channel of some uint8: the sum, the sum of squares, the least and the greatest."""
    width = channels * _LANES
    sums, squares = np.zeros((2, width), np.int64)
    low, high = np.full(width, 255, np.uint8), np.zeros(width, np.uint8)
    for start in range(0, len(values), width * _RUNS):
        part = np.zeros((2, width), np.uint32)
        _add_up(read_only(values[start : start + width * _RUNS]), part[0], part[1], low, high)
        sums += part[0]
        squares += part[1]
    shape = _LANES, channels
    return (
        sums.reshape(shape).sum(0),
        squares.reshape(shape).sum(0),
        low.reshape(shape).min(0),
        high.reshape(shape).max(0),
    )


@kernel
def _add_up(values: Array, sums: Array, squares: Array, low: Array, high: Array) -> None:
    for start in range(0, len(values), len(sums)):
        run = values[start : start + len(sums)]
        for lane in range(len(run)):
            value = run[lane]
            sums[lane] += value
            squares[lane] += np.uint32(value) * np.uint32(value)
            low[lane], high[lane] = min(low[lane], value), max(high[lane], value)
