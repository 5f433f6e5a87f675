"""Reads plain integers, and does the arithmetic of ops exactly as TensorFlow does it."""

import numpy as np
import pyarrow as pa
from numba import uint64

from shardmill.arrow.arrays import Array, Ints, null_mask, read_only, unpack_bytes
from shardmill.kernels import logarithm
from shardmill.kernels.compiler import inlined, kernel, load_bytes
from shardmill.kernels.logarithm import EXPONENT_SHIFT, ROOT_OF_A_HALF

_MOST_DIGITS = 18
_SMALLEST = float(np.finfo(np.float64).smallest_normal)
_SMALLEST_SINGLE = np.finfo(np.float32).smallest_normal
_ZEROS = 0x3030303030303030

_log1p_of_parts = inlined(logarithm.log1p_of_parts)


def plain_integers(text: pa.Array) -> pa.Array | None:
    """Gives None unless each value is null, or an integer of up to 18 digits with none to spare."""
    data, offsets = unpack_bytes(text)
    values = np.empty(len(text), np.int64)
    if _parse(read_only(data), offsets, values) != text.null_count:
        return None
    validity = (
        pa.py_buffer(np.packbits(~null_mask(text), None, "little")) if text.null_count else None
    )
    return pa.Array.from_buffers(pa.int64(), len(text), [validity, pa.py_buffer(values)])


def log1p(numbers: Array) -> Array:
    """Gives NaN for -1 or less."""
    results = np.empty(len(numbers))
    _log1p(read_only(numbers), results)
    return results


def scaled(numbers: Array, origin: float, half_unit: float, average: float) -> Array:
    """(x - origin) / unit with the average for NaN, or 0 if there is no unit."""
    results = np.empty(len(numbers))
    _scale(read_only(numbers), origin, half_unit, average, results)
    return results


def as_float32(numbers: Array) -> Array:
    results = np.empty(len(numbers), np.float32)
    _round(read_only(numbers), results)
    return results


@kernel
def _parse(data: Array, offsets: Ints, values: Ints) -> int:
    """Returns how many values are empty, or -1."""
    empty = 0
    for row in range(len(values)):
        start, size = offsets[row], offsets[row + 1] - offsets[row]
        if not size:
            values[row], empty = 0, empty + 1
            continue
        sign = np.int64(data[uint64(start)] == 45)
        start, size, value = start + sign, size - sign, uint64(0)
        if not 0 < size <= _MOST_DIGITS or (data[uint64(start)] == 48) & (size > 1):
            return -1
        while size:
            # Up to eight digits at once, which spares a branch for each.
            some = (size - 1 & 7) + 1
            digits = (load_bytes(data, start, some) ^ uint64(_ZEROS)) << uint64(64 - 8 * some)
            if (digits | digits + uint64(0x7676767676767676)) & uint64(0x8080808080808080):
                return -1
            digits = (digits * uint64(10) + (digits >> uint64(8))) & uint64(0x00FF00FF00FF00FF)
            digits = (digits * uint64(100) + (digits >> uint64(16))) & uint64(0x0000FFFF0000FFFF)
            digits = (digits * uint64(10000) + (digits >> uint64(32))) & uint64(0xFFFFFFFF)
            start, size, value = start + some, size - some, value * uint64(10**8) + digits
        values[row] = np.int64(value) * (1 - 2 * sign)
    return empty


@kernel
def _log1p(numbers: Array, results: Array) -> None:
    for row in range(len(numbers)):
        number = numbers[row]
        total = number + 1.0
        bits = np.float64(total).view(np.int64)
        exponent = bits - ROOT_OF_A_HALF >> EXPONENT_SHIFT
        fraction = np.int64(bits - (exponent << EXPONENT_SHIFT)).view(np.float64)
        result = _log1p_of_parts(number, total, np.float64(exponent), fraction)
        result = result if (total != 1.0) & (total < np.inf) else number
        results[row] = np.nan if number <= -1.0 else result


@inlined
def _flushed(number: float) -> float:
    """TensorFlow takes a subnormal number for zero."""
    return number * 0.0 if abs(number) < _SMALLEST else number


@kernel
def _scale(numbers: Array, origin: float, half_unit: float, average: float, results: Array) -> None:
    half_origin, half_unit = _flushed(origin * 0.5), _flushed(half_unit)
    for row in range(len(numbers)):
        number = average if np.isnan(numbers[row]) else numbers[row]
        result = _flushed(_flushed(_flushed(number * 0.5) - half_origin) / half_unit)
        results[row] = result if half_unit else 0.0


@kernel
def _round(numbers: Array, results: Array) -> None:
    for row in range(len(numbers)):
        result = np.float32(numbers[row])
        results[row] = result * np.float32(0) if abs(result) < _SMALLEST_SINGLE else result
