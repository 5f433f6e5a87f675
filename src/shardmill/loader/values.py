"""Calls users' functions, and turns the values that they give into Arrow columns."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Array, offsets_of, pack_tensors, spread
from shardmill.arrow.types import common_type, element_type, is_list, is_sequence, type_name
from shardmill.errors import UsageError, quote
from shardmill.io_connectors.formats.column_streams import dtype_of
from shardmill.loader.node import function_name
from shardmill.loader.read_ahead import stop_if_abandoned


def call_user(step: str, function: Callable[..., Any], *arguments: object) -> Any:
    """An error of theirs keeps its type, so that they can catch it, and gains a note."""
    stop_if_abandoned()
    try:
        return function(*arguments)
    except Exception as error:
        error.add_note(f"Raised by {function_name(function)}, which was given to {step}.")
        raise


def call_for_dict(function: Callable[..., Any], *arguments: object) -> dict[str, Any]:
    result = call_user("map", function, *arguments)
    if not (isinstance(result, Mapping) and result and all(isinstance(k, str) for k in result)):
        raise UsageError(
            f"map({function_name(function)}) returned {quote(result)}. Return a dict from column "
            "names to values. To leave rows out, use filter."
        )
    return dict(result)


MISFITS = (ValueError, TypeError, OverflowError, pa.ArrowException)
"""What `type_of` and `to_column` raise for values that do not fit."""

_NUMERIC = "biuf"


def as_plain(value: Any) -> Any:
    """A tensor or an image of any library becomes a NumPy array."""
    if not isinstance(value, np.generic) and hasattr(value, "__array__"):
        value = np.asarray(value)
        return value if value.ndim else value[()]
    return value


def type_of(values: Iterable[Any]) -> pa.DataType:
    """The narrowest type for all the values. Every axis of an array may vary in length."""
    return functools.reduce(_common, map(_type_of_one, values), pa.null())


def _common(a: pa.DataType, b: pa.DataType) -> pa.DataType:
    if (both := common_type(a, b)) is None:
        raise TypeError(f"it mixes {type_name(a)} and {type_name(b)}")
    return both


def _type_of_one(value: Any) -> pa.DataType:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _NUMERIC + "mM":
        kind = pa.from_numpy_dtype(value.dtype)
        for _ in range(value.ndim):
            kind = pa.list_(kind)
        return kind
    if isinstance(value, list | tuple | range | np.ndarray):
        return pa.list_(type_of(value))
    return pa.scalar(value).type


def to_column(values: Sequence[Any] | Array, kind: pa.DataType) -> pa.Array:
    """Floats may be rounded to a narrower float. Any other value is kept or refused."""
    if isinstance(values, np.ndarray) and values.dtype != object:
        return _without_nulls(values, kind)
    nulls = np.array([value is None for value in values], bool)
    return spread(_without_nulls([value for value in values if value is not None], kind), nulls)


def _without_nulls(values: Sequence[Any] | Array, kind: pa.DataType) -> pa.Array:
    if not len(values):
        return pa.array([], kind)
    if is_sequence(kind):
        return _lists(values, kind)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return _numbers(values, kind)
    if isinstance(values[0], np.datetime64 | np.timedelta64):
        return pa.array(np.asarray(values)).cast(kind)
    return pa.array(list(values), kind)


def _numbers(values: Sequence[Any] | Array, kind: pa.DataType) -> pa.Array:
    numbers = np.asarray(values)
    if numbers.ndim != 1 or numbers.dtype.kind not in ("b" if kind == pa.bool_() else _NUMERIC):
        raise TypeError
    if pa.types.is_floating(kind):
        return pa.array(numbers.astype(dtype_of(kind), copy=False))
    if numbers.dtype.kind == "f" and numbers is not values:
        # NumPy rounds integers that are mixed with floats, or signed ones with unsigned ones.
        if (numbers != np.trunc(numbers)).any():
            raise ValueError
        return pa.array([int(value) for value in values], kind)
    return pa.array(numbers).cast(kind)


def _lists(values: Sequence[Any] | Array, kind: pa.DataType) -> pa.Array:
    items: Sequence[Any] | Array
    if isinstance(values, np.ndarray) and values.ndim > 1:
        lengths = np.full(len(values), values.shape[1])
        items = values.reshape(len(values) * values.shape[1], *values.shape[2:])
    elif any(isinstance(value, str | bytes | dict) for value in values):
        raise TypeError
    else:
        lengths, items = np.array([len(value) for value in values]), _end_to_end(values)
    inner = to_column(items, kind.value_type)
    if is_list(kind):
        lists = pa.LargeListArray if pa.types.is_large_list(kind) else pa.ListArray
        return lists.from_arrays(pa.array(offsets_of(lengths)), inner, kind)
    if (lengths != kind.list_size).any():
        raise ValueError
    return pack_tensors(inner, len(values), (kind.list_size,))


def _end_to_end(lists: Sequence[Any] | Array) -> Sequence[Any] | Array:
    forms = {(v.dtype, v.shape[1:]) if isinstance(v, np.ndarray) else None for v in lists}
    if len(forms) == 1 and None not in forms:
        return np.concatenate(lists)
    return list(itertools.chain.from_iterable(lists))


def filler(step: str, column: pa.Field, value: object) -> pa.Array:
    """A user's stand-in for a value of a column, as an array of one."""
    element = element_type(column.type)
    try:
        made = to_column([value], type_of([value]) if pa.types.is_null(element) else element)
    except MISFITS:
        made = None
    if made is None or made.null_count:
        raise UsageError(
            f"{step}: {quote(value)} does not fit the column {quote(column.name)}. Give a value "
            f"of the type {type_name(element)}."
        )
    return made
