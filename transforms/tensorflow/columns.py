"""A column inside the graph, and its way from and to Arrow with no Python object per value."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrow import arrays
from shardmill.arrow.arrays import Ints, Mask
from shardmill.arrow.types import element_type, inner_shape, list_depth
from shardmill.frameworks import Tensor, tf
from shardmill.transforms.values import NULL_INTEGER, NULL_TEXT, form_of, from_form, to_form

_FEW_VALUES = 512
"""For so few, a Python object for each costs less than one more call of TensorFlow."""


@dataclass(frozen=True)
class Column:
    values: Tensor
    """All values end to end, in the shape (n, *fixed axes)."""
    splits: tuple[Tensor, ...] = ()
    """For each axis whose length varies, outermost first, where each list starts."""

    def holding(self, values: Tensor) -> "Column":
        return replace(self, values=values)

    def nulls(self) -> Tensor:
        if self.values.dtype.is_floating:
            return tf.math.is_nan(self.values)
        stand_in = NULL_TEXT if self.values.dtype == tf.string else NULL_INTEGER
        return tf.equal(self.values, tf.constant(stand_in, self.values.dtype))

    def row_starts(self) -> Tensor:
        """Where each row's values start, and where the last row's end."""
        if not self.splits:
            return tf.range(tf.shape(self.values, tf.int64)[0] + 1)
        starts = self.splits[0]
        for inner in self.splits[1:]:
            starts = tf.gather(inner, starts)
        return starts

    def count_by_row(self, amounts: Tensor) -> Tensor:
        """Adds up, for each row, a mask or counts that have one entry for each value."""
        counts = tf.cast(amounts, tf.int64)
        if counts.shape.rank > 1:
            counts = tf.reduce_sum(counts, list(range(1, counts.shape.rank)))
        if not self.splits:
            return counts
        totals = tf.gather(offsets_for(counts), self.row_starts())
        return totals[1:] - totals[:-1]

    def row_numbers(self) -> Tensor:
        """For each value, the row that it belongs to."""
        return tf.ragged.row_splits_to_segment_ids(self.row_starts())

    @property
    def rows(self) -> Tensor:
        return (
            tf.size(self.splits[0], tf.int64) - 1
            if self.splits
            else tf.shape(self.values, tf.int64)[0]
        )

    def replacing_each(self, pieces: Tensor, starts: Tensor) -> "Column":
        """Puts each value's pieces in its place in its list, or makes a list if it is in none."""
        if not self.splits:
            return Column(pieces, (starts,))
        return Column(pieces, (*self.splits[:-1], tf.gather(starts, self.splits[-1])))

    def as_lists(self) -> "Column":
        """Treats the fixed axes as lists, so that the values have one axis."""
        values, splits = self.values, list(self.splits)
        for size in self.values.shape[1:]:
            splits.append(tf.range(tf.shape(values, tf.int64)[0] + 1) * size)
            values = tf.reshape(values, [-1, *values.shape[2:]])
        return Column(values, tuple(splits))

    def as_tensor(self) -> Tensor:
        """A `tf.RaggedTensor` if it has lists."""
        if not self.splits:
            return self.values
        return tf.RaggedTensor.from_nested_row_splits(self.values, self.splits, validate=False)

    @classmethod
    def of_tensor(cls, tensor: Tensor) -> "Column":
        if isinstance(tensor, tf.RaggedTensor):
            return cls(tensor.flat_values, tuple(tensor.nested_row_splits))
        return cls(tensor)


def offsets_for(lengths: Tensor) -> Tensor:
    """Returns [0, l0, l0 + l1, ...]."""
    return tf.pad(tf.cumsum(tf.cast(lengths, tf.int64)), [[1, 0]])


def input_specs(kind: pa.DataType) -> list[Any]:
    """The flat tensors that stand for a column: its values, then its splits."""
    splits = [tf.TensorSpec([None], tf.int64)] * list_depth(kind)
    return [tf.TensorSpec([None, *inner_shape(kind)], form_of(kind)), *splits]


def as_columns(flat: Sequence[Tensor], kinds: Sequence[pa.DataType]) -> list[Column]:
    """Undoes `input_specs`, for several columns."""
    tensors = iter(flat)
    return [
        Column(next(tensors), tuple(next(tensors) for _ in range(list_depth(kind))))
        for kind in kinds
    ]


@dataclass(frozen=True)
class InputColumn:
    """An Arrow column for the graph, and what the graph cannot see of it."""

    column: Column
    null_lists: Ints
    """For each row, how many of its lists were null. The graph sees them as empty."""
    clashes: Mask
    """The rows that hold the very value which stands for null."""


def to_tensors(column: pa.Array) -> InputColumn:
    shape, rows = inner_shape(column.type), len(column)
    starts, null_lists, splits = np.arange(rows + 1), np.zeros(rows, np.int64), []
    for _ in range(list_depth(column.type)):
        if column.null_count:
            null_lists += np.diff(arrays.offsets_of(arrays.null_mask(column))[starts])
        column, offsets = arrays.unpack_lists(column)
        splits.append(offsets)
        starts = offsets[starts]
    count = len(column)
    for size in shape:
        column = arrays.spread(column.flatten(), np.repeat(arrays.null_mask(column), size))
    values, clashing = _flat_tensor(to_form(column))
    clashes = np.zeros(rows, bool)
    clashes[np.searchsorted(starts * math.prod(shape), clashing, "right") - 1] = True
    values = tf.reshape(values, [count, *shape]) if shape else values
    return InputColumn(Column(values, tuple(map(tf.constant, splits))), null_lists, clashes)


def _flat_tensor(values: pa.Array) -> tuple[Tensor, Ints]:
    if pa.types.is_floating(values.type):
        return tf.constant(values.to_numpy(zero_copy_only=False)), np.zeros(0, np.int64)
    is_integer = pa.types.is_integer(values.type)
    stand_in = pa.scalar(NULL_INTEGER if is_integer else NULL_TEXT, values.type)
    clashing = pc.indices_nonzero(pc.equal(values, stand_in)).to_numpy().astype(np.int64)
    values = values.fill_null(stand_in) if values.null_count else values
    return tf.constant(values.to_numpy()) if is_integer else text_tensor(values), clashing


def text_tensor(values: pa.Array) -> Tensor:
    if len(values) <= _FEW_VALUES:
        return tf.constant(values.to_numpy(zero_copy_only=False), tf.string)
    data, offsets = arrays.unpack_bytes(values)
    return tf.strings.substr(data.tobytes(), offsets[:-1], np.diff(offsets))


def to_arrow(column: Column, kind: pa.DataType) -> pa.Array:
    values = column.values
    count = values.shape[0]
    if values.dtype == tf.string:
        flat = tf.reshape(values, [-1])
        offsets = arrays.offsets_of(tf.strings.length(flat).numpy())
        array = arrays.pack_bytes(tf.strings.reduce_join(flat).numpy(), offsets)
    else:
        array = pa.array(values.numpy().reshape(-1))
    array = arrays.pack_tensors(from_form(array, element_type(kind)), count, inner_shape(kind))
    for offsets in reversed(column.splits):
        array = arrays.pack_lists(array, offsets.numpy())
    return array if array.type == kind else array.cast(kind)
