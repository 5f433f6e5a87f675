"""Compiles kernels, and gives them the few machine instructions that Numba has no name for.

Nothing here checks bounds. Each kernel says what its caller must have made room for.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from shardmill.arrow.arrays import Array
from shardmill.errors import UsageError

F = TypeVar("F", bound=Callable[..., Any])

SLACK = 16
"""How many bytes `copy` may overwrite after those that it was asked to."""
WEIGHT_BITS = 22

if numba.config.DISABLE_JIT:
    raise UsageError("shardmill's kernels run only compiled. Unset NUMBA_DISABLE_JIT.")

# Numba would import the rest of itself in the first call of a kernel, outside the import's context.
cpu_target.target_context.refresh()

HAS_CRC_INSTRUCTION = "+sse4.2" in cpu_target.target_context.codegen().magic_tuple()[2]

_WORD, _BYTE = ir.IntType(64), ir.IntType(8)
# Without Numba's runtime a kernel cannot allocate, and counts no references in its loops.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


class _Cache(FunctionCache):
    """Compiled code can always be made again, so a damaged file or a full disk stops nothing."""

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)
        except Exception:
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *arguments: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(*arguments)


def kernel(function: F) -> F:
    """Compiles on the first call, and keeps the code on disk if any folder for it is writable."""
    compiled = numba.njit(nogil=True, **_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):
        compiled._cache = _Cache(function)
    return cast(F, compiled)


def inlined(function: F) -> F:
    """For a function that only kernels call."""
    return cast(F, numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))


def _address(context: Any, builder: Any, kind: Any, values: Any, item: Any) -> Any:
    """`values` start with an array and a place in its bytes."""
    array, place, *_ = values
    start = builder.bitcast(
        context.make_array(kind)(context, builder, array).data, _BYTE.as_pointer()
    )
    return builder.bitcast(builder.gep(start, [place]), item.as_pointer())


def _repeated(builder: Any, value: Any) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, 64)(ir.Undefined), value, _WORD(0))
    return builder.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), 64)(None))


@intrinsic
def load_word(_: Any, data: Any, place: Any) -> Any:
    """The eight bytes from a place on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, data, values, _WORD), align=1)

    return types.uint64(data, types.int64), emit


@intrinsic
def store_word(_: Any, data: Any, place: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, data, values, _WORD), align=1)

    return types.void(data, types.int64, types.uint64), emit


@intrinsic
def lowest_bit(_: Any, word: Any) -> Any:
    """The position of the lowest bit that is set."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], ir.IntType(1)(0))

    return types.int64(types.uint64), emit


@intrinsic
def bytes_between(_: Any, data: Any, place: Any, low: Any, high: Any) -> Any:
    """A bit for each of 64 bytes, which is set if the byte is from `low` to `high`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = ir.VectorType(_BYTE, 64)
        found = builder.load(_address(context, builder, data, values, vector), align=1)
        above = builder.sub(found, _repeated(builder, values[2]))
        width = _repeated(builder, builder.sub(values[3], values[2]))
        return builder.bitcast(builder.icmp_unsigned("<=", above, width), _WORD)

    return types.uint64(data, types.int64, types.uint8, types.uint8), emit


@intrinsic
def weigh_bytes(
    _: Any, target: Any, place: Any, data: Any, start: Any, step: Any, weights: Any
) -> Any:
    """Stores the rounded, weighted sum of runs of 64 bytes, which lie `step` apart from `start` on.

    The weights are int32 with `WEIGHT_BITS` after the point, not negative, and add up to 1.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        number = ir.IntType(32)
        narrow, wide = ir.VectorType(_BYTE, 64), ir.VectorType(number, 64)
        factors = context.make_array(weights)(context, builder, values[5])
        total = cgutils.alloca_once_value(builder, wide([1 << WEIGHT_BITS - 1] * 64))
        with cgutils.for_range(builder, factors.nitems) as loop:
            run = values[2], builder.add(values[3], builder.mul(loop.index, values[4]))
            found = builder.load(_address(context, builder, data, run, narrow), align=1)
            weight = _repeated(builder, builder.load(builder.gep(factors.data, [loop.index])))
            term = builder.mul(builder.zext(found, wide), weight)
            builder.store(builder.add(builder.load(total), term), total)
        result = builder.trunc(builder.lshr(builder.load(total), wide([WEIGHT_BITS] * 64)), narrow)
        builder.store(result, _address(context, builder, target, values, narrow), align=1)

    return types.void(target, types.int64, data, types.int64, types.int64, weights), emit


@intrinsic
def copy_pixel(_: Any, target: Any, place: Any, data: Any, start: Any) -> Any:
    """Copies four bytes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pixel = builder.load(_address(context, builder, data, values[2:], ir.IntType(32)), align=1)
        builder.store(pixel, _address(context, builder, target, values, ir.IntType(32)), align=1)

    return types.void(target, types.int64, data, types.int64), emit


@intrinsic
def prefetch(_: Any, data: Any, place: Any) -> Any:
    """Asks for the byte at a place to be brought into the processor's cache."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, number = _address(context, builder, data, values, _BYTE), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        builder.call(function, [address, number(0), number(3), number(1)])

    return types.void(data, types.int64), emit


@intrinsic
def crc_of_word(_: Any, crc: Any, word: Any) -> Any:
    """Takes a CRC-32C eight bytes further, on a processor that `HAS_CRC_INSTRUCTION`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(_WORD, [_WORD, _WORD])
        name = "llvm.x86.sse42.crc32.64.64"
        return builder.call(builder.module.declare_intrinsic(name, fnty=kind), values)

    return types.uint64(types.uint64, types.uint64), emit


@inlined
def copy(target: Array, place: int, source: Array, start: int, size: int) -> None:
    """Copies whole words, which for a short value is much faster than its exact bytes."""
    if start + size + SLACK > len(source):
        for step in range(size):
            target[place + step] = source[start + step]
        return
    store_word(target, place, load_word(source, start))
    store_word(target, place + 8, load_word(source, start + 8))
    step = SLACK
    while step < size:
        store_word(target, place + step, load_word(source, start + step))
        store_word(target, place + step + 8, load_word(source, start + step + 8))
        step += SLACK


@inlined
def load_bytes(data: Array, start: int, size: int) -> Any:
    """Up to eight bytes as a word, the first of them lowest."""
    if start + 8 <= len(data):
        # In two steps, because a shift by all 64 bits is undefined.
        half = numba.uint64(4 * min(size, 8))
        return load_word(data, start) & ~(~numba.uint64(0) << half << half)
    word = numba.uint64(0)
    for step in range(size):
        word |= numba.uint64(data[start + step]) << numba.uint64(8 * step)
    return word
