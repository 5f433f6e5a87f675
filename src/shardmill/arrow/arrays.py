"""Arrow arrays as flat NumPy buffers, and batches as bytes, with no Python object per value."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardmill.arrow.types import is_sequence

Array = npt.NDArray[Any]
Ints = npt.NDArray[np.int64]
Mask = npt.NDArray[np.bool_]

_OFFSET_TYPES: dict[pa.DataType, np.dtype[Any]] = {
    pa.string(): np.dtype(np.int32),
    pa.binary(): np.dtype(np.int32),
    pa.large_string(): np.dtype(np.int64),
    pa.large_binary(): np.dtype(np.int64),
}


def offsets_of(lengths: Array) -> Ints:
    """Returns [0, l0, l0 + l1, ...]."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def positions_within(offsets: Ints) -> Ints:
    """For each value of some lists, its position in its own list."""
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))


def null_mask(array: pa.Array) -> Mask:
    if not array.null_count:
        return np.zeros(len(array), bool)
    return array.is_null().to_numpy(zero_copy_only=False)


def unpack_bytes(array: pa.Array) -> tuple[npt.NDArray[np.uint8], Ints]:
    """Returns the bytes of a text or binary array end to end, and offsets into them from 0."""
    if array.type not in _OFFSET_TYPES:
        array = array.cast(pa.large_binary())
    if array.null_count:
        # A null may own bytes, which must not be mistaken for a value.
        array = array.fill_null(pa.scalar(b"", array.type))
    if not len(array):
        return np.zeros(0, np.uint8), np.zeros(1, np.int64)
    (_, offset_buffer, data), dtype = array.buffers(), _OFFSET_TYPES[array.type]
    offsets = np.frombuffer(offset_buffer, dtype, len(array) + 1, dtype.itemsize * array.offset)
    first, last = int(offsets[0]), int(offsets[-1])
    offsets = offsets.astype(np.int64)
    if first:
        offsets -= first
    return np.frombuffer(data or b"", np.uint8)[first:last], offsets


def pooled(count: int, dtype: type[np.generic]) -> Array:
    """An empty array in Arrow's memory, which is reused where NumPy's would be mapped afresh.

    Only the pages that get written cost memory, so it may be as large as the worst case needs.
    """
    return np.frombuffer(pa.allocate_buffer(int(count) * np.dtype(dtype).itemsize), dtype)


def read_only(array: Array) -> Array:
    """Numba compiles a kernel once for arrays that can be written, and again for the others."""
    view = array.view()
    view.flags.writeable = False
    return view


def wrapped(numbers: Array) -> pa.Array:
    """As `pa.array` of contiguous numbers, at a fraction of its cost for each call."""
    kind = pa.from_numpy_dtype(numbers.dtype)
    return pa.Array.from_buffers(kind, len(numbers), [None, pa.py_buffer(numbers)], 0)


def pack_bytes(data: Array | bytes, offsets: Array) -> pa.LargeBinaryArray:
    """Undoes `unpack_bytes`, without a copy."""
    offset_buffer = pa.py_buffer(np.ascontiguousarray(offsets, np.int64))
    buffers = [None, offset_buffer, pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def unpack_lists(array: pa.Array) -> tuple[pa.Array, Ints]:
    """Returns the values of a list array end to end, and offsets from 0. A null list is empty."""
    if pa.types.is_fixed_size_list(array.type):
        return array.flatten(), offsets_of(~null_mask(array) * array.type.list_size)
    return array.flatten(), offsets_of(array.value_lengths().fill_null(0).to_numpy())


def single_array(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """The numbers of many ranges, end to end."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def pack_lists(values: pa.Array, offsets: Ints, nulls: Mask | None = None) -> pa.Array:
    """Undoes `unpack_lists`, for lists of any length."""
    mask = None if nulls is None or not nulls.any() else pa.array(nulls)
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values, mask=mask)


def pack_tensors(values: pa.Array, rows: int, shape: tuple[int, ...]) -> pa.Array:
    """Makes a column of `rows` tensors out of their values in row-major order."""
    for axis in reversed(range(len(shape))):
        kind = pa.list_(values.type, shape[axis])
        length = rows * math.prod(shape[:axis])
        values = pa.Array.from_buffers(kind, length, [None], children=[values])
    return values


def pack_arrays(arrays: Sequence[Array], kind: pa.DataType) -> pa.Array:
    """A column of lists with one row for each array, which has an axis for each level."""
    levels = []
    while is_sequence(kind):
        levels.append(kind)
        kind = kind.value_type
    shapes = np.array([each.shape for each in arrays], np.int64).reshape(len(arrays), len(levels))
    offsets = offsets_of(shapes.prod(1))
    values = pooled(offsets[-1], kind.to_pandas_dtype())
    for each, start in zip(arrays, offsets.tolist(), strict=False):
        values[start : start + each.size].reshape(each.shape)[...] = each
    column = wrapped(values)
    for axis, level in reversed(list(enumerate(levels))):
        lists = shapes[:, :axis].prod(1)
        if pa.types.is_fixed_size_list(level):
            column = pack_tensors(column, int(lists.sum()), (level.list_size,))
        else:
            column = pack_lists(column, offsets_of(np.repeat(shapes[:, axis], lists)))
    return column


def unpack_arrays(column: pa.Array) -> list[Array | None]:
    """Undoes `pack_arrays` without a copy. A row with a null or with uneven lists gives None."""
    starts, sizes, uneven = np.arange(len(column) + 1), [], null_mask(column)
    while is_sequence(column.type):
        if column.null_count:
            uneven = uneven | (np.diff(offsets_of(null_mask(column))[starts]) > 0)
        if pa.types.is_fixed_size_list(column.type) and not column.null_count:
            sizes.append(np.full(len(uneven), column.type.list_size))
            column, starts = column.flatten(), starts * column.type.list_size
            continue
        column, offsets = unpack_lists(column)
        lengths = np.append(np.diff(offsets), 0)
        sizes.append(lengths[starts[:-1]] * (np.diff(starts) > 0))
        differs = lengths[:-1] != np.repeat(sizes[-1], np.diff(starts))
        uneven, starts = uneven | (np.diff(offsets_of(differs)[starts]) > 0), offsets[starts]
    if column.null_count:
        uneven = uneven | (np.diff(offsets_of(null_mask(column))[starts]) > 0)
        column = column.fill_null(0)
    values, bounds = column.to_numpy(), starts.tolist()
    return [
        None if uneven[row] else values[bounds[row] : bounds[row + 1]].reshape(shape)
        for row, shape in enumerate(np.stack(sizes, 1).tolist())
    ]


def spread(values: pa.Array, nulls: Mask) -> pa.Array:
    """Puts nulls in among values. Undoes `drop_null`."""
    if not nulls.any():
        return values
    return values.take(pa.array(np.cumsum(~nulls) - 1, mask=nulls))


def with_nulls(values: pa.Array, nulls: Mask) -> pa.Array:
    """Replaces the chosen values by nulls."""
    return values.take(pa.array(np.arange(len(values)), mask=nulls)) if nulls.any() else values


def innermost(array: pa.Array) -> pa.Array:
    """The values inside any number of lists, end to end."""
    while is_sequence(array.type):
        array = array.flatten()
    return array


def batch_of(columns: Mapping[str, pa.Array], rows: int) -> pa.RecordBatch:
    """A batch that knows its number of rows even if it has no columns."""
    if columns:
        return pa.record_batch(dict(columns))
    return pa.record_batch({"": pa.nulls(rows)}).select([])


def batch_to_bytes(batch: pa.RecordBatch, compression: str | None = None) -> bytes:
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def batch_from_bytes(data: bytes | pa.Buffer) -> pa.RecordBatch:
    return pa.ipc.open_stream(data).read_next_batch()
