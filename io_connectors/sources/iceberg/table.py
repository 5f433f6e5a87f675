"""Plans and reads an Iceberg table with PyIceberg, through shardmill's own storage."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
from pyiceberg import expressions
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.io import FileIO, InputFile
from pyiceberg.io.pyarrow import ArrowScan, _read_all_delete_files
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import Table

from shardmill import storage
from shardmill.arrow.hashing import digest
from shardmill.errors import RecipeError
from shardmill.io_connectors.files.tables import Snapshot, TablePartition, file_at, located
from shardmill.io_connectors.source import Condition

_COMPARISONS: dict[str, Any] = {
    "<": expressions.LessThan,
    "<=": expressions.LessThanOrEqual,
    ">": expressions.GreaterThan,
    ">=": expressions.GreaterThanOrEqual,
}


class Details(NamedTuple):
    metadata_file: str
    snapshot: int | None
    task: Any


class _Stream:
    """A file that closes itself, as the library expects."""

    def __init__(self, path: str) -> None:
        self._stack = contextlib.ExitStack()
        self._file = self._stack.enter_context(storage.open_read(path))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> "_Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Input(InputFile):
    def __len__(self) -> int:
        return storage.size_of(self.location) or 0

    def exists(self) -> bool:
        return storage.is_file(self.location)

    def open(self, seekable: bool = True) -> Any:
        return _Stream(self.location)


class _Files(FileIO):
    """The library's own would import whichever class a table's properties name."""

    def __init__(self, written_at: str, root: str) -> None:
        super().__init__()
        self._folders = f"{located(written_at).rstrip('/')}/", f"{root}/"

    def path_of(self, location: str) -> str:
        """A table names its files in full, so a copy of it names those of the original."""
        path, (before, now) = located(location), self._folders
        return storage.resolve(
            now + path.removeprefix(before) if path.startswith(before) else path, now
        )

    def new_input(self, location: str) -> InputFile:
        return _Input(self.path_of(location))

    def new_output(self, location: str) -> Any:
        raise NotImplementedError

    def delete(self, location: Any) -> None:
        raise NotImplementedError


@functools.lru_cache(8)
def _table(metadata_file: str, version: str) -> Any:
    metadata, (root, name) = (
        FromInputFile.table_metadata(_Input(metadata_file)),
        os.path.split(os.path.dirname(metadata_file)),
    )
    files = _Files(metadata.location, root if name == "metadata" else located(metadata.location))
    return Table(("table",), metadata, metadata_file, files, NoopCatalog("none"))


def snapshot_of(
    metadata_file: str,
    number: int | None,
    conditions_on: Callable[[pa.Schema], Iterable[Condition]],
    base: str,
) -> Snapshot:
    table = _table(metadata_file, storage.current_version(metadata_file))
    if number is not None and table.snapshot_by_id(number) is None:
        raise RecipeError(
            "the table has no snapshot with this id. It may have expired.", ("snapshot",)
        )
    scan = table.scan(snapshot_id=number)
    schema, key = scan.projection().as_arrow(), scan.projection().model_dump_json()
    for column, operator, values in conditions_on(schema):
        # The library binds a filter to the current schema, and reads a dot as a step into a struct.
        if "." not in column and table.schema().as_arrow().equals(schema, check_metadata=True):
            scan = scan.filter(
                expressions.In(column, values)
                if operator == "in"
                else _COMPARISONS[operator](column, values[0])
            )
    tasks, partitions = list(scan.plan_files()), []
    # Manifests come newest first.
    for task in reversed(tasks):
        size, deletes = (
            task.file.file_size_in_bytes,
            sorted(
                (each.file_path.rpartition("/")[2], each.record_count) for each in task.delete_files
            ),
        )
        file = file_at(
            table.io.path_of(task.file.file_path), base, size, digest(key, size, deletes)
        )
        task.residual = expressions.AlwaysTrue()
        partitions.append(
            TablePartition(file, size, schema=schema, details=Details(metadata_file, number, task))
        )
    snapshot = scan.snapshot()
    total = int(
        (snapshot and snapshot.summary and snapshot.summary["total-data-files"]) or len(tasks)
    )
    name = f"snapshot {snapshot.snapshot_id}" if snapshot else "no snapshot"
    return Snapshot(
        os.path.dirname(os.path.dirname(metadata_file)),
        name,
        schema,
        partitions,
        max(total - len(tasks), 0),
    )


def batches_of(details: Details, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    table = _table(details.metadata_file, storage.current_version(details.metadata_file))
    whole = table.scan(snapshot_id=details.snapshot).projection()
    # Rows with no column at all would not be counted.
    wanted = [each for each in whole.fields if each.name in names] or whole.fields[:1]
    scan = ArrowScan(table.metadata, table.io, type(whole)(*wanted), expressions.AlwaysTrue())
    # The public method holds a whole file in memory.
    deletes = _read_all_delete_files(table.io, [details.task])
    return scan._record_batches_from_scan_tasks_and_deletes([details.task], deletes)
