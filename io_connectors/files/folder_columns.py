"""The columns that Hive and Spark store in the names of folders, as in `year=2024/`."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from urllib.parse import unquote

import pyarrow as pa

from shardmill.arrow.conversion import convert
from shardmill.arrow.types import common_type, type_name
from shardmill.chunks import Chunk, Fault
from shardmill.errors import DataError, quote
from shardmill.io_connectors.source import OptionNeeded, Reading, Request, Survey
from shardmill.storage import FileInfo, shown

Types = Mapping[str, pa.DataType]

_KEY = "folder_columns"
_NULL = "__HIVE_DEFAULT_PARTITION__"
_FOLDER = re.compile(r"([^=]+)=([^=]*)")
_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
# `month=01` is a number, as in Spark. Longer digits with a leading zero are a code.
_PATTERNS = {
    pa.int64(): re.compile(r"-?(0|[1-9][0-9]*)|0[0-9]"),
    pa.float64(): re.compile(r"-?(0|[1-9][0-9]*)\.[0-9]+([eE][-+]?[0-9]+)?"),
    pa.date32(): re.compile(_DATE),
    pa.timestamp("us"): re.compile(_DATE + r" [0-9]{2}:[0-9]{2}:[0-9]{2}(\.[0-9]+)?"),
}


def values_of(file: FileInfo) -> dict[str, str | None]:
    found = (_FOLDER.fullmatch(folder) for folder in file.folders if "=" in folder)
    return {unquote(m[1]): None if m[2] == _NULL else unquote(m[2]) for m in found if m}


def infer(files: Iterable[FileInfo], own: Survey, request: Request) -> Types:
    """Infers the types of the folder columns, leaving out any that the files hold themselves."""
    values: dict[str, set[str | None]] = {}
    for file in files:
        for name, value in values_of(file).items():
            values.setdefault(name, set()).add(value)
    return {
        name: _column_type(name, seen, request)
        for name, seen in values.items()
        # A name in base64 may end in an equals sign.
        if seen != {""} and name not in own.schema.names
    }


def join(a: Types, b: Types) -> Types:
    return {**a, **{name: _wider(a.get(name, pa.null()), kind) for name, kind in b.items()}}


def added(own: Survey, types: Types) -> Survey:
    if not types:
        return own
    if both := [name for name in own.schema.names if name in types]:
        raise DataError(
            f"column {quote(both[0])} is in the names of folders, and also inside some of the "
            "files. Read those files as a source of their own."
        )
    schema = pa.schema([*own.schema, *types.items()])
    return replace(own, schema=schema, details={**own.details, _KEY: list(types)})


def separated(survey: Survey) -> tuple[Survey, Types]:
    """Undoes `added`."""
    if _KEY not in survey.details:
        return survey, {}
    details = dict(survey.details)
    types = {name: survey.schema.field(name).type for name in details.pop(_KEY)}
    return replace(survey, schema=_without(survey.schema, types), details=details), types


class FolderColumns:
    """Adds the values in a file's folder names to each of its rows."""

    def __init__(
        self, file: FileInfo, reading: Reading, allows_missing: bool, more: Mapping[str, str]
    ) -> None:
        """`more` has further values that are the same in the whole file."""
        (own, types), request = separated(reading.survey), reading.request
        if request.columns is not None:
            request = replace(request, columns=tuple(n for n in request.columns if n not in types))
        self.own_reading = Reading(request, own, _without(reading.schema, types))
        self._schema = reading.schema
        self._values: dict[str, pa.Scalar] = {}
        self._fault: Fault | None = None
        values = {**values_of(file), **more}
        for field in (each for each in reading.schema if each.name in types):
            if field.name not in values and not allows_missing:
                raise OptionNeeded(
                    f"{shown(file.path)}: no column {quote(field.name)}, which other files have "
                    "from their folders' names. Set allow_missing_columns to read it as null.",
                    {"allow_missing_columns": True},
                )
            text = values.get(field.name)
            value, lost = convert(pa.array([text], pa.string()), field.type)
            self._values[field.name] = value[0]
            if lost[0]:
                reason = f"the folder's {quote(text)} is not of the type {type_name(field.type)}"
                self._fault = Fault(reason, field.name, "Declare another type under columns")

    def add_to(self, chunk: Chunk) -> Chunk:
        if not self._values:
            return chunk
        count = chunk.batch.num_rows
        columns = [
            pa.repeat(self._values[name], count) if name in self._values else chunk.batch[name]
            for name in self._schema.names
        ]
        chunk = replace(chunk, batch=pa.record_batch(columns, schema=self._schema))
        return chunk.reject(dict.fromkeys(range(count), self._fault)) if self._fault else chunk


def _without(schema: pa.Schema, names: Types) -> pa.Schema:
    return pa.schema([field for field in schema if field.name not in names])


def _column_type(name: str, values: set[str | None], request: Request) -> pa.DataType:
    types = {_type_of(value) for value in values}
    if name in request.numeric - request.kept:
        # As in a file, a stray word among numbers makes bad rows.
        return pa.float64() if pa.float64() in types else pa.int64()
    kind = functools.reduce(_wider, types)
    may_merge_classes = name in request.categorical and kind == pa.float64()
    return pa.string() if name in request.textual or may_merge_classes else kind


@functools.lru_cache(maxsize=1 << 12)
def _type_of(value: str | None) -> pa.DataType:
    if value is None:
        return pa.null()
    for kind, pattern in _PATTERNS.items():
        if pattern.fullmatch(value) and not convert(pa.array([value]), kind)[1][0]:
            return kind
    return pa.string()


def _wider(a: pa.DataType, b: pa.DataType) -> pa.DataType:
    common = common_type(a, b)
    return pa.string() if common is None else common
