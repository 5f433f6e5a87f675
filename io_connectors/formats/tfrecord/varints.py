"""Decodes many of Protocol Buffers' variable-length integers at once."""

import itertools

import numpy as np
import numpy.typing as npt

from shardmill import kernels
from shardmill.arrow.arrays import Array, Ints, pooled
from shardmill.installation import is_for_trainer

Bytes = npt.NDArray[np.uint8]

MAX_VARINT_BYTES = 10

_PIECE_BYTES = 192 << 10
LONG_RUN_BYTES = 512

_kernel_is_ready = False


def prepare_kernel() -> None:
    """Lets long runs go to a kernel from now on, unless this is a trainer's install.

    The caller's thread loads it. A reading thread that did so would leave Numba's locks held in any
    process that was forked meanwhile.
    """
    global _kernel_is_ready
    if not is_for_trainer():
        kernels.records.integers(np.zeros(1, np.uint8), np.arange(2))
        _kernel_is_ready = True


def decode_varints_at(data: Bytes, places: Ints) -> tuple[Ints, Ints]:
    """Reads one value at each place. Returns the values and the places after them.

    A place may lie beyond the data, where its value means nothing.
    """
    first = data.take(places, mode="clip")
    values, after = (first & 127).astype(np.int64), places + 1
    longer = np.flatnonzero(first > 127)
    for shift in range(7, 7 * MAX_VARINT_BYTES, 7):
        if not len(longer):
            break
        byte = data.take(after[longer], mode="clip")
        values[longer] |= (byte & 127).astype(np.int64) << shift
        after[longer] += 1
        longer = longer[byte > 127]
    return values, after


def decode_varints(data: Bytes, offsets: Ints) -> tuple[Ints, Ints]:
    """Reads runs of values that lie end to end. Turns offsets in bytes into offsets in values."""
    if _kernel_is_ready and len(data) > LONG_RUN_BYTES * len(offsets):
        return kernels.records.integers(data, offsets)
    is_first = pooled(len(data) + 1, np.bool_)
    is_first[0] = True
    np.less(data, 128, out=is_first[1:])
    values = pooled(int(np.count_nonzero(is_first)) - 1, np.int64)
    counts = np.zeros(len(offsets), np.int64)
    # Whole runs, in pieces that stay in the processor's cache through all the passes over them.
    cuts = np.searchsorted(offsets, np.arange(0, len(data), _PIECE_BYTES))
    for first, last in itertools.pairwise(np.unique([*cuts, len(offsets) - 1]).tolist()):
        start, stop, done = offsets[first], offsets[last], counts[first]
        starts = is_first[start:stop].nonzero()[0]
        values[done : done + len(starts)] = _at_every_byte(data[start:stop]).take(starts)
        counts[first : last + 1] = done + starts.searchsorted(offsets[first : last + 1] - start)
    return values, counts


def _at_every_byte(data: Bytes) -> Array:
    """The value that would start at each byte, which costs less than picking out longer values.

    Each pass doubles the number of bytes that a value may have, and widens the result if need be.
    """
    words: Array = data & 127
    goes_on, span = data > 127, 1
    while span < MAX_VARINT_BYTES and goes_on.any():
        rest = words[span:] * goes_on[: len(data) - span].view(np.uint8)
        wide = np.min_scalar_type(min(max(int(rest.max()), 1) << 7 * span, 2**64 - 1))
        words, rest = words.astype(wide, copy=False), rest.astype(wide, copy=False)
        rest <<= 7 * span
        words[:-span] |= rest
        goes_on, span = goes_on[:-span] & goes_on[span:], 2 * span
    return words
