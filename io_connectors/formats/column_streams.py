"""Shreds a column of any type into flat streams and arrays, and assembles it again.

A plain value, a list or a tensor is one stream under the column's own name, absent from a row that
is null. What that cannot say goes into further streams: `NAME/lengthsD` for the lists at depth D,
and `NAME/nullsD` for the positions of the nulls at depth D, present only in rows that have some.

The binary and tar formats store each stream as an array. Text and bytes are arrays of `uint8`, and
where a row may hold several such values, the array `NAME/sizes` has the size of each.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
import pyarrow as pa

from shardmill.arrow import arrays
from shardmill.arrow.arrays import (
    Array,
    Ints,
    Mask,
    null_mask,
    offsets_of,
    pack_bytes,
    spread,
    unpack_bytes,
    unpack_lists,
)
from shardmill.arrow.types import (
    is_bytes,
    is_list,
    is_sequence,
    is_text,
    schema_from_text,
    schema_to_text,
    tensor_parts,
    type_name,
)
from shardmill.errors import RecipeError, quote

WireType = Literal["int64", "float32", "float64", "bytes"]
"""The type that values are stored as. An Example has no float64, so a row's are packed as bytes."""

T = TypeVar("T")
_INT64 = np.dtype("<i8")
_WIRE_TYPES = (pa.int64(), pa.float32(), pa.float64(), pa.large_binary())


def cached_by_schema(function: Callable[[pa.Schema], T]) -> Callable[[pa.Schema], T]:
    """Caches a function of a schema. The key is the schema's text, which is quick to hash."""
    cached = functools.lru_cache(maxsize=64)(lambda text: function(schema_from_text(text)))
    return lambda schema: cached(schema_to_text(schema))


def retyped(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if array.type == kind:
        return array
    if not pa.types.is_nested(kind):
        return array.cast(kind)
    nulls = null_mask(array)
    mask = pa.array(nulls) if nulls.any() else None
    if pa.types.is_struct(kind):
        fields = [retyped(own, to.type) for own, to in zip(array.flatten(), kind, strict=True)]
        return pa.StructArray.from_arrays(fields, fields=list(kind), mask=mask)
    values, offsets = unpack_lists(as_lists(array))
    if pa.types.is_map(kind):
        keys, items = map(retyped, values.flatten(), (kind.key_type, kind.item_type))
        return pa.MapArray.from_arrays(pa.array(offsets, pa.int32()), keys, items, kind, mask=mask)
    values = retyped(values, kind.value_type)
    buffers = [None if mask is None else pa.array(~nulls).buffers()[1]]
    if pa.types.is_fixed_size_list(kind):
        values = values if mask is None else spread(values, np.repeat(nulls, kind.list_size))
    else:
        width = pa.int64() if pa.types.is_large_list(kind) else pa.int32()
        buffers.append(pa.array(offsets, width).buffers()[1])
    return pa.Array.from_buffers(kind, len(array), buffers, children=[values])


def as_lists(array: pa.Array) -> pa.Array:
    """Gives a map as lists of its entries, and any other lists as they are."""
    if is_sequence(array.type):
        return array
    kind, buffers = pa.list_(array.values.type), array.buffers()[:2]
    return pa.Array.from_buffers(kind, len(array), buffers, -1, array.offset, [array.values])


def wire_type_of(kind: pa.DataType) -> WireType | None:
    if pa.types.is_floating(kind):
        return "float64" if kind.bit_width == 64 else "float32"
    if pa.types.is_interval(kind):
        return None
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind) or pa.types.is_temporal(kind):
        return "int64"
    if is_text(kind) or is_bytes(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind):
        return "bytes"
    return None


def to_wire_type(array: pa.Array) -> pa.Array:
    """Converts values. A null becomes 0, NaN or empty, so that a tensor keeps its shape."""
    kind, wire_type = array.type, wire_type_of(array.type)
    if not array.null_count and kind in _WIRE_TYPES:
        return array
    if wire_type == "int64":
        return _filled(array.view(_storage(kind)).cast(pa.int64(), safe=False), 0)
    if wire_type == "bytes":
        array = array.cast(pa.large_string()) if pa.types.is_decimal(kind) else array
        return _filled(array.cast(pa.large_binary()), b"")
    return _filled(array.cast(wire_type), np.nan)


def to_native(array: pa.Array) -> pa.Array:
    """Like `to_wire_type`, but a number keeps its width, and a null among numbers is always 0."""
    if wire_type_of(array.type) == "bytes":
        return to_wire_type(array)
    if pa.types.is_integer(array.type):
        return _filled(array, 0)
    zero = pa.array(np.zeros(1, dtype_of(array.type)))[0]
    return _filled(array.view(zero.type), zero)


def dtype_of(kind: pa.DataType) -> np.dtype[Any]:
    """What `to_native` gives for a type that is not carried as bytes."""
    if pa.types.is_floating(kind):
        return np.dtype(f"float{kind.bit_width}")
    return np.dtype(str(_storage(kind)))


def numbers_in(array: pa.Array) -> Array:
    """A view of numbers with no nulls. Unlike Arrow's own, it is writable if their memory is."""
    dtype = dtype_of(array.type)
    if not len(array):
        return np.zeros(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def from_wire_type(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Undoes `to_wire_type` or `to_native` for values that are not null."""
    if array.type == kind:
        return array
    if pa.types.is_null(kind):
        return pa.nulls(len(array))
    if wire_type_of(kind) == "int64":
        return array.cast(_storage(kind), safe=False).view(kind)
    return (array.cast(pa.large_string()) if pa.types.is_decimal(kind) else array).cast(kind)


def _storage(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_temporal(kind):
        return pa.int32() if kind.bit_width == 32 else pa.int64()
    return kind


def _filled(array: pa.Array, value: object) -> pa.Array:
    return array.fill_null(value) if array.null_count else array


@dataclass(frozen=True)
class StreamSpec:
    name: str
    wire_type: WireType
    role: Literal["values", "lengths", "nulls"]
    kind: pa.DataType
    """The type of its values in the column."""


@dataclass(frozen=True)
class ColumnStream:
    values: pa.Array
    offsets: Ints
    """Where each row's values start, and where the last row's end."""
    present: Mask


def stream_specs(schema: pa.Schema) -> dict[str, list[StreamSpec]]:
    """Every stream that each column may have. A column's first is in all rows that are not null."""
    specs = {}
    for column in schema:
        own = _TypeNode(column.name, 0, column.type).specs()
        specs[column.name] = sorted(own, key=lambda spec: spec.role == "nulls")
    refuse_clashes((column, spec.name) for column, own in specs.items() for spec in own)
    return specs


def refuse_clashes(stored_names: Iterable[tuple[str, str]]) -> None:
    """Takes pairs of a column and a name under which some of it is stored."""
    owners: dict[str, str] = {}
    for column, name in stored_names:
        if name in owners:
            raise RecipeError(
                f"the columns {quote(owners[name])} and {quote(column)} would both be stored as "
                f"{quote(name)}. Give one another name under features."
            )
        owners[name] = column


def shred(
    name: str, column: pa.Array, convert: Callable[[pa.Array], pa.Array] = to_wire_type
) -> dict[str, ColumnStream]:
    present = ~null_mask(column)
    rows = offsets_of(present) if column.null_count else np.arange(len(column) + 1)
    column = column.drop_null() if column.null_count else column
    streams = _TypeNode(name, 0, column.type).shred(column, rows, present)
    return {path: ColumnStream(convert(s.values), s.offsets, s.present) for path, s in streams}


def assemble(
    name: str, kind: pa.DataType, streams: Mapping[str, ColumnStream], present: Mask
) -> pa.Array:
    column = _TypeNode(name, 0, kind).assemble(streams, offsets_of(present))
    return arrays.spread(column, ~present)


@dataclass(frozen=True)
class _TypeNode:
    """The values at one place within a column's type."""

    path: str
    depth: int
    kind: pa.DataType

    @property
    def nulls_name(self) -> str:
        return f"{self.path}/nulls{self.depth}"

    @property
    def lengths_name(self) -> str:
        return f"{self.path}/lengths{self.depth}"

    @property
    def has_lengths(self) -> bool:
        """Whether lengths need a stream. A top-level list's length is just its number of values."""
        if not (is_list(self.kind) or pa.types.is_map(self.kind)):
            return False
        element, shape = tensor_parts(self.children()[0].kind)
        return self.depth > 0 or pa.types.is_struct(element) or 0 in shape

    def children(self) -> list["_TypeNode"]:
        kind, depth = self.kind, self.depth + 1
        if pa.types.is_struct(kind):
            return [_TypeNode(f"{self.path}.{field.name}", depth, field.type) for field in kind]
        if pa.types.is_map(kind):
            return [_TypeNode(self.path, depth, pa.struct([kind.key_field, kind.item_field]))]
        if is_list(kind) or pa.types.is_fixed_size_list(kind):
            return [_TypeNode(self.path, depth, kind.value_type)]
        return []

    def specs(self) -> Iterator[StreamSpec]:
        if self.depth:
            yield StreamSpec(self.nulls_name, "int64", "nulls", pa.int64())
        if self.has_lengths:
            yield StreamSpec(self.lengths_name, "int64", "lengths", pa.int64())
        if children := self.children():
            yield from (spec for child in children for spec in child.specs())
        elif wire_type := wire_type_of(self.kind):
            yield StreamSpec(self.path, wire_type, "values", self.kind)
        else:
            raise RecipeError(
                f"this format cannot hold {quote(self.path)}, whose type is "
                f"{type_name(self.kind)}. Leave it out of features."
            )

    def shred(
        self, array: pa.Array, rows: Ints, present: Mask
    ) -> Iterator[tuple[str, ColumnStream]]:
        """`rows` says which of the array's values belong to each row."""
        if array.null_count:
            yield self.nulls_name, _null_positions(array, rows)
        children = self.children()
        if not children:
            yield self.path, ColumnStream(array, rows, present)
        elif pa.types.is_struct(self.kind):
            for child, values in zip(children, array.flatten(), strict=True):
                yield from child.shred(values, rows, present)
        elif pa.types.is_fixed_size_list(self.kind):
            size = self.kind.list_size
            values = arrays.spread(array.flatten(), np.repeat(null_mask(array), size))
            yield from children[0].shred(values, rows * size, present)
        else:
            values, offsets = unpack_lists(as_lists(array))
            if self.has_lengths:
                yield self.lengths_name, ColumnStream(pa.array(np.diff(offsets)), rows, present)
            yield from children[0].shred(values, offsets[rows], present)

    def assemble(self, streams: Mapping[str, ColumnStream], rows: Ints) -> pa.Array:
        kind, children, found = self.kind, self.children(), streams.get(self.nulls_name)
        if not children and not found:
            return from_wire_type(streams[self.path].values, kind)
        nulls = np.zeros(rows[-1], bool)
        if found:
            nulls[found.values.to_numpy() + np.repeat(rows[:-1], np.diff(found.offsets))] = True
        if not children:
            values = streams[self.path].values.filter(~nulls)
            return arrays.spread(from_wire_type(values, kind), nulls)
        mask = pa.array(nulls) if nulls.any() else None
        if pa.types.is_struct(kind):
            fields = [child.assemble(streams, rows) for child in children]
            return pa.StructArray.from_arrays(fields, fields=list(kind), mask=mask)
        buffers = [None if mask is None else pa.array(~nulls).buffers()[1]]
        if pa.types.is_fixed_size_list(kind):
            values = children[0].assemble(streams, rows * kind.list_size)
        else:
            offsets = offsets_of(self._lengths(streams, rows))
            values = children[0].assemble(streams, offsets[rows])
            if pa.types.is_map(kind):
                starts = pa.array(offsets, pa.int32())
                return pa.MapArray.from_arrays(starts, *values.flatten(), kind, mask=mask)
            width = pa.int64() if pa.types.is_large_list(kind) else pa.int32()
            buffers.append(pa.array(offsets, width).buffers()[1])
        return pa.Array.from_buffers(kind, len(nulls), buffers, children=[values])

    def _lengths(self, streams: Mapping[str, ColumnStream], rows: Ints) -> Ints:
        if self.has_lengths:
            return streams[self.lengths_name].values.to_numpy()
        first = next(spec for spec in self.specs() if spec.role != "nulls")
        item_size = math.prod(tensor_parts(self.children()[0].kind)[1])
        return np.diff(streams[first.name].offsets)[np.diff(rows) > 0] // item_size


def _null_positions(array: pa.Array, rows: Ints) -> ColumnStream:
    positions = np.flatnonzero(null_mask(array))
    offsets = np.searchsorted(positions, rows)
    counts = np.diff(offsets)
    return ColumnStream(pa.array(positions - np.repeat(rows[:-1], counts)), offsets, counts > 0)


@dataclass(frozen=True)
class ArraySpec:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...] | None = None
    """The shape of each row that is not null, or None if it varies."""
    is_optional: bool = False
    """Whether it only says where nulls are, and so is left out where there are none."""

    @property
    def size(self) -> int:
        """The number of values in a row, for a part that has a shape."""
        return math.prod(self.shape or ())


@dataclass(frozen=True)
class RaggedArray:
    values: Array
    offsets: Ints
    """Where each row's values start, and where the last row's end."""


@dataclass(frozen=True)
class FlatColumn:
    name: str
    kind: pa.DataType
    specs: tuple[StreamSpec, ...]
    parts: tuple[ArraySpec, ...]
    """The first array has values for every row that is not null."""

    def shred(self, column: pa.Array) -> dict[str, RaggedArray]:
        """Splits a column into its arrays. A null row has no values in any of them."""
        none = RaggedArray(np.zeros(0, _INT64), np.zeros(len(column) + 1, np.int64))
        runs = {part.name: none for part in self.parts}
        for name, stream in shred(self.name, column, to_native).items():
            if not pa.types.is_large_binary(stream.values.type):
                runs[name] = RaggedArray(
                    stream.values.to_numpy(zero_copy_only=False), stream.offsets
                )
                continue
            data, starts = unpack_bytes(stream.values)
            runs[name] = RaggedArray(data, starts[stream.offsets])
            if pa.types.is_nested(self.kind):
                runs[_sizes_name(name)] = RaggedArray(np.diff(starts), stream.offsets)
        return runs

    def assemble(self, runs: Mapping[str, RaggedArray], present: Mask) -> pa.Array:
        """Undoes `shred`. Integers may come in any type that holds them."""
        streams = {
            spec.name: self._stream(spec, runs, present)
            for spec in self.specs
            if spec.role != "nulls" or len(runs[spec.name].values)
        }
        return assemble(self.name, self.kind, streams, present)

    def _stream(
        self, spec: StreamSpec, runs: Mapping[str, RaggedArray], present: Mask
    ) -> ColumnStream:
        own = runs[spec.name]
        if spec.wire_type != "bytes":
            values = own.values if spec.role == "values" else own.values.astype(np.int64)
            return ColumnStream(pa.array(values), own.offsets, present)
        if pa.types.is_nested(self.kind):
            sizes = runs[_sizes_name(spec.name)]
            return ColumnStream(
                pack_bytes(own.values, offsets_of(sizes.values)), sizes.offsets, present
            )
        starts = offsets_of(np.diff(own.offsets)[present])
        return ColumnStream(pack_bytes(own.values, starts), offsets_of(present), present)


def flat_columns(schema: pa.Schema) -> dict[str, FlatColumn]:
    columns = {}
    for name, specs in stream_specs(schema).items():
        kind = schema.field(name).type
        parts = tuple(part for spec in specs for part in _parts(spec, kind))
        columns[name] = FlatColumn(name, kind, tuple(specs), parts)
    refuse_clashes((each.name, part.name) for each in columns.values() for part in each.parts)
    return columns


def _parts(spec: StreamSpec, column: pa.DataType) -> Iterator[ArraySpec]:
    if spec.role != "values":
        yield ArraySpec(spec.name, _INT64, is_optional=spec.role == "nulls")
    elif spec.wire_type == "bytes":
        yield ArraySpec(spec.name, np.dtype(np.uint8))
        if pa.types.is_nested(column):
            yield ArraySpec(_sizes_name(spec.name), _INT64)
    else:
        element, shape = tensor_parts(column)
        yield ArraySpec(
            spec.name, dtype_of(spec.kind), None if pa.types.is_nested(element) else shape
        )


def _sizes_name(stream: str) -> str:
    return f"{stream}/sizes"
