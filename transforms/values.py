"""The three forms in which a graph carries values: text, int64 and float64.

Tensors have no nulls, so each form gives up one value to stand for null.
"""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrow.arrays import Array, Mask, innermost, spread, unpack_lists, with_nulls
from shardmill.arrow.conversion import as_mask, convert, rows_with_any
from shardmill.arrow.types import (
    element_type,
    inner_shape,
    is_bytes,
    is_number,
    is_sequence,
    is_text,
    list_depth,
)

Form = Literal["string", "int64", "float64"]

NULL_TEXT = b"\xff<null>"
"""It is not UTF-8, so no text equals it."""
NULL_INTEGER = -(1 << 63)
_FORM_TYPES = (pa.int64(), pa.float64(), pa.large_binary())


STANDS_FOR_NULL = (
    "holds the value that stands for null inside a transform\n"
    "If such numbers are categories, declare the column as string under columns"
)


NULL_LISTS = "null lists became empty"


def form_of(kind: pa.DataType) -> Form | None:
    """The form of the values inside any lists, or None if a graph cannot carry them."""
    kind = element_type(kind)
    if is_text(kind) or is_bytes(kind) or pa.types.is_null(kind):
        return "string"
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return "float64"
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind) or pa.types.is_temporal(kind):
        return None if pa.types.is_interval(kind) else "int64"
    return None


def to_form(values: pa.Array) -> pa.Array:
    """Converts plain values and keeps their nulls. A uint64 keeps its bits."""
    form = form_of(values.type)
    if values.type in _FORM_TYPES:
        return values
    if form == "string":
        return values.cast(pa.large_binary())
    if pa.types.is_temporal(values.type):
        values = values.view(pa.int32() if values.type.bit_width == 32 else pa.int64())
    return values.cast(form, safe=False)


def from_form(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """Undoes `to_form`, and turns the stand-ins for null text and integers into nulls."""
    form = form_of(kind)
    if form == "float64":
        return values.cast(kind, safe=False)
    values = _without_stand_ins(values)
    if form == "string":
        return pa.nulls(len(values)) if pa.types.is_null(kind) else values.cast(kind)
    if pa.types.is_temporal(kind):
        return values.cast(pa.int32() if kind.bit_width == 32 else pa.int64()).view(kind)
    return values.cast(kind, safe=False)


def rows_where(column: pa.Array, test: Callable[[pa.Array], pa.Array]) -> Mask:
    """The rows that have a value, inside any lists, for which a test is true."""
    if not is_sequence(column.type):
        return as_mask(test(column))
    values, offsets = unpack_lists(column)
    return rows_with_any(rows_where(values, test), offsets)


def has_stand_in(column: pa.Array) -> Mask:
    kind = element_type(column.type)
    if not (is_bytes(kind) or (form_of(kind) == "int64" and kind.bit_width == 64)):
        return np.zeros(len(column), bool)
    if column.type == pa.int64() and not column.null_count:
        return column.to_numpy() == NULL_INTEGER
    stand_in = pa.scalar(NULL_TEXT, pa.large_binary()) if is_bytes(kind) else NULL_INTEGER
    return rows_where(column, lambda values: pc.equal(to_form(values), stand_in))


def as_keys(column: pa.Array) -> pa.Array:
    """The values inside any lists as categories: NaN is null, and -0.0 is 0.0.

    A stand-in for null is no category either, since a graph refuses the row that has it.
    """
    keys = to_form(innermost(column))
    if pa.types.is_floating(keys.type):
        numbers = keys.to_numpy(zero_copy_only=False) + 0.0
        return with_nulls(pa.array(numbers), np.isnan(numbers))
    return _without_stand_ins(keys)


def _without_stand_ins(values: pa.Array) -> pa.Array:
    stand_in = NULL_INTEGER if pa.types.is_integer(values.type) else NULL_TEXT
    is_null = pc.equal(values, pa.scalar(stand_in, values.type))
    if not is_null.true_count:
        return values
    nulls = is_null.fill_null(True).to_numpy(zero_copy_only=False)
    return spread(values.filter(~nulls), nulls)


def element_count(kind: pa.DataType, per_element: bool, per_channel: bool = False) -> int:
    """How many positions of a fixed shape have statistics of their own."""
    shape = inner_shape(kind)
    return math.prod(shape[-1:] if per_channel else shape if per_element else ())


def shape_of_statistic(kind: pa.DataType, count: int) -> tuple[int, ...]:
    """Of one with an entry for all values, for each element, or for each channel."""
    shape = inner_shape(kind)
    return () if count == 1 else shape if count == math.prod(shape) else shape[-1:]


def as_numbers(column: pa.Array, per_element: bool, per_channel: bool = False) -> Array:
    """A column's numbers as float64 with NaN for null, in the shape (values, elements).

    With `per_element`, each position of a fixed shape is an element, and with `per_channel` each
    position of its last axis. Otherwise there is one.
    """
    size = element_count(column.type, per_element, per_channel)
    values = innermost(column)
    values = to_form(values) if pa.types.is_temporal(values.type) else values
    if values.type not in _FORM_TYPES:
        values = values.cast(pa.float64(), safe=False)
    numbers = values.to_numpy(zero_copy_only=False).astype(np.float64, copy=False)
    return numbers.reshape(-1, max(size, 1))


def as_scalar(value: object, kind: pa.DataType) -> pa.Scalar | None:
    """A recipe's value in a column's type, or None if the type cannot hold it."""
    is_numeric = type(value) in (int, float)
    if is_number(kind) != is_numeric or pa.types.is_boolean(kind) != isinstance(value, bool):
        return None
    converted, lost = convert(pa.array([str(value) if is_numeric else value]), kind)
    if lost[0] and isinstance(value, float) and value.is_integer():
        return as_scalar(int(value), kind)
    return None if lost[0] else converted[0]


def fits(value: object, kind: pa.DataType) -> bool:
    return as_scalar(value, kind) is not None


def float_for(kind: pa.DataType) -> pa.DataType:
    """The float type of an op that keeps most values as they are."""
    return pa.float32() if kind in (pa.float16(), pa.float32()) else pa.float64()


def without_fixed_axes(kind: pa.DataType) -> pa.DataType:
    """Lets every axis vary up to the last one that does."""
    return pa.list_(without_fixed_axes(kind.value_type)) if list_depth(kind) else kind
