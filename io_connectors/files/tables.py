"""The base of Delta and Iceberg: a snapshot names the files, the schema and the deleted rows."""

import abc
import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pyarrow as pa
from pydantic import PrivateAttr

from shardmill import storage
from shardmill.arrow.conversion import convert, plain_type
from shardmill.arrow.types import is_text
from shardmill.chunks import Chunk
from shardmill.errors import DataError, RecipeError, ShardmillError, quote
from shardmill.io_connectors.arrow_columns import logical_types, used_names
from shardmill.io_connectors.columns import ColumnSource, survey_of
from shardmill.io_connectors.files.source import FilePartition
from shardmill.io_connectors.source import Condition, Reading, Request, Survey
from shardmill.storage import FileInfo
from shardmill.units import count_of


@dataclass(frozen=True, slots=True)
class TablePartition(FilePartition):
    """The version of its file covers the schema and the deleted rows."""

    has_stored_version = False

    schema: pa.Schema = field(default=None, compare=False)
    details: Any = field(default=None, compare=False)
    """What the format needs in order to read it. None is for a table with no files."""


@dataclass(frozen=True)
class Snapshot:
    root: str
    name: str
    schema: pa.Schema
    partitions: Sequence[TablePartition]
    """The oldest first, so that new files move no rows."""
    files_skipped: int


class TableSource(ColumnSource):
    _conditions: Sequence[Condition] = PrivateAttr(())

    @abc.abstractmethod
    def snapshots(self, base: str) -> Iterator[Snapshot]:
        """One for each table."""

    @abc.abstractmethod
    def read_rows(
        self, partition: TablePartition, names: Sequence[str], reading: Reading
    ) -> Iterator[Chunk]:
        """`names` are the table's columns that are needed."""

    def narrowed(self, conditions: Sequence[Condition]) -> Self:
        narrow = self.model_copy()
        narrow._conditions = conditions
        return narrow

    def conditions_on(self, schema: pa.Schema) -> Iterator[Condition]:
        """Those that are safe to skip files by, with values of their columns' types."""
        for each in (own for own in self._conditions if own.column in schema.names and own.values):
            kind = plain_type(schema.field(each.column).type)
            is_spelt = is_text(kind) or pa.types.is_date(kind) or pa.types.is_timestamp(kind)
            # The statistics of floats leave out NaN, and empty text is a null partition.
            wanted = int if pa.types.is_integer(kind) else str if is_spelt else None
            if all(type(value) is wanted and value != "" for value in each.values):
                values, lost = convert(pa.array(map(str, each.values)), kind)
                if not lost.any():
                    yield each._replace(values=tuple(values.to_pylist()))

    def partitions(self, base: str) -> list[FilePartition]:
        found: list[FilePartition] = []
        notes = []
        for each in self.snapshots(base):
            empty = TablePartition(
                file_at(each.root, base, 0, str(each.schema)), 0, schema=each.schema
            )
            found += each.partitions or [empty]
            skipped = f", less {count_of(each.files_skipped, 'file')} that the filters rule out"
            notes.append(
                f"{each.name} of {storage.shown(each.root)}{skipped * bool(each.files_skipped)}"
            )
        return [replace(each, note="; ".join(notes)) for each in found]

    def cut(self, file: FileInfo) -> Iterator[FilePartition]:
        raise RecipeError(
            f"a {self.name} table cannot be watched. Build again, which reads its new files."
        )

    def confirm(self, partition: FilePartition) -> None:
        """A table never changes a file."""

    def survey_files(self, partitions: Sequence[FilePartition], request: Request) -> Survey:
        distinct = {
            id(each.schema): each for each in partitions if isinstance(each, TablePartition)
        }
        found = (
            (e.file, logical_types(e.schema, storage.shown(e.file.path), request))
            for e in distinct.values()
        )
        return survey_of(found, request)

    def read_file(self, partition: FilePartition, reading: Reading) -> Iterator[Chunk]:
        assert isinstance(partition, TablePartition)
        file, schema = partition.file, partition.schema
        self.admit(file, logical_types(schema, storage.shown(file.path), reading.request), reading)
        if partition.details is not None:
            yield from self.read_rows(
                partition, used_names(schema.names, reading.schema.names), reading
            )

    @contextlib.contextmanager
    def reporting(self, place: str) -> Iterator[None]:
        """The libraries raise errors of many types."""
        try:
            yield
        except ShardmillError:
            raise
        except Exception as error:
            said = quote(" ".join(str(error).split()), 300)
            raise DataError(
                f"{storage.shown(place)}: cannot be read as a part of the {self.name} table "
                f"({said}). "
                "Check that the table is whole, or export its rows to Parquet."
            ) from None


def file_at(path: str, base: str, size: int, version: str) -> FileInfo:
    return FileInfo(path, path.removeprefix(f"{base}/"), size, version)


def located(uri: str) -> str:
    """A table's way to spell a place, as a recipe would."""
    return re.sub(r"^file:(//)?", "", re.sub(r"^s3[an]://", "s3://", uri))
