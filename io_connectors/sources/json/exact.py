"""Converts parsed JSON values one at a time. It is slow, but knows which value is at fault."""

import decimal
import itertools
import math
import re
from collections import UserString
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa

from shardmill.arrow.types import is_list
from shardmill.chunks import Fault
from shardmill.errors import quote
from shardmill.io_connectors.columns import NEW_COLUMN, UNTYPED, with_article
from shardmill.io_connectors.sources.json.types import (
    DuplicateValues,
    JsonInteger,
    JsonNumber,
    LongArray,
    Projection,
    is_unicode,
    kind_name,
    to_json,
    used_part,
)
from shardmill.limits import MAX_NESTING

Converter = Callable[[Any], Any]
"""Turns a parsed value that is not null into what `to_arrow` takes, or raises `TypeMismatch`."""

_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,9})?|NaN|-?Infinity")
_NOT_ZERO = re.compile(r"[^eE]*[1-9]")
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_MOST_DIGITS = 400
_DECLARE = "Declare the column's type under columns; string keeps every value"
_TOO_DEEP = f"the value nests more than {MAX_NESTING} levels deep"


class TypeMismatch(Exception):
    def __init__(self, reason: str, advice: str | None = None) -> None:
        self.reason = reason
        self.advice = advice
        self.keys: list[str] = []
        self.found: pa.DataType | None = None

    @property
    def column(self) -> str | None:
        return ".".join(reversed(self.keys)) if self.keys else None

    @property
    def fault(self) -> Fault:
        return Fault(self.reason, self.column, self.advice, self.found)


class _QuotedNumber(JsonNumber):
    """A number that the file has as a string, which inference never widens a column for."""

    __slots__ = ()


class _HoldsLongArray(dict[str, Any]):
    """A converted object with a long array somewhere inside."""


class LossyWidening(TypeMismatch):
    """A valid integer that the column cannot hold, once other values have widened its type."""

    def __init__(self, number: JsonNumber, kind: pa.DataType) -> None:
        super().__init__(str(number))
        self.kind = kind


def converter(kind: pa.DataType, projection: Projection, is_fixed: bool = False) -> Converter:
    """Builds the converter for a type. `is_fixed` means that the type cannot widen."""
    if is_list(kind):
        return _array_converter(kind, projection, is_fixed)
    if pa.types.is_struct(kind):
        return _object_converter(kind, projection, is_fixed)
    if pa.types.is_null(kind):
        return _untyped if is_fixed else _too_deep
    if pa.types.is_string(kind):
        return _text if projection.declared is None else _any_as_text
    if pa.types.is_boolean(kind):
        return lambda value: _boolean(value, projection)
    number = _float if pa.types.is_floating(kind) else _integer
    return lambda value: number(_as_number(value, kind, projection), kind, projection)


def to_arrow(converted: Iterable[Any], kind: pa.DataType) -> pa.Array:
    """The items of a long array are Arrow's already, and `pa.array` would box each again."""
    parts = []
    for is_long, group in itertools.groupby(converted, _holds_long_array):
        values = list(group)
        parts += [_long_value(v, kind) for v in values] if is_long else [pa.array(values, kind)]
    return parts[0] if len(parts) == 1 else pa.concat_arrays([pa.array([], kind), *parts])


def _holds_long_array(value: Any) -> bool:
    """Only an object or another long array can hold one."""
    return type(value) in (pa.ChunkedArray, _HoldsLongArray)


def _long_value(value: Any, kind: pa.DataType) -> pa.Array:
    if is_list(kind):
        return pa.ListArray.from_arrays([0, len(value)], value.combine_chunks(), kind)
    children = [to_arrow([value.get(field.name)], field.type) for field in kind]
    return pa.StructArray.from_arrays(children, fields=list(kind))


def _array_converter(kind: pa.DataType, projection: Projection, is_fixed: bool) -> Converter:
    convert_item = converter(kind.value_type, projection.items(), is_fixed)

    def convert_value(value: Any) -> Any:
        if type(value) is list:
            return [None if item is None else convert_item(item) for item in value]
        if type(value) is not LongArray:
            raise _conflict(value, kind, projection)
        used, parts = used_part(kind, projection).value_type, []
        for run in value.runs:
            items = run.as_arrow(kind.value_type, projection)
            parts.append(to_arrow(convert_value(run.values()), used) if items is None else items)
        return pa.chunked_array(parts, used)

    return convert_value


def _object_converter(kind: pa.DataType, projection: Projection, is_fixed: bool) -> Converter:
    wanted = ((field, projection.key(field.name)) for field in kind)
    converters = {
        field.name: converter(field.type, inner, is_fixed) for field, inner in wanted if inner
    }
    nested = any(pa.types.is_nested(field.type) for field in kind)

    def convert_value(value: Any) -> dict[str, Any]:
        if type(value) is not dict:
            raise _conflict(value, kind, projection)
        result = {}
        for key, item in value.items():
            if key not in converters:
                if projection.key(key) and not is_fixed:
                    raise TypeMismatch(f"the key {quote(key)} cannot name a column")
                if projection.key(key) and item is not None:
                    mismatch = TypeMismatch(NEW_COLUMN)
                    mismatch.keys.append(key)
                    raise mismatch
            elif item is not None:
                try:
                    if type(item) is DuplicateValues:
                        raise TypeMismatch(f"the key appears {len(item)} times in one object")
                    result[key] = converters[key](item)
                except TypeMismatch as inner:
                    inner.keys.append(key)
                    raise
        if nested and any(map(_holds_long_array, result.values())):
            return _HoldsLongArray(result)
        return result

    return convert_value


def _too_deep(_: Any) -> None:
    """Inference gives every value a type, except where it stops at the limit."""
    raise TypeMismatch(_TOO_DEEP)


def _untyped(_: Any) -> None:
    raise TypeMismatch(UNTYPED)


def _shown(value: Any) -> str:
    try:
        # Only a real string is put in quotes.
        return quote(value if type(value) is str else UserString(to_json(value, MAX_NESTING)))
    except RecursionError:
        return "the value"


def _conflict(value: Any, kind: pa.DataType, projection: Projection | None = None) -> TypeMismatch:
    if projection is not None and projection.declared is not None:
        return TypeMismatch(f"{_shown(value)} is not {with_article(projection.declared)}")
    expected = "an object" if pa.types.is_struct(kind) else with_article(kind)
    return TypeMismatch(f"{_shown(value)} is {kind_name(value)}, and not {expected}", _DECLARE)


def _text(value: Any) -> str:
    if type(value) is not str:
        raise _conflict(value, pa.string())
    if not is_unicode(value):
        raise TypeMismatch(
            f"{quote(value)} holds half of a surrogate pair, which is not Unicode text"
        )
    return value


def _any_as_text(value: Any) -> str:
    try:
        return _text(value if type(value) is str else to_json(value, MAX_NESTING))
    except RecursionError:
        raise TypeMismatch(_TOO_DEEP) from None


def _boolean(value: Any, projection: Projection) -> bool:
    if type(value) is bool:
        return value
    if projection.declared is not None and isinstance(value, str) and value.lower() in _BOOLEANS:
        return _BOOLEANS[value.lower()]
    raise _conflict(value, pa.bool_(), projection)


def _as_number(value: Any, kind: pa.DataType, projection: Projection) -> JsonNumber:
    if isinstance(value, JsonNumber):
        return value
    if projection.declared is not None and type(value) is bool:
        return JsonInteger(int(value))
    if (
        projection.declared is not None
        and type(value) is str
        and _NUMBER.fullmatch(text := value.strip())
    ):
        return JsonInteger(text) if text.lstrip("+-").isdigit() else _QuotedNumber(text)
    raise _conflict(value, kind, projection)


def _integer(number: JsonNumber, kind: pa.DataType, projection: Projection) -> int:
    if type(number) is JsonInteger and len(number) < _MOST_DIGITS:
        value = int(number)
    elif projection.declared is None:
        raise _no_integer(number, kind, projection)
    else:
        exact = decimal.Decimal(number if _NUMBER.fullmatch(number) else "NaN")
        if not exact.is_finite() or exact.adjusted() > _MOST_DIGITS or exact != int(exact):
            raise _no_integer(number, kind, projection)
        value = int(exact)
    lowest = -(1 << 63) if pa.types.is_signed_integer(kind) else 0
    if lowest <= value < lowest + (1 << 64):
        return value
    raise (
        LossyWidening(number, kind)
        if projection.declared is None
        else _conflict(number, kind, projection)
    )


def _no_integer(number: JsonNumber, kind: pa.DataType, projection: Projection) -> TypeMismatch:
    mismatch = _conflict(number, kind, projection)
    mismatch.found = None if isinstance(number, _QuotedNumber) else pa.float64()
    return mismatch


def _float(number: JsonNumber, kind: pa.DataType, projection: Projection) -> float:
    value = float(number)
    if (not value or math.isinf(value)) and _NOT_ZERO.match(number):
        raise TypeMismatch(f"{_shown(number)} is outside the range of a float64", _DECLARE)
    if type(number) is not JsonInteger or abs(value) < 1 << 53:
        return value
    exact = decimal.Decimal(number)
    if exact == decimal.Decimal(value):
        return value
    if -(1 << 63) <= exact < 1 << 64:
        if projection.declared is None:
            raise LossyWidening(number, kind)
    elif exact == decimal.Decimal(repr(value)):
        # JavaScript writes floats up to 1e21 in full, padded with zeros.
        return value
    raise TypeMismatch(f"{_shown(number)} has more digits than a float64 holds", _DECLARE)
