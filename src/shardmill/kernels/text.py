"""Lower-cases and splits Arrow text exactly as Python's `str` does."""

import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import int64, uint64

from shardmill.arrow.arrays import Array, Ints, pooled, read_only, unpack_bytes
from shardmill.kernels.compiler import SLACK, bytes_between, copy, inlined, kernel, lowest_bit

_WINDOW = 64
_LAST_CASED = 0x1FFFF
_LAST_SPACE = 0x3000
_NOT_ONE_TO_ONE = "İΣ"
"""The first becomes two characters, and the second depends on its neighbours."""


def lower(strings: pa.Array) -> pa.Array:
    data, offsets = unpack_bytes(strings)
    if _is_ascii(data):
        # Made anew, because Arrow's function misreads offsets that do not start at 0.
        result = pc.ascii_lower(_strings(data, pa.array(offsets, pa.int32()).to_numpy()))
    else:
        result = _lower_unicode(strings, data, offsets)
    return pc.if_else(strings.is_valid(), result, None) if strings.null_count else result


def _lower_unicode(strings: pa.Array, data: Array, offsets: Ints) -> pa.Array:
    # A letter of two bytes may become one of three.
    lowered = pooled(len(data) * 3 // 2, np.uint8)
    ends, is_left = np.zeros(len(offsets), np.int32), np.zeros(len(strings), bool)
    _lower(read_only(data), offsets, small_letters(), lowered, ends, is_left)
    if not is_left.any():
        return _strings(lowered, ends)
    by_python = pa.array(
        [each.lower() for each in strings.filter(is_left).to_pylist()], pa.string()
    )
    return pc.replace_with_mask(_strings(lowered, ends), pa.array(is_left), by_python)


def split_words(strings: pa.Array) -> tuple[pa.Array, Ints]:
    """Returns the words end to end, and where each string's start. A null has none."""
    data, offsets = unpack_bytes(strings)
    if not _is_ascii(data):
        _blank_out(data := data.copy(), white_space())
    size = len(data)
    letters, ends = pooled(size + SLACK, np.uint8), pooled(size // 2 + len(offsets), np.int32)
    starts = np.zeros(len(offsets), np.int64)
    _split(read_only(data), offsets, letters, ends, starts)
    return _strings(letters, ends[: starts[-1] + 1]), starts


def _is_ascii(data: Array) -> bool:
    return bool(data.max(initial=0) < 0x80)


def _strings(data: Array, offsets: Array) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data[: offsets[-1]])]
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)


@functools.cache
def small_letters() -> Array:
    """By code point. It has -1 for those that are left to Python."""
    letters = map(chr, range(_LAST_CASED + 1))
    return np.array([-1 if c in _NOT_ONE_TO_ONE else ord(c.lower()) for c in letters], np.int32)


@functools.cache
def white_space() -> Array:
    return np.array([chr(point).isspace() for point in range(_LAST_SPACE + 1)])


@inlined
def decode(data: Array, place: int) -> tuple[int, int]:
    """The code point at a place of valid UTF-8, and how many bytes it has."""
    first = int64(data[place])
    if first < 0x80:
        return first, 1
    size = min(2 + (first >= 0xE0) + (first >= 0xF0), len(data) - place)
    point = first & 0x7F >> size
    for step in range(1, size):
        point = point << 6 | data[place + step] & 0x3F
    return point, size


@kernel
def _lower(
    data: Array, offsets: Array, small: Array, lowered: Array, ends: Array, is_left: Array
) -> None:
    end = 0
    for row in range(len(is_left)):
        place = offsets[row]
        while place < offsets[row + 1]:
            point, size = decode(data, place)
            letter = small[point] if point < len(small) else point
            if letter == point or letter < 0:
                is_left[row] |= letter < 0
                for step in range(size):
                    lowered[end + step] = data[place + step]
                end += size
            else:
                more = (letter >= 0x80) + (letter >= 0x800) + (letter >= 0x10000)
                lowered[end] = letter >> 6 * more | (0xFF80 >> more if more else 0)
                for step in range(more):
                    lowered[end + more - step] = 0x80 | letter >> 6 * step & 0x3F
                end += more + 1
            place += size
        ends[row + 1] = end


@kernel
def _blank_out(data: Array, spaces: Array) -> None:
    """Turns each byte of a wide space into a plain space."""
    place = 0
    while place < len(data):
        point, size = decode(data, place)
        if size > 1 and point < len(spaces) and spaces[point]:
            for step in range(size):
                data[place + step] = 0x20
        place += size


@kernel
def _split(data: Array, offsets: Array, letters: Array, ends: Array, starts: Ints) -> None:
    count = end = ends[0] = 0
    for row in range(len(starts) - 1):
        start, stop = offsets[row], offsets[row + 1]
        for window in range(start, stop + 1, _WINDOW):
            if window + _WINDOW <= len(data):
                spaces = bytes_between(data, window, 9, 13) | bytes_between(data, window, 28, 32)
            else:
                spaces = uint64(0)
                for step in range(stop - window):
                    byte = data[window + step]
                    spaces |= uint64(9 <= byte <= 13 or 28 <= byte <= 32) << uint64(step)
            if stop - window < _WINDOW:
                # The string's end counts as one last space.
                last = uint64(1) << uint64(stop - window)
                spaces = spaces & (last - uint64(1)) | last
            while spaces:
                place = window + lowest_bit(spaces)
                spaces &= spaces - uint64(1)
                if place > start:
                    copy(letters, end, data, start, place - start)
                    count, end = count + 1, end + place - start
                    ends[uint64(count)] = end
                start = place + 1
        starts[row + 1] = count
