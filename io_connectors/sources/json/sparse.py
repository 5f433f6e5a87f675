"""Finds objects whose keys are data, such as `{"user7": 1}`.

Each key becomes a field with a slot in every row, so the cost would be the rows times the keys.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from shardmill.arrow.types import element_type, with_element
from shardmill.errors import DataError, list_names, quote
from shardmill.io_connectors.columns import Keys
from shardmill.io_connectors.sources.json.types import LongArray, Projection
from shardmill.limits import MAX_COLUMNS
from shardmill.storage import shown

KEYS_ALWAYS_ALLOWED = 500
SLOTS_PER_VALUE = 200
# Narrower objects are not recorded, so that an ordinary survey does not vary with its sample.
_FEW_KEYS = 100

Fill = Mapping[str, int]
"""By the dotted path of wide objects, how many keys one has on average, counting inner ones."""


class KeysAreData(DataError):
    """Declaring `column` as `string` settles it. It is empty for the keys of the rows."""

    def __init__(self, message: str, column: str = "") -> None:
        super().__init__(message)
        self.column = column


def fill_of(rows: list[Any], used: pa.StructType, projection: Projection) -> Fill:
    """Only of objects that are used whole, since keys that a recipe names are never too many."""
    found: dict[Keys, int] = {}
    _measure(rows, used, (), found)
    return {".".join(keys): n for keys, n in found.items() if _is_whole(keys, projection)}


def fullest(a: Fill, b: Fill) -> Fill:
    """A few sparse rows do not count against objects that are well filled elsewhere."""
    return {path: max(a.get(path, 0), b.get(path, 0)) for path in sorted({*a, *b})}


def check_keys(row: pa.StructType, fill: Fill, path: str) -> None:
    for keys, kind in _objects_in(row, ()) if fill else ():
        if _is_sparse(kind, keys, fill):
            raise _refusal(kind, keys, fill, path)


def thinned(kind: pa.DataType, fill: Fill, keys: Keys = ()) -> pa.DataType:
    """Keeps only the first few of the keys that are data, which is enough for a message."""
    inner = element_type(kind)
    if not (fill and pa.types.is_struct(inner)):
        return kind
    own = pa.struct({each.name: thinned(each.type, fill, (*keys, each.name)) for each in inner})
    return with_element(
        kind, pa.struct(list(own)[:_FEW_KEYS]) if _is_sparse(own, keys, fill) else own
    )


def _is_sparse(kind: pa.StructType, keys: Keys, fill: Fill) -> bool:
    if (filled := fill.get(".".join(keys))) is None:
        return False
    return _width(kind) > min(max(KEYS_ALWAYS_ALLOWED, SLOTS_PER_VALUE * filled), MAX_COLUMNS)


def _width(kind: pa.DataType) -> int:
    """The slots of one object. Those inside its lists are paid for by each item."""
    return sum(1 + _width(each.type) for each in kind) if pa.types.is_struct(kind) else 0


def _measure(values: list[Any], kind: pa.DataType, keys: Keys, found: dict[Keys, int]) -> int:
    """Returns how many of the type's slots the values fill."""
    if not pa.types.is_struct(element_type(kind)):
        return 0
    if pa.types.is_list(kind):
        _measure([item for value in values for item in _items(value)], kind.value_type, keys, found)
        return 0
    by_key: dict[str, list[Any]] = {name: [] for name in kind.names}
    objects = [value for value in values if type(value) is dict and value]
    for each in objects:
        for key, value in each.items():
            if key in by_key:
                by_key[key].append(value)
    filled = sum(
        len(own) + _measure(own, field.type, (*keys, field.name), found)
        for field, own in zip(kind, by_key.values(), strict=True)
        if own
    )
    if objects and _width(kind) > _FEW_KEYS:
        found[keys] = math.ceil(filled / len(objects))
    return filled


def _items(value: Any) -> list[Any]:
    if isinstance(value, LongArray):
        return value.runs[0].values()
    return value if type(value) is list else []


def _is_whole(keys: Keys, projection: Projection | None) -> bool:
    for key in keys:
        projection = projection and projection.key(key)
    return bool(projection and projection.whole)


def _objects_in(kind: pa.DataType, keys: Keys) -> Iterator[tuple[Keys, pa.StructType]]:
    """Innermost first, since the objects around a wide one are wide too."""
    kind = element_type(kind)
    if pa.types.is_struct(kind):
        for each in kind:
            yield from _objects_in(each.type, (*keys, each.name))
        yield keys, kind


def _refusal(kind: pa.StructType, keys: Keys, fill: Fill, path: str) -> KeysAreData:
    place, width = ".".join(keys), _width(kind)
    for each in kind:
        # The keys around it have only tipped it over the limit.
        if 2 * _width(each.type) > width and ".".join((*keys, each.name)) in fill:
            return _refusal(each.type, (*keys, each.name), fill, path)
    why = f"and one has about {fill[place]:,}"
    if width > MAX_COLUMNS:
        why = f"which make more than {MAX_COLUMNS:,} columns"
    objects = f"column {quote(place)}: its objects" if keys else "the rows"
    advice = "Name the keys that you want under features, or read each line with the text source"
    if keys:
        advice = (
            f"Declare {quote(keys[0])} as string under columns to keep it as JSON text, or name "
            "the keys that you want by their dotted paths under features"
        )
    return KeysAreData(
        f"{shown(path)}: {objects} have at least {width:,} different keys, {why}, so the keys "
        f"look like data: {list_names(kind.names[:3])} and so on. {advice}.",
        keys[0] if keys else "",
    )
