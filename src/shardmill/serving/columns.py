"""Turns a request's values into Arrow columns of the types that a transform was fitted on."""

import contextlib
import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import pack_tensors, single_array
from shardmill.arrow.conversion import convert
from shardmill.arrow.types import element_type, type_name
from shardmill.errors import DataError, UsageError, quote

_PLAIN_TYPES = {pa.int64(): {int}, pa.float64(): {float}, pa.string(): {str}}


def column_names(columns: Any) -> list[str]:
    if isinstance(columns, pa.Table | pa.RecordBatch):
        return columns.schema.names
    if isinstance(columns, Mapping) or hasattr(columns, "columns"):
        return [str(name) for name in getattr(columns, "columns", columns)]
    raise UsageError(
        f'a transform takes columns by name, such as {{"text": ["one", "two"]}}, not a '
        f"{type(columns).__name__}."
    )


def to_column(name: str, values: Any, kind: pa.DataType) -> pa.Array:
    if (found := _as_array(name, values, kind)).type == kind:
        return found
    column, lost = convert(_rounded(found, kind), kind)
    advice = "Mend the value, or declare a wider type under columns and build again."
    if pa.types.is_temporal(element_type(kind)):
        advice = "Give it as a Python object, or as text in ISO 8601, such as 2024-01-31."
    for row in np.flatnonzero(lost)[:1].tolist():
        raise DataError(
            f"row {row}: column {quote(name)}: {quote(found[row].as_py())} does not fit "
            f"{type_name(kind)}, which the transform was fitted on. {advice}"
        )
    return column


def _rounded(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """Python computes in float64, and a source of float32 had its values rounded in this way."""
    if (element_type(values.type), element_type(kind)) != (pa.float64(), pa.float32()):
        return values
    flat = values
    while flat.type != pa.float64():
        flat = flat.flatten()
    numbers = flat.to_numpy(zero_copy_only=False)
    with contextlib.suppress(pa.ArrowException):
        if (abs(numbers[np.isfinite(numbers)]) <= np.finfo(np.float32).max).all():
            return values.cast(kind, safe=False)
    return values


def _as_array(name: str, values: Any, kind: pa.DataType) -> pa.Array:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return single_array(values)
    if (
        type(values) is list
        and (plain := _PLAIN_TYPES.get(kind))
        and set(map(type, values)) == plain
    ):
        # Arrow would take longer to infer the type than to convert a request's few values.
        with contextlib.suppress(OverflowError, UnicodeError):
            return single_array(pa.array(values, kind))
    if hasattr(values, "to_list") and hasattr(values, "row_splits"):
        values = values.to_list()
    elif hasattr(values, "numpy"):
        values = values.numpy()
    is_one = isinstance(values, str | bytes | Mapping) or getattr(values, "ndim", 1) == 0
    if is_one or not hasattr(values, "__len__"):
        raise UsageError(
            f"the input {quote(name)} is one value, and a transform takes a value for each row. "
            "Put it in a list."
        )
    # NumPy and pandas mark a missing integer or text with NaN.
    nan_is_null = not pa.types.is_floating(element_type(kind))
    try:
        if isinstance(values, np.ndarray) and values.ndim > 1:
            flat = pa.array(values.reshape(-1), from_pandas=nan_is_null)
            return pack_tensors(flat, len(values), values.shape[1:])
        return single_array(pa.array(_plain(values), from_pandas=nan_is_null))
    except OverflowError:
        return _with_type(name, values, kind)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise _unreadable(name, kind, error) from None


def _plain(values: Any) -> Any:
    """Arrow takes a list of arrays only if they have one axis."""
    if isinstance(values, list | tuple) and any(getattr(each, "ndim", 0) > 1 for each in values):
        return [each.tolist() if isinstance(each, np.ndarray) else each for each in values]
    return values


def _with_type(name: str, values: Any, kind: pa.DataType) -> pa.Array:
    """Integers beyond int64 are not inferred."""
    try:
        return pa.array(values, kind)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise _unreadable(name, kind, error) from None


def to_json_column(name: str, values: Any, kind: pa.DataType) -> pa.Array:
    """Keeps the order of keys, and any that the fit has not seen."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return single_array(values)
    rows = [values] if isinstance(values, str | Mapping) else list(values)
    if any(isinstance(row, Mapping) for row in rows):
        raise UsageError(
            f"the input {quote(name)} is one conversation's, and a transform takes a list for each "
            "row. Put it in a list."
        )
    dump = functools.partial(json.dumps, default=lambda each: each.tolist())
    try:
        texts = [row if row is None or isinstance(row, str) else dump(row) for row in rows]
    except (AttributeError, TypeError, ValueError) as error:
        raise _unreadable(name, kind, error) from None
    return pa.array(texts, pa.string())


def _unreadable(name: str, kind: pa.DataType, error: Exception) -> DataError:
    return DataError(
        f"column {quote(name)}: expected values of the type {type_name(kind)} ({quote(error)}). "
        "Give values of one type, and None for null."
    )
