"""Column types: their names in recipes and messages, and the type that holds two others."""

import base64
import re

import pyarrow as pa

from shardmill.errors import did_you_mean, list_names, quote
from shardmill.limits import MAX_NESTING

_BY_NAME = {
    "bool": pa.bool_(),
    **{
        name: pa.type_for_alias(name)
        for bits in (8, 16, 32, 64)
        for name in (f"int{bits}", f"uint{bits}")
    },
    "float16": pa.float16(),
    "float32": pa.float32(),
    "float64": pa.float64(),
    "string": pa.string(),
    "bytes": pa.binary(),
    "date": pa.date32(),
    "time": pa.time64("us"),
    "timestamp": pa.timestamp("us"),
}
_NAMES = {kind: name for name, kind in _BY_NAME.items()}
_NAMES |= {pa.large_string(): "string", pa.large_binary(): "bytes"}
_ALIASES = {"text": "string", "binary": "bytes", "date32": "date", "double": "float64"}
_TIME_UNITS = ("s", "ms", "us", "ns")


NULL_WORDS = (
    *("", "?", "-", "--", ".", "–", "—", "\\n"),
    *("na", "n/a", "n.a.", "#n/a", "<na>", "null", "none", "nil", "nat"),
)
"""Null in a column of numbers, dates or booleans, in any letter case. In text they are text."""


def parse_type(name: str) -> pa.DataType:
    """Reads a type as a recipe spells it: `int64`, `decimal(10,2)`, `list<string>`, `int8[3,4]`."""
    if name.count("<") + name.count(",") > MAX_NESTING:
        raise ValueError(f"a type may nest {MAX_NESTING} levels at most")
    name = name.strip()
    if known := _BY_NAME.get(_ALIASES.get(name, name)):
        return known
    if match := re.fullmatch(r"list<(.+)>", name):
        return pa.list_(parse_type(match[1]))
    if match := re.fullmatch(r"decimal\((\d{1,2}), *(\d{1,2})\)", name):
        precision, scale = int(match[1]), int(match[2])
        return (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)
    if match := re.fullmatch(r"timestamp\[(s|ms|us|ns)(?:, *(?:tz=)?([\w/+:-]+))?\]", name):
        return pa.timestamp(match[1], match[2] and _time_zone(match[2]))
    if match := re.fullmatch(r"([^\[]+)\[(\d{1,9}(?:, *\d{1,9})*)\]", name):
        return tensor_type(parse_type(match[1]), tuple(map(int, match[2].split(","))))
    raise ValueError(
        f"no type {quote(name)}. The types are: {', '.join(_BY_NAME)}, decimal(P,S), "
        f"list<TYPE> and TYPE[N,M].{did_you_mean(name, _BY_NAME)}"
    )


def _time_zone(name: str) -> str:
    try:
        pa.scalar(0, pa.timestamp("s", name)).as_py()
    except (ValueError, LookupError, OSError):
        raise ValueError(f"no time zone {quote(name)}. Try UTC, Europe/Paris or +02:00") from None
    return name


def type_name(kind: pa.DataType) -> str:
    """Spells a type for people, as `parse_type` reads it wherever a recipe can declare it."""
    element, shape = tensor_parts(kind)
    if shape:
        return f"{type_name(element)}[{','.join(map(str, shape))}]"
    if pa.types.is_map(kind):
        return f"map<{type_name(kind.key_type)}, {type_name(kind.item_type)}>"
    if is_list(kind):
        return f"list<{type_name(kind.value_type)}>"
    if pa.types.is_struct(kind):
        return f"struct<{', '.join(f'{field.name}: {type_name(field.type)}' for field in kind)}>"
    if pa.types.is_decimal(kind):
        return f"decimal({kind.precision},{kind.scale})"
    return _NAMES.get(kind, str(kind))


def list_columns(schema: pa.Schema) -> str:
    return list_names(f"{column.name} {type_name(column.type)}" for column in schema)


def tensor_type(element: pa.DataType, shape: tuple[int, ...]) -> pa.DataType:
    """The type of a column with one tensor a row: a fixed-size list for each axis."""
    for size in reversed(shape):
        element = pa.list_(element, size)
    return element


def tensor_parts(kind: pa.DataType) -> tuple[pa.DataType, tuple[int, ...]]:
    """Undoes `tensor_type`. Any other type is its own element, with the shape `()`."""
    shape = []
    while pa.types.is_fixed_size_list(kind):
        shape.append(kind.list_size)
        kind = kind.value_type
    return kind, tuple(shape)


def is_list(kind: pa.DataType) -> bool:
    """Whether the type is a list whose length may differ from row to row."""
    return pa.types.is_list(kind) or pa.types.is_large_list(kind)


def is_sequence(kind: pa.DataType) -> bool:
    return is_list(kind) or pa.types.is_fixed_size_list(kind)


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_bytes(kind: pa.DataType) -> bool:
    types = pa.types
    return types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind)


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def holds_images(kind: pa.DataType) -> bool:
    """Whether each row has `uint8[height, width, channels]`, of any size and 1 or 3 channels."""
    rows = kind.value_type if is_sequence(kind) else kind
    pixel = rows.value_type if is_sequence(rows) else None
    return pixel in (pa.list_(pa.uint8(), 1), pa.list_(pa.uint8(), 3))


def element_type(kind: pa.DataType) -> pa.DataType:
    """The type of the values inside any number of lists."""
    while is_sequence(kind):
        kind = kind.value_type
    return kind


def list_depth(kind: pa.DataType) -> int:
    """The number of axes up to the last one whose length varies."""
    depth = found = 0
    while is_sequence(kind):
        depth += 1
        found = depth if is_list(kind) else found
        kind = kind.value_type
    return found


def inner_shape(kind: pa.DataType) -> tuple[int, ...]:
    """The fixed axes that follow the last one whose length varies."""
    for _ in range(list_depth(kind)):
        kind = kind.value_type
    return tensor_parts(kind)[1]


def with_element(kind: pa.DataType, element: pa.DataType) -> pa.DataType:
    """The same lists as `kind`, around another type of value."""
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(with_element(kind.value_type, element), kind.list_size)
    return pa.list_(with_element(kind.value_type, element)) if is_list(kind) else element


def common_type(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """The narrowest type meant for the values of both, or None if there is none.

    A float64 does not hold every int64, so whoever converts still checks each value.
    """
    if a == b or pa.types.is_null(b):
        return a
    if pa.types.is_null(a):
        return b
    if is_number(a) and is_number(b):
        return _common_number(a, b)
    if is_text(a) and is_text(b):
        return pa.string()
    if all(is_text(kind) or is_bytes(kind) for kind in (a, b)):
        return pa.binary()
    if is_sequence(a) and is_sequence(b):
        inner = common_type(a.value_type, b.value_type)
        sizes = {getattr(kind, "list_size", -1) for kind in (a, b)}
        return None if inner is None else pa.list_(inner, sizes.pop() if len(sizes) == 1 else -1)
    if pa.types.is_struct(a) and pa.types.is_struct(b):
        return _common_struct(a, b)
    return _common_moment(a, b)


def _common_number(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    if pa.types.is_integer(a) and pa.types.is_integer(b):
        signed = [kind for kind in (a, b) if pa.types.is_signed_integer(kind)]
        if len(signed) != 1:
            return max(a, b, key=lambda kind: kind.bit_width)
        bits = max(kind.bit_width * (1 if kind in signed else 2) for kind in (a, b))
        return _BY_NAME[f"int{min(bits, 64)}"]
    if pa.types.is_floating(a) and pa.types.is_floating(b):
        return max(a, b, key=lambda kind: kind.bit_width)
    if pa.types.is_floating(a) or pa.types.is_floating(b):
        return None if pa.types.is_decimal(a) or pa.types.is_decimal(b) else pa.float64()
    a, b = (kind if pa.types.is_decimal(kind) else pa.decimal128(20, 0) for kind in (a, b))
    scale = max(a.scale, b.scale)
    precision = max(a.precision - a.scale, b.precision - b.scale) + scale
    return parse_type(f"decimal({precision},{scale})") if precision <= 76 else None


def _common_struct(a: pa.StructType, b: pa.StructType) -> pa.DataType | None:
    fields = {field.name: field.type for field in a}
    for field in b:
        fields[field.name] = common_type(fields.get(field.name, pa.null()), field.type)
    return None if any(kind is None for kind in fields.values()) else pa.struct(fields)


def _common_moment(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    a, b = (pa.timestamp("s") if pa.types.is_date(kind) else kind for kind in (a, b))
    if not (pa.types.is_timestamp(a) and pa.types.is_timestamp(b)):
        return None
    if (a.tz is None) != (b.tz is None):
        return None
    return pa.timestamp(max(a.unit, b.unit, key=_TIME_UNITS.index), a.tz if a.tz == b.tz else "UTC")


def schema_to_text(schema: pa.Schema) -> str:
    """Arrow's own serialization in base64, which keeps every detail of a type inside JSON."""
    return base64.b64encode(schema.serialize().to_pybytes()).decode("ascii")


def schema_from_text(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))
