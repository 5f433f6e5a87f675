"""Parses JSON rows in Python and infers their type, following only the keys that are used."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import pyarrow as pa

from shardmill.arrow.types import element_type, is_list, is_sequence, type_name
from shardmill.errors import DataError, quote
from shardmill.io_connectors.columns import named_columns, splits, types_of
from shardmill.io_connectors.source import Request
from shardmill.limits import MAX_NESTING

NUMBER_TYPES = (pa.int64(), pa.uint64(), pa.float64())
"""In the order in which a column widens."""

_LONGEST_SAFE_INTEGER = 18
_LONGEST_64_BIT_INTEGER = 20


class JsonNumber(str):
    """A number, kept as the file's text so that no digit is lost."""

    __slots__ = ()


class JsonInteger(JsonNumber):
    """A number with no point and no exponent."""

    __slots__ = ()


class DuplicateValues(list[Any]):
    """The values of a key that one object has more than once."""


class ItemRun(Protocol):
    """Neighbouring items of a long array."""

    def values(self) -> list[Any]: ...

    def as_arrow(self, kind: pa.DataType, projection: "Projection") -> pa.Array | None:
        """The items, if they surely are of type `kind`. `projection` is the array's."""


@dataclass(frozen=True)
class LongArray:
    """An array whose items are parsed when they are needed, and then dropped again."""

    runs: tuple[ItemRun, ...]

    def members(self) -> list[Any]:
        return [item for run in self.runs for item in run.values()]


class NotARow(Exception):
    """A text is not a JSON object. The message says why."""


def object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        values: dict[str, DuplicateValues] = {key: DuplicateValues() for key in result}
        for key, value in pairs:
            values[key].append(value)
        result |= {key: each for key, each in values.items() if len(each) > 1}
    return result


_DECODER = json.JSONDecoder(
    object_pairs_hook=object_of,
    parse_float=JsonNumber,
    parse_int=JsonInteger,
    parse_constant=JsonNumber,
)


def parse_value(text: str, decoder: json.JSONDecoder = _DECODER) -> Any:
    try:
        return decoder.decode(text)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        problem = problem[0].lower() + problem[1:]
        raise NotARow(f"not valid JSON: {problem} at character {error.pos + 1:,}") from None
    except RecursionError:
        raise NotARow("the row nests too deeply") from None


def as_row(row: Any) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise NotARow(f"the row is {kind_name(row)}, and not a JSON object")
    return row


def kind_name(value: object) -> str:
    if isinstance(value, JsonNumber):
        return "a number"
    names = {str: "text", bool: "a boolean", list: "an array", dict: "an object"}
    return names.get(list if isinstance(value, LongArray) else type(value), "null")


def to_json(value: Any, levels: int) -> str:
    """Writes a value as JSON again. Raises `RecursionError` past the given depth."""
    if isinstance(value, JsonNumber):
        return str(value)
    if not isinstance(value, list | dict | LongArray):
        return json.dumps(value, ensure_ascii=False)
    if not levels:
        raise RecursionError
    if not isinstance(value, dict):
        runs = (run.values() for run in value.runs) if isinstance(value, LongArray) else [value]
        texts = (",".join(to_json(item, levels - 1) for item in items) for items in runs)
        return f"[{','.join(texts)}]"
    pairs = (
        f"{to_json(key, 0)}:{to_json(item, levels - 1)}"
        for key, each in value.items()
        for item in (each if isinstance(each, DuplicateValues) else [each])
    )
    return f"{{{','.join(pairs)}}}"


_FAMILIES = {
    JsonInteger: JsonNumber,
    JsonNumber: JsonNumber,
    str: str,
    bool: bool,
    list: list,
    LongArray: list,
    dict: dict,
}


@dataclass(frozen=True)
class Projection:
    """Which parts of the JSON value at one path a recipe uses, and as which type."""

    whole: bool = False
    """All of the value is used, and not only some paths into it."""
    declared: pa.DataType | None = None
    prefers: type | None = None
    """`JsonNumber` or `str`, which wins wherever values of several kinds meet."""
    requires_numbers: bool = False
    """Whether text is a bad value even before any number has been seen."""
    paths: dict[str, "Projection"] = field(default_factory=dict)
    _inner: dict[str, "Projection"] = field(default_factory=dict, init=False, compare=False)

    @staticmethod
    def of(request: Request, sampling: bool = False) -> "Projection":
        """The projection of a row.

        While `sampling`, a column that has only text stays text even for a numeric op, so that the
        mistake in the recipe is reported.
        """
        prefers = dict.fromkeys(request.textual, str) | dict.fromkeys(request.numeric, JsonNumber)
        names = named_columns(request) if request.columns is None else request.columns
        numeric = frozenset() if sampling else request.numeric
        paths = {
            name: Projection(True, request.declared.get(name), prefers.get(name), name in numeric)
            for name in names
        }
        paths |= dict.fromkeys(sorted(request.verbatim), Projection(True, pa.string()))
        return Projection(whole=request.columns is None, paths=paths)

    def __post_init__(self) -> None:
        below: dict[str, dict[str, Projection]] = defaultdict(dict)
        for path, projection in self.paths.items():
            for key, rest in splits(path):
                below[key][rest] = projection
        for key in dict.fromkeys([*self.paths, *below]):
            own = self.paths.get(key, _NOTHING if not self.whole else _EVERYTHING)
            self._inner[key] = replace(own, paths=below[key]) if key in below else own

    @property
    def keys(self) -> list[str]:
        """The keys of an object that the recipe names."""
        return list(self._inner)

    def key(self, name: str) -> "Projection | None":
        """The projection of one key of an object, or None if the key is unused."""
        return self._inner.get(name, _EVERYTHING if self.whole else None)

    def items(self) -> "Projection":
        """The projection of the items of an array."""
        if self.declared is None and not self.paths:
            return self
        # A path through an array gives a list, so its declared type has one more level.
        paths = {path: projection.items() for path, projection in self.paths.items()}
        inner = self.declared
        if inner is not None and is_sequence(inner):
            inner = inner.value_type
        return replace(self, declared=inner, paths=paths)


_NOTHING = Projection()
_EVERYTHING = Projection(whole=True)


def parsed_type(declared: pa.DataType) -> pa.DataType:
    """The JSON type that values are parsed as on their way to a declared type."""
    if is_sequence(declared):
        return pa.list_(parsed_type(declared.value_type))
    if pa.types.is_integer(declared):
        return declared if declared == pa.uint64() else pa.int64()
    if pa.types.is_floating(declared):
        return pa.float64()
    return declared if pa.types.is_boolean(declared) else pa.string()


def infer(
    values: list[Any], known: pa.DataType, projection: Projection, depth: int = 0
) -> pa.DataType:
    """Widens a type for more values. Where their kinds conflict, the commonest kind wins."""
    if projection.declared is not None:
        return parsed_type(projection.declared)
    family = _family_of(known) or _commonest(values, projection)
    if family is None or (family in (list, dict) and depth > MAX_NESTING):
        return known
    values = [value for value in values if _FAMILIES.get(type(value)) is family]
    if family is JsonNumber:
        kinds = {_number_type(value) for value in values} | {known}
        return next((kind for kind in reversed(NUMBER_TYPES) if kind in kinds), pa.int64())
    if family is list:
        return _infer_array(values, known, projection, depth)
    if family is dict:
        return _infer_object(values, known, projection, depth)
    return pa.string() if family is str else pa.bool_()


def _infer_array(
    arrays: list[Any], known: pa.DataType, projection: Projection, depth: int
) -> pa.DataType:
    items = [item for each in arrays if type(each) is list for item in each]
    runs = [run for each in arrays if type(each) is LongArray for run in each.runs]
    # A long array's first run gives it a say in the kind, beside the short arrays.
    items += runs[0].values() if runs else ()
    kind = known.value_type if is_list(known) else known
    kind = infer(items, kind, projection.items(), depth + 1)
    for run in runs[1:]:
        if run.as_arrow(kind, projection) is None:
            kind = infer(run.values(), kind, projection.items(), depth + 1)
    return pa.list_(kind)


def _infer_object(
    objects: list[dict[str, Any]], known: pa.DataType, projection: Projection, depth: int
) -> pa.DataType:
    by_key = defaultdict(list)
    for each in objects:
        for key, value in each.items():
            by_key[key].append(value)
    types = types_of(known) if pa.types.is_struct(known) else {}
    for key, values in by_key.items():
        if (inner := projection.key(key)) and is_unicode(key) and "\0" not in key:
            types[key] = infer(values, types.get(key, pa.null()), inner, depth + 1)
    return pa.struct(types)


def is_unicode(text: str) -> bool:
    """False for half of a surrogate pair, which JSON can write and UTF-8 cannot."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _family_of(kind: pa.DataType) -> type | None:
    if kind in NUMBER_TYPES:
        return JsonNumber
    if pa.types.is_nested(kind):
        return list if is_list(kind) else dict
    return None if pa.types.is_null(kind) else bool if pa.types.is_boolean(kind) else str


def _commonest(values: list[Any], projection: Projection) -> type | None:
    counts: Counter[type] = Counter()
    for kind, count in Counter(map(type, values)).items():
        if kind not in (DuplicateValues, type(None)):
            counts[_FAMILIES[kind]] += count
    if not counts:
        return None
    if projection.prefers is not None and (projection.prefers in counts or list in counts):
        return max((projection.prefers, list), key=counts.__getitem__)
    if projection.paths and (dict in counts or list in counts):
        return max((dict, list), key=counts.__getitem__)
    # Text loses a tie, because a stray value is most often a word such as "n/a".
    commonest = max(counts, key=lambda family: (counts[family], family is not str))
    return JsonNumber if projection.requires_numbers and commonest is str else commonest


def _number_type(number: JsonNumber) -> pa.DataType:
    signed, unsigned, floating = NUMBER_TYPES
    if type(number) is not JsonInteger or len(number) > _LONGEST_64_BIT_INTEGER:
        return floating
    if len(number) <= _LONGEST_SAFE_INTEGER or -(1 << 63) <= int(number) < 1 << 63:
        return signed
    return unsigned if 0 <= int(number) < 1 << 64 else floating


def join(a: pa.DataType, b: pa.DataType, column: str = "") -> pa.DataType:
    """The common type of two types that different partitions were widened to."""
    if a == b or pa.types.is_null(a) or pa.types.is_null(b):
        return b if pa.types.is_null(a) else a
    if a in NUMBER_TYPES and b in NUMBER_TYPES:
        return max(a, b, key=NUMBER_TYPES.index)
    if is_list(a) and is_list(b):
        return pa.list_(join(a.value_type, b.value_type, column))
    if pa.types.is_struct(a) and pa.types.is_struct(b):
        types = types_of(a)
        for key, kind in types_of(b).items():
            types[key] = join(types.get(key, pa.null()), kind, f"{column}.{key}")
        return pa.struct(types)
    raise DataError(
        f"column {quote(column[1:])} is {type_name(a)} in one part of a JSON source and "
        f"{type_name(b)} in another. Declare its type under columns."
    )


def used_part(kind: pa.DataType, projection: Projection) -> pa.DataType:
    """Leaves out the keys that are not wanted."""
    if projection.whole:
        return kind
    if is_list(kind):
        return pa.list_(used_part(kind.value_type, projection))
    if not pa.types.is_struct(kind):
        return kind
    wanted = ((each, projection.key(each.name)) for each in kind)
    return pa.struct({each.name: used_part(each.type, inner) for each, inner in wanted if inner})


def uses_whole_objects(kind: pa.DataType, projection: Projection) -> bool:
    """Whether a key that has not been seen or named could be part of the result."""
    kind = element_type(kind)
    if not pa.types.is_struct(kind):
        return False
    wanted = ((each.type, projection.key(each.name)) for each in kind)
    return projection.whole or any(
        inner and uses_whole_objects(own, inner) for own, inner in wanted
    )
