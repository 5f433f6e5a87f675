"""`index`: makes a dataset of files that another program wrote, where they lie."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa
from pydantic import TypeAdapter, ValidationError

from shardmill import storage
from shardmill.chunks import Counts
from shardmill.dataset import foreign, writer
from shardmill.dataset.folder import INDEXES, INTERNAL, MANIFEST, DatasetFolder
from shardmill.dataset.manifest import Manifest, Receipt, Shard, StoredFile
from shardmill.dataset.staged import stage
from shardmill.dataset.writer import DatasetWriter
from shardmill.errors import DataError, UsageError
from shardmill.io_connectors.files.source import left_out_note
from shardmill.io_connectors.files.splits import split_named_in
from shardmill.io_connectors.format import SINKS
from shardmill.io_connectors.savers.binary import count_samples, number_dtype, sample_bytes
from shardmill.io_connectors.savers.saver import PathLike
from shardmill.io_connectors.source import TRAIN
from shardmill.io_connectors.sources.tfrecord import is_plain
from shardmill.options import SplitName
from shardmill.pipelines.derived import claimed
from shardmill.pipelines.result import BuildResult
from shardmill.storage import FileInfo, shown

Patterns = str | Sequence[str]
Indexer = Callable[[str], tuple[int, bytes]]

_SUFFIXES = {"binary": (".bin",), "tfrecord": (".tfrecord", ".tfrecords", ".tfrec")}


def index(
    folder: PathLike,
    files: Patterns | Mapping[str, Patterns] | None = None,
    *,
    dtype: Any = None,
    length_per_sample: int | None = None,
    column: str = "tokens",
    overwrite: bool = False,
) -> BuildResult:
    """Lets `shardmill.open` read TFRecord or `.bin` files. It never changes, moves or deletes them.

    Args:
      folder: Holds the files, and gets `manifest.json` and `_shardmill/`.
      files: Names or globs within the folder, or a dict of them by split. By default all files,
        each in the split that its name or its folder's names, or else in train.
      dtype: With `length_per_sample`, says that the files are arrays with no header.
      length_per_sample: How many values make a row.
      column: The name of those values' column.
      overwrite: Replaces an earlier index.
    """
    started, place = time.monotonic(), DatasetFolder.at(folder)
    name = "tfrecord" if dtype is None and length_per_sample is None else "binary"
    given = files if isinstance(files, Mapping) else {TRAIN: files or "."}
    by_split = _list_files(place, given, name)
    if files is None:
        by_split = _by_named_split(by_split[TRAIN])
    _refuse_built_dataset(place, overwrite)
    listed = [(split, file) for split, own in by_split.items() for file in own if file.size]
    if not listed:
        raise DataError(f"{place}: the files are empty. Check that they were written whole.")
    if name == "binary":
        schema, indexer = _arrays([file for _, file in listed], dtype, length_per_sample, column)
    else:
        schema, indexer = _records([file for _, file in listed])
    with claimed([place], overwrite) as (place,):
        shards = tuple(_shard(place, n, *each, indexer) for n, each in enumerate(listed))
        rows = sum(shard.rows for shard in shards)
        receipts = [Receipt(shards=shards, counts=Counts(read=rows, written=rows))]
        dataset = DatasetWriter(place, SINKS.parse(name), schema, list(by_split))
        dataset.commit(receipts, Manifest(), in_place=True)
        others = (
            storage.list_files(".", place.root, _SUFFIXES[name]).left_out if files is None else []
        )
        notes = [left_out_note(others, name)] if others else []
        return BuildResult.of(place, True, True, rows, time.monotonic() - started, detected=notes)


def _list_files(
    folder: DatasetFolder, splits: Mapping[str, Patterns], format: str
) -> dict[str, list[FileInfo]]:
    if not storage.is_folder(folder.root):
        raise UsageError(f"{folder} is not a folder. Give the folder that holds the files.")
    found, owners = {}, dict[str, str]()
    for split, patterns in splits.items():
        _check_split_name(split)
        matches = {
            file.path: file
            for pattern in ([patterns] if isinstance(patterns, str | os.PathLike) else patterns)
            for file in storage.find_files(os.fspath(pattern), folder.root, _SUFFIXES[format])
            if file.name != MANIFEST and not file.name.startswith(f"{INTERNAL}/")
        }
        found[split] = list(matches.values())
        for file in found[split]:
            _check_place(folder, file)
            if owners.setdefault(file.path, split) != split:
                raise UsageError(
                    f"{shown(file.path)} is in both {owners[file.path]} and {split}. "
                    "Make the globs narrower."
                )
    return found


def _by_named_split(files: Sequence[FileInfo]) -> dict[str, list[FileInfo]]:
    found: dict[str, list[FileInfo]] = {}
    for file in files:
        found.setdefault(split_named_in(file.name) or TRAIN, []).append(file)
    return dict(sorted(found.items(), key=lambda each: each[0] != TRAIN))


def _check_split_name(split: str) -> None:
    try:
        TypeAdapter(SplitName).validate_python(split)
    except ValidationError as error:
        raise UsageError(error.errors()[0]["msg"].removeprefix("Value error, ") + ".") from None


def _check_place(folder: DatasetFolder, file: FileInfo) -> None:
    if os.path.isabs(file.name) or not storage.lies_inside(file.path, folder.root):
        raise UsageError(
            f"{shown(file.path)} lies or leads outside {folder}, and a dataset's files may not. "
            "Index a folder that holds all the files themselves."
        )
    if "\\" in file.name or not file.name.isprintable():
        raise UsageError(
            f"{shown(file.path)}: a manifest cannot name a file with a backslash or an "
            "unprintable character. Rename it."
        )


def _refuse_built_dataset(folder: DatasetFolder, overwrite: bool) -> None:
    """A commit there would retire the shards that shardmill wrote, and its transform."""
    writer.refuse_foreign_files(folder)
    earlier = writer.earlier_manifest(folder, overwrite)
    if earlier and not (earlier.contents and earlier.contents.in_place):
        raise UsageError(f"{folder} holds a dataset that shardmill built. Open it as it is.")


def _arrays(
    files: Sequence[FileInfo], dtype: Any, length: int | None, column: str
) -> tuple[pa.Schema, Indexer]:
    size, dtype = sample_bytes(dtype, length), number_dtype(dtype)
    rows, values = {f.path: count_samples(f.path, size) for f in files}, size // dtype.itemsize

    def indexer(path: str) -> tuple[int, bytes]:
        return rows[path], foreign.index_of_array(path, rows[path], column, dtype, values)

    return pa.schema({column: pa.list_(pa.from_numpy_dtype(dtype), values)}), indexer


def _records(files: Sequence[FileInfo]) -> tuple[pa.Schema, Indexer]:
    for file in files:
        if not is_plain(file):
            raise DataError(
                f"{shown(file.path)}: not a plain TFRecord file. If it is compressed, its rows "
                "cannot be read at random, so build a dataset with the tfrecord source. For a .bin "
                "file, give its dtype and length per sample. Otherwise leave it out of the files."
            )
    if not (schema := foreign.schema_of_records(file.path for file in files)):
        raise DataError(
            f"{shown(files[0].path)}: the records have no features. Only files of "
            "Examples or SequenceExamples can be indexed."
        )
    return schema, lambda path: foreign.index_of_records(path, schema)


def _shard(
    folder: DatasetFolder, number: int, split: str, file: FileInfo, indexer: Indexer
) -> Shard:
    try:
        rows, data = indexer(file.path)
        checksum = storage.checksum_of(file.path)
    finally:
        # A file that is being rewritten shows all kinds of faults, none of them the cause.
        if storage.current_version(file.path) != file.version:
            raise DataError(
                f"{shown(file.path)}: the file changed while it was indexed. "
                "Run again when nothing is writing to it."
            )
    return Shard(
        split=split,
        rows=rows,
        data=StoredFile(path=file.name, size=file.size, sha256=checksum),
        index=stage(folder, INDEXES, f"{number:05d}", ".arrow", data),
    )
