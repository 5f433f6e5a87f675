"""Messages that each hold one JSON object."""

import collections
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Ints
from shardmill.arrow.types import element_type, is_list, is_sequence
from shardmill.chunks import Fault
from shardmill.errors import quote
from shardmill.io_connectors.columns import field_count, splits, types_of, with_article
from shardmill.io_connectors.messages.format import (
    EMPTY,
    Faults,
    MessageFormat,
    MessageParser,
    ParsedRows,
    as_lines,
    conformed,
    fixed_reading,
)
from shardmill.io_connectors.source import Request, Survey
from shardmill.io_connectors.sources.json.exact import (
    LossyWidening,
    TypeMismatch,
    converter,
    to_arrow,
)
from shardmill.io_connectors.sources.json.fast import FastParser
from shardmill.io_connectors.sources.json.long_rows import BLANK, parse_text
from shardmill.io_connectors.sources.json.source import Objects, survey_objects
from shardmill.io_connectors.sources.json.types import (
    NotARow,
    Projection,
    as_row,
    infer,
    parsed_type,
)

# An absent key costs no text but does cost a slot.
_MOST_CELLS = 4 << 20
_SHAPES_KEPT = 32


class JsonFormat(MessageFormat):
    def survey(
        self, texts: pa.LargeBinaryArray, request: Request, label: str, faults: Faults
    ) -> Survey:
        objects = _objects(texts, np.arange(len(texts)), faults)
        return survey_objects(list(objects.values()), request, label)

    def parser(self, schema: pa.Schema, is_closed: bool) -> MessageParser:
        return _JsonParser(schema, is_closed)


class _Shape:
    """One way in which objects may hold the columns. Only dotted names make for several."""

    def __init__(self, row: pa.StructType, projection: Projection) -> None:
        self.row = row
        self.fast = FastParser(row, projection)
        self.convert_value = converter(row, projection, is_fixed=True)


class _JsonParser(MessageParser):
    def __init__(self, schema: pa.Schema, is_closed: bool) -> None:
        self._types = types_of(schema)
        self._reading = fixed_reading(schema)
        declared = {name: kind for name, kind in self._types.items() if _can_be_declared(kind)}
        paths = Projection.of(Request(tuple(self._types), declared)).paths
        projection = Projection(whole=is_closed, paths=paths)
        self._dotted = Projection(paths={name: own for name, own in paths.items() if "." in name})
        self._shape_of = functools.lru_cache(_SHAPES_KEPT)(lambda row: _Shape(row, projection))
        self._usual: _Shape = self._shape_of(_row_type(pa.null(), self._types))

    def parse(self, texts: pa.LargeBinaryArray, faults: Faults) -> list[ParsedRows]:
        step = max(_MOST_CELLS // max(field_count(self._usual.row), 1), 1)
        places = np.arange(len(texts))
        pieces = (places[start : start + step] for start in range(0, len(texts), step))
        return [part for piece in pieces for part in self._parts(texts, piece, faults)]

    def _parts(self, texts: pa.LargeBinaryArray, places: Ints, faults: Faults) -> list[ParsedRows]:
        found: list[tuple[pa.StructArray, Ints]] = []
        # The line ends keep a text that was cut off from running into the next.
        if fast := self._usual.fast.parse(as_lines(texts.slice(places[0], len(places)))):
            found.append((fast[0], places[fast[1]]))
            places = np.delete(places, fast[1])
        by_shape: dict[_Shape, Objects] = collections.defaultdict(dict)
        for place, value in _objects(texts, places, faults).items():
            try:
                shape, converted = self._convert(value)
                by_shape[shape][place] = converted
            except TypeMismatch as mismatch:
                faults[place] = _fault(mismatch)
        for shape, objects in by_shape.items():
            found.append((to_arrow(objects.values(), shape.row), np.array(list(objects))))
        if by_shape and not fast:
            self._usual = max(by_shape, key=lambda shape: len(by_shape[shape]))
        return [conformed(_columns(rows), own, self._reading, faults) for rows, own in found]

    def _convert(self, value: dict[str, Any]) -> tuple[_Shape, dict[str, Any]]:
        try:
            return self._usual, self._usual.convert_value(value)
        except TypeMismatch:
            if not self._dotted.paths:
                raise
        seen = infer([value], pa.struct([]), self._dotted)
        shape = self._shape_of(_row_type(seen, self._types))
        return shape, shape.convert_value(value)


def _objects(texts: pa.LargeBinaryArray, places: Ints, faults: Faults) -> Objects:
    objects = {}
    for place, text in zip(places.tolist(), texts.take(places).to_pylist(), strict=True):
        try:
            if (value := parse_text(text)) is not BLANK:
                objects[place] = as_row(value)
            else:
                faults[place] = EMPTY
        except UnicodeDecodeError:
            faults[place] = Fault("the message is not UTF-8 text")
        except NotARow as error:
            faults[place] = Fault(str(error))
    return objects


def _columns(rows: pa.StructArray) -> dict[str, pa.Array]:
    return dict(zip(rows.type.names, rows.flatten(), strict=True))


def _fault(mismatch: TypeMismatch) -> Fault:
    if isinstance(mismatch, LossyWidening):
        number = quote(collections.UserString(mismatch.reason))
        return Fault(f"{number} is not exactly {with_article(mismatch.kind)}", mismatch.column)
    return mismatch.fault


def _can_be_declared(kind: pa.DataType) -> bool:
    return not (pa.types.is_struct(inner := element_type(kind)) or pa.types.is_null(inner))


def _parsed_type(kind: pa.DataType) -> pa.DataType:
    if is_sequence(kind):
        return pa.list_(_parsed_type(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _parsed_type(field.type) for field in kind})
    return kind if pa.types.is_null(kind) else parsed_type(kind)


def _row_type(seen: pa.DataType, columns: Mapping[str, pa.DataType]) -> pa.DataType:
    """The type that holds the columns. A dot leads into an object, unless `seen` differs."""
    if is_list(seen):
        items = {n: kind.value_type if is_sequence(kind) else kind for n, kind in columns.items()}
        return pa.list_(_row_type(seen.value_type, items))
    known = types_of(seen) if pa.types.is_struct(seen) else {}
    fields = {}
    below: dict[str, dict[str, pa.DataType]] = collections.defaultdict(dict)
    for name, kind in columns.items():
        ways = [(name, ""), *splits(name)]
        key, rest = next((way for way in ways if way[0] in known), ways[-1])
        if key == name:
            fields[key] = _parsed_type(kind)
        else:
            below[key][rest] = kind
    for key in (key for key in below if key not in fields):
        fields[key] = _row_type(known.get(key, pa.null()), below[key])
    return pa.struct(fields)
