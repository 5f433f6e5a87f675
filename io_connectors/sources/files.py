"""The `files` source: whole files as bytes."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import pyarrow as pa

from shardmill import storage
from shardmill.chunks import Chunk, Origin
from shardmill.io_connectors.columns import ColumnSource, conform, offered_types
from shardmill.io_connectors.files.archives import check_member_size
from shardmill.io_connectors.files.source import FilePartition, path_text
from shardmill.io_connectors.source import Reading, Request, Survey

_TYPES = {"path": pa.string(), "bytes": pa.binary()}


class Files(ColumnSource):
    """One row a file: its `path`, and its `bytes` as they are, even if compressed.

    The path is relative to the recipe, for a file below the recipe's folder.
    """

    name: ClassVar[str] = "files"
    takes_every_file: ClassVar[bool] = True

    def survey_files(self, partitions: Sequence[FilePartition], request: Request) -> Survey:
        return Survey(pa.schema(offered_types(_TYPES, request)))

    def read_file(self, partition: FilePartition, reading: Reading) -> Iterator[Chunk]:
        file = partition.file
        self.require_columns(file, _TYPES, reading)
        columns = {"path": pa.array([path_text(file)], pa.string())}
        if "bytes" in reading.schema.names:
            check_member_size(file.size, file.path)
            columns["bytes"] = pa.array([storage.read_bytes(file.path)], pa.binary())
        yield conform(columns, 1, reading, lambda _: Origin(file.path))
