"""The `delta` source. `deltalake` reads the log, and the files are read as any Parquet is."""

import datetime
import json
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from shardmill import storage
from shardmill.arrow.arrays import null_mask, pack_lists, unpack_lists
from shardmill.arrow.conversion import plain_type
from shardmill.arrow.hashing import digest
from shardmill.arrow.types import is_list
from shardmill.chunks import Chunk, Origin
from shardmill.errors import DataError, RecipeError, quote
from shardmill.installation import import_extra
from shardmill.io_connectors.columns import conform
from shardmill.io_connectors.files.tables import (
    Snapshot,
    TablePartition,
    TableSource,
    file_at,
    located,
)
from shardmill.io_connectors.source import Condition, Reading
from shardmill.io_connectors.sources.parquet import (
    Parquet,
    check_row_count,
    open_parquet,
    read_columns,
    rows_before,
    table_at,
)
from shardmill.options import Count

_PHYSICAL_NAME = b"delta.columnMapping.physicalName"
_STATISTICS_STEP = datetime.timedelta(milliseconds=1)


class _Details(NamedTuple):
    constants: Mapping[str, Any]
    """The values of the partition columns, which the file does not hold."""
    deleted: bytes
    """A compressed bit for each row, up to the last one that is deleted."""


class Delta(TableSource):
    """A Delta Lake table at one version, with its partition columns.

    Its `path` is the table's folder.
    """

    name: ClassVar[str] = "delta"
    incidental: ClassVar[tuple[str, ...]] = ("version",)

    version: Count | None = None
    """The table's version. By default the latest."""

    def snapshots(self, base: str) -> Iterator[Snapshot]:
        library = import_extra("deltalake", "delta", "The delta source")
        for path in self.path:
            if table_at(root := storage.resolve(path, base), False) != "delta":
                raise RecipeError(
                    f"{quote(path)} has no _delta_log. Give the table's own folder.", ("path",)
                )
            # The client refuses a plain endpoint, such as MinIO's, unless it is told.
            is_plain = root.startswith("s3:") and os.environ.get("AWS_ENDPOINT_URL", "").startswith(
                "http:"
            )
            with self.reporting(root):
                table = library.DeltaTable(root, None, {"allow_http": "true"} if is_plain else None)
                if self.version is not None:
                    if self.version > (latest := table.version()):
                        raise RecipeError(f"the table's latest version is {latest}.", ("version",))
                    table.load_as_version(self.version)
                snapshot = self._snapshot(table, root, base)
            yield snapshot

    def _snapshot(self, table: Any, root: str, base: str) -> Snapshot:
        schema, files = pa.schema(table.schema().to_arrow()), pa.table(table.get_add_actions())
        if table.metadata().configuration.get("delta.columnMapping.mode") == "id":
            raise DataError(
                f"{storage.shown(root)} maps its columns by id, which cannot be read. "
                "Export its rows to Parquet."
            )
        filters = [own for each in self.conditions_on(schema) for own in _filters(each)]
        wanted = (
            set(map(_key_of, table.file_uris(file_pruning_predicate=filters))) if filters else None
        )
        deleted = (
            _deleted_rows(table)
            if "deletionVectors" in (table.protocol().reader_features or ())
            else {}
        )
        key, logical = (
            digest(json.loads(table.schema().to_json())),
            {_physical(f): f.name for f in schema},
        )
        columns = [
            name for name in ("path", "size_bytes", "partition") if name in files.schema.names
        ]
        files = files.select([*columns, "modification_time"]).sort_by(
            [("modification_time", "ascending"), ("path", "ascending")]
        )
        partitions, skipped = [], 0
        for each in files.to_pylist():
            path = located(unquote(each["path"]))
            path = path if path.startswith("/") or storage.is_url(path) else f"{root}/{path}"
            name = _key_of(path)
            if wanted is not None and name not in wanted:
                skipped += 1
                deleted.pop(name, None)
                continue
            constants = {logical.get(k, k): v for k, v in (each.get("partition") or {}).items()}
            details = _Details(constants, deleted.pop(name, b""))
            file = file_at(
                path, base, each["size_bytes"], digest(key, each["size_bytes"], repr(details))
            )
            parts = Parquet(path=path, partition_size=self.partition_size).cut(file)
            partitions += [
                TablePartition(file, p.size, p.start, p.stop, schema=schema, details=details)
                for p in parts
            ]
        if deleted or (wanted is not None and len(files) - skipped != len(wanted)):
            raise ValueError("its log names files in ways that do not agree")
        return Snapshot(root, f"version {table.version()}", schema, partitions, skipped)

    def read_rows(
        self, partition: TablePartition, names: Sequence[str], reading: Reading
    ) -> Iterator[Chunk]:
        (constants, packed), file = partition.details, partition.file
        fields = list(map(partition.schema.field, names))
        deleted = (
            np.flatnonzero(np.unpackbits(np.frombuffer(zlib.decompress(packed), np.uint8)))
            if packed
            else np.zeros(0, np.int64)
        )
        with open_parquet(file) as parquet:
            first = rows_before(parquet, partition.start)
            stored = [_physical(each) for each in fields if each.name not in constants]
            for count, found in read_columns(parquet, partition, stored):
                gone = deleted[slice(*np.searchsorted(deleted, [first, first + count]))] - first
                rows, columns = np.delete(np.arange(count), gone), {}
                for each in fields:
                    if each.name in constants:
                        columns[each.name] = pa.repeat(
                            pa.scalar(constants[each.name], plain_type(each.type)), len(rows)
                        )
                    elif (column := found.get(_physical(each))) is not None:
                        columns[each.name] = _as_declared(
                            column.take(rows) if len(gone) else column, each.type
                        )

                def locate(row: int, numbers: Any = rows + first + 1) -> Origin:
                    return Origin(file.path, row=int(numbers[row]))

                yield conform(columns, len(rows), reading, locate)
                first += count
            check_row_count(parquet, partition, first)


def _key_of(path: str) -> str:
    """The library escapes a path once, twice or not at all, and follows links."""
    while (plain := unquote(path)) != path:
        path = plain
    return path if storage.is_url(path := located(path)) else os.path.realpath(path)


def _filters(condition: Condition) -> list[tuple[str, str, Any]]:
    column, operator, values = condition
    if not isinstance(values[0], datetime.datetime):
        return [(column, operator, list(values) if operator == "in" else values[0])]
    # The log has times to the millisecond.
    low, high = (
        (column, ">=", min(values) - _STATISTICS_STEP),
        (column, "<=", max(values) + _STATISTICS_STEP),
    )
    return [low, high] if operator == "in" else [low if ">" in operator else high]


def _deleted_rows(table: Any) -> dict[str, bytes]:
    found = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for path, kept in zip(
            batch["filepath"].to_pylist(), batch["selection_vector"], strict=True
        ):
            bits = np.packbits(~kept.values.to_numpy(zero_copy_only=False))
            found[_key_of(path)] = zlib.compress(bits.tobytes())
    return found


def _physical(field: pa.Field) -> str:
    return (field.metadata or {}).get(_PHYSICAL_NAME, field.name.encode()).decode()


def _as_declared(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Gives fields the table's names for them. Spark's old form of timestamp is in UTC."""
    if pa.types.is_struct(kind) and pa.types.is_struct(column.type):
        found = dict(zip(column.type.names, column.flatten(), strict=True))
        children = [
            _as_declared(found.get(_physical(each), pa.nulls(len(column))), each.type)
            for each in kind
        ]
        return pa.StructArray.from_arrays(children, kind.names, mask=column.is_null())
    if pa.types.is_map(kind) and pa.types.is_map(column.type):
        keys, items = (
            _as_declared(column.keys, kind.key_type),
            _as_declared(column.items, kind.item_type),
        )
        return pa.MapArray.from_arrays(column.offsets, keys, items, mask=column.is_null())
    if is_list(kind) and is_list(column.type):
        values, offsets = unpack_lists(column)
        return pack_lists(_as_declared(values, kind.value_type), offsets, null_mask(column))
    if pa.types.is_timestamp(kind) and pa.types.is_timestamp(column.type):
        return column.view(pa.timestamp(column.type.unit, kind.tz))
    return column
