"""The `avro` source: Avro's container files, read by fastavro."""

import contextlib
import functools
import io
import itertools
import json
import uuid
from collections.abc import Iterator, Sequence
from typing import IO, Any, ClassVar

import pyarrow as pa

from shardmill import storage
from shardmill.arrow.objects import MISFITS
from shardmill.arrow.types import common_type, is_number, is_text
from shardmill.chunks import Chunk, Origin
from shardmill.errors import DataError, ShardmillError, printable, quote
from shardmill.installation import import_extra
from shardmill.io_connectors.arrow_columns import used_names
from shardmill.io_connectors.columns import ColumnSource, conform, survey_of
from shardmill.io_connectors.files.compression import compression_of, open_decompressed
from shardmill.io_connectors.files.source import FilePartition, sample_files
from shardmill.io_connectors.source import Reading, Request, Survey, SurveyRevised
from shardmill.limits import BATCH_BYTES, MAX_NESTING
from shardmill.storage import FileInfo

MAGIC = b"Obj\x01"

_SYNC_BYTES = 16
_MOST_RECORDS = 1 << 13
_TYPES = {
    "null": pa.null(),
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "bytes": pa.binary(),
    "fixed": pa.binary(),
    "string": pa.string(),
    "enum": pa.string(),
}
_UNITS = {"millis": "ms", "micros": "us", "nanos": "ns"}
_LOGICAL_TYPES = {
    "date": pa.date32(),
    "time-millis": pa.time32("ms"),
    "time-micros": pa.time64("us"),
    **{f"timestamp-{name}": pa.timestamp(unit, "UTC") for name, unit in _UNITS.items()},
    **{f"local-timestamp-{name}": pa.timestamp(unit) for name, unit in _UNITS.items()},
}


class Avro(ColumnSource):
    """Avro files of records. Only the used fields are decoded.

    It reads container files with any codec. Dates, times and decimals keep their types, and an enum
    or a UUID is text. A union must be of null with one type, or of numbers alone. Any other union,
    or a recursive record, is an error if its field is used.
    """

    name: ClassVar[str] = "avro"
    suffixes: ClassVar[tuple[str, ...]] = (".avro",)
    requires: ClassVar[tuple[str, ...]] = ("fastavro", "cramjam", "backports.zstd")

    def cut(self, file: FileInfo) -> Iterator[FilePartition]:
        """A block belongs to the range in which the marker before it starts."""
        return super().cut(file) if compression_of(file.path) else self.byte_ranges(file)

    def survey_files(self, partitions: Sequence[FilePartition], request: Request) -> Survey:
        files = sample_files(partitions) or [partitions[0].file]
        return survey_of(((file, _types(file, request)) for file in files), request)

    def read_file(self, partition: FilePartition, reading: Reading) -> Iterator[Chunk]:
        self.admit(file := partition.file, types := _types(file, reading.request), reading)
        names, schema = used_names(types, reading.schema.names), _schema(file)
        # A field may define a type that a later one uses.
        fields = [
            f for f in schema["fields"] if f["name"] in names or '"name"' in json.dumps(f["type"])
        ]
        with _open(file) as stream:
            start, own = _blocks_of(stream, partition)
            records, first, count = _fastavro().reader(own, schema | {"fields": fields}), 0, 16
            while some := list(itertools.islice(records, count)):
                columns = {
                    name: _column([each[name] for each in some], types[name]) for name in names
                }

                def locate(row: int, first: int = first) -> Origin:
                    return Origin(file.path, row=_rows_before(file, start) + first + row + 1)

                yield conform(columns, len(some), reading, locate)
                first += len(some)
                is_small = sum(each.nbytes for each in columns.values()) < BATCH_BYTES // 2
                count *= 2 if is_small and count < _MOST_RECORDS else 1


def _fastavro() -> Any:
    return import_extra("fastavro", "avro", "The avro source")


@contextlib.contextmanager
def _open(file: FileInfo) -> Iterator[IO[bytes]]:
    with open_decompressed(file.path) as stream:
        try:
            yield stream
        except (ShardmillError, SurveyRevised):
            raise
        except Exception as error:
            # Damage shows as an error of almost any type.
            if getattr(error, "errno", None):
                raise
            said = printable(str(error).strip()[:200]) or type(error).__name__
            advice = (
                'Install the extra "avro"' if "install" in said else "Fetch or write the file again"
            )
            raise DataError(
                f"{storage.shown(file.path)}: not an Avro file, or cut off or damaged "
                f"({said}). {advice}."
            ) from None


@functools.lru_cache(8)
def _schema(file: FileInfo) -> dict[str, Any]:
    with _open(file) as stream:
        schema = json.loads(_fastavro().reader(stream).metadata["avro.schema"])
    if not (isinstance(schema, dict) and schema["type"] == "record"):
        raise DataError(
            f"{storage.shown(file.path)}: its rows are no records, so they have no columns. "
            "Write records."
        )
    return schema


def _blocks_of(stream: IO[bytes], partition: FilePartition) -> tuple[int, IO[bytes]]:
    """Where its first block starts, and a file with only its blocks."""
    if not partition.start and partition.stop is None:
        return 0, stream
    _fastavro().reader(stream)
    size = stream.tell()
    stream.seek(0)
    marker = (header := stream.read(size))[-_SYNC_BYTES:]

    def after_marker(place: int) -> int:
        while data := (stream.seek(place), stream.read(1 << 18))[1]:
            if (found := data.find(marker)) >= 0:
                return place + found + _SYNC_BYTES
            place += max(len(data) - _SYNC_BYTES, 1)
        return partition.file.size

    start, stop = after_marker(partition.start), after_marker(partition.stop or partition.file.size)
    stream.seek(start)
    return start, io.BytesIO(header + stream.read(stop - start))


@functools.lru_cache(64)
def _rows_before(file: FileInfo, place: int) -> int:
    with _open(file) as stream:
        blocks = _fastavro().block_reader(stream) if place else ()
        return sum(
            each.num_records
            for each in itertools.takewhile(lambda each: each.offset < place, blocks)
        )


def _types(file: FileInfo, request: Request) -> dict[str, pa.DataType]:
    """A field that has no column type is an error only if it is used."""
    fields, named, types = _schema(file)["fields"], dict[str, Any](), {}
    _fastavro().parse_schema(_schema(file), named)
    whole = named[next(iter(named))]
    for field in whole["fields"] if fields else ():
        try:
            types[field["name"]] = _type_of(field["type"], named, 0)
        except ValueError as error:
            if used_names([field["name"]], request.columns):
                raise DataError(
                    f"{storage.shown(file.path)}: column {quote(field['name'])} {error}. "
                    "List features that do not use it."
                ) from None
    return types


def _type_of(schema: Any, named: dict[str, Any], depth: int) -> pa.DataType:
    if depth > 2 * MAX_NESTING:
        raise ValueError("is recursive, or nests too deeply")
    inner = functools.partial(_type_of, named=named, depth=depth + 1)
    if isinstance(schema, str):
        return _TYPES[schema] if schema in _TYPES else inner(named[schema])
    if isinstance(schema, list):
        kinds = [kind for kind in map(inner, schema) if not pa.types.is_null(kind)]
        if kinds[1:] and not (all(map(is_number, kinds)) or all(map(is_text, kinds))):
            raise ValueError("is a union of types that no one column holds")
        return functools.reduce(common_type, kinds, pa.null())
    if (logical := schema.get("logicalType")) == "decimal":
        return (pa.decimal128 if schema["precision"] <= 38 else pa.decimal256)(
            schema["precision"], schema.get("scale", 0)
        )
    if logical in _LOGICAL_TYPES:
        return _LOGICAL_TYPES[logical]
    if schema["type"] in ("record", "error"):
        return pa.struct([(field["name"], inner(field["type"])) for field in schema["fields"]])
    if schema["type"] == "map":
        return pa.map_(pa.string(), inner(schema["values"]))
    return pa.list_(inner(schema["items"])) if schema["type"] == "array" else inner(schema["type"])


def _column(values: list[Any], kind: pa.DataType) -> pa.Array:
    try:
        return pa.array(values, kind)
    except MISFITS:
        return pa.array(_without_uuids(values), kind)


def _without_uuids(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_uuids(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_uuids, value))
    return str(value) if isinstance(value, uuid.UUID) else value
