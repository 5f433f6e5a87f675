"""The `arrow` source: IPC files and streams, and folders that Hugging Face `datasets` saved."""

import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import pyarrow as pa

from shardmill import storage
from shardmill.chunks import Chunk, Origin
from shardmill.errors import DataError, printable, quote
from shardmill.io_connectors.arrow_columns import chunks_of, logical_types, used_names
from shardmill.io_connectors.columns import ColumnSource, survey_of
from shardmill.io_connectors.files.compression import compression_of, open_decompressed
from shardmill.io_connectors.files.source import FilePartition, sample_files
from shardmill.io_connectors.files.splits import split_named_in
from shardmill.io_connectors.source import Reading, Request, Survey
from shardmill.options import is_split_name
from shardmill.storage import FileInfo

FILE_MAGIC = b"ARROW1"
STATE, DICTIONARY = "state.json", "dataset_dict.json"


class Arrow(ColumnSource):
    """Arrow's IPC files and streams, Feather 2, and folders that Hugging Face `datasets` saved.

    Only the used columns are read, and types are kept as for Parquet. In a saved folder only the
    dataset's own files count, and not the caches of `map`. A saved `DatasetDict` gives its splits.
    """

    name: ClassVar[str] = "arrow"
    suffixes: ClassVar[tuple[str, ...]] = (".arrow", ".arrows", ".feather", ".ipc")

    def partitions(self, base: str) -> list[FilePartition]:
        found: list[FilePartition] = []
        for folder, group in itertools.groupby(
            super().partitions(base), lambda e: os.path.dirname(e.file.path)
        ):
            own = list(group)
            is_whole = not any(
                storage.resolve(path, base) == own[0].file.path for path in self.path
            )
            if is_whole and (saved := _saved_files(folder)) is not None:
                # The folder may also hold the caches of `map`, which repeat the rows.
                parent, name = os.path.split(folder)
                is_one_of_several = own[0].file.folders or self.path[1:]
                is_split = is_one_of_several and storage.is_file(f"{parent}/{DICTIONARY}")
                if not is_split_name(name):
                    name = (
                        split_named_in(name) or "split_" + re.sub(r"[^A-Za-z0-9]", "_", name)[:56]
                    )
                own = [
                    replace(each, note=None, split=name if is_split else None)
                    for each in own
                    if each.file.path in saved
                ]
            found += own
        return found

    def cut(self, file: FileInfo) -> Iterator[FilePartition]:
        """A range of a file's bytes stands for the same share of its batches."""
        if self.partition_count(file.size) > 1 and not compression_of(file.path):
            with _open(file) as reader:
                if isinstance(reader, pa.ipc.RecordBatchFileReader):
                    return self.byte_ranges(file)
        return super().cut(file)

    def survey_files(self, partitions: Sequence[FilePartition], request: Request) -> Survey:
        files = sample_files(partitions) or [each.file for each in partitions[:1]]
        return survey_of(
            (
                (file, logical_types(_schema(file), storage.shown(file.path), request))
                for file in files
            ),
            request,
        )

    def read_file(self, partition: FilePartition, reading: Reading) -> Iterator[Chunk]:
        schema = _schema(file := partition.file)
        self.admit(file, logical_types(schema, storage.shown(file.path), reading.request), reading)
        names = set(used_names(schema.names, reading.schema.names))
        with _open(
            file, [n for n, name in enumerate(schema.names) if name in names] or [0]
        ) as reader:
            batches, first = reader, 0
            if isinstance(reader, pa.ipc.RecordBatchFileReader):
                count = reader.num_record_batches
                first, stop = (
                    count * at // file.size for at in (partition.start, partition.stop or file.size)
                )
                batches = map(reader.get_batch, range(first, stop))
            yield from chunks_of(
                batches,
                reading,
                lambda row: Origin(file.path, row=_rows_before(file, first) + row + 1),
            )


def _saved_files(folder: str) -> set[str] | None:
    """The files of a dataset that `save_to_disk` wrote, if the folder is one."""
    if not storage.is_file(state := f"{folder}/{STATE}"):
        return None
    try:
        paths = {
            f"{folder}/{each['filename']}"
            for each in json.loads(storage.read_bytes(state))["_data_files"]
        }
    except (ValueError, LookupError, TypeError):
        return None
    for name in sorted({os.path.basename(path) for path in paths} - set(storage.names_in(folder))):
        raise DataError(
            f"{storage.shown(state)} names {quote(name)}, which is missing. Save or fetch "
            "the dataset again."
        )
    return paths


def _schema(file: FileInfo) -> pa.Schema:
    with _open(file) as reader:
        return reader.schema


@functools.lru_cache(64)
def _rows_before(file: FileInfo, batch: int) -> int:
    with _open(file, [0]) as reader:
        return sum(len(reader.get_batch(number)) for number in range(batch))


@contextlib.contextmanager
def _open(file: FileInfo, fields: list[int] | None = None) -> Iterator[Any]:
    with open_decompressed(file.path) as stream:
        is_file = stream.read(len(FILE_MAGIC)) == FILE_MAGIC
    with open_decompressed(file.path) as stream:
        try:
            if is_file and not stream.seekable():
                raise DataError(
                    f"{storage.shown(file.path)}: an Arrow file cannot be read in order. "
                    "Decompress it."
                )
            options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
            yield (pa.ipc.open_file if is_file else pa.ipc.open_stream)(stream, options=options)
        except (pa.ArrowException, OSError, MemoryError) as error:
            if getattr(error, "errno", None):
                raise
            raise DataError(
                f"{storage.shown(file.path)}: not an Arrow file or stream, or cut off or damaged "
                f"({printable(str(error).strip()[:200])}). Fetch or write the file again."
            ) from None
