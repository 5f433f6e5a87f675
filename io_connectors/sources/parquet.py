"""The `parquet` source, which reads by row group and refuses Delta, Iceberg and Hudi tables."""

import base64
import contextlib
import io
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import pyarrow as pa

from shardmill import storage
from shardmill.arrow.conversion import convert
from shardmill.arrow.types import is_sequence, schema_from_text
from shardmill.chunks import Chunk, Origin
from shardmill.errors import DataError, RecipeError, StorageError, printable
from shardmill.io_connectors.arrow_columns import (
    is_tensor,
    logical_types,
    logical_values,
    plain_values,
)
from shardmill.io_connectors.columns import (
    ColumnSource,
    Types,
    conform,
    offered_types,
    revise,
    splits,
    types_of,
    widened,
)
from shardmill.io_connectors.files.source import FilePartition, sample_files
from shardmill.io_connectors.source import Reading, Request, Survey, SurveyRevised
from shardmill.limits import batch_bytes
from shardmill.storage import FileInfo

_LOGS = {"_delta_log": "delta", ".hoodie": "hudi"}
_TABLES = {"delta": "a Delta Lake", "iceberg": "an Iceberg", "hudi": "a Hudi"}
# Each folder costs a bucket some requests, and a table's own folder lies near the top.
_MOST_REMOTE_FOLDERS = 16

_FIRST_BATCH_ROWS = 64
_MOST_BATCH_ROWS = 1 << 18
_BATCH_GROWTH = 16
_GUESSED = "guessed"
_UNSUPPORTED = re.compile("not (supported|implemented)|encrypted|all lists to be of size")

_STORED_SCHEMA = b"ARROW:schema"


def refuse_tables(files: Sequence[FileInfo]) -> None:
    """Refuses files of a table format.

    It checks every parent folder, as a glob may start inside.
    """
    folders: set[str] = set()
    for file in files:
        folder = os.path.dirname(file.path)
        while folder not in folders and os.path.basename(folder) and "/" in folder:
            folders.add(folder)
            folder = os.path.dirname(folder)
    roots = sorted((each for each in folders if "=" not in os.path.basename(each)), key=_depth)
    for folder in roots[: _MOST_REMOTE_FOLDERS if storage.is_url(files[0].path) else None]:
        # A reader may be allowed to list its own folder and none above that.
        with contextlib.suppress(StorageError):
            if kind := table_at(folder, f"{folder}/data" in folders):
                advice = (
                    f"Read it with the source {kind}"
                    if kind != "hudi"
                    else "Export its rows to plain Parquet, and read that"
                )
                raise RecipeError(
                    f"{storage.shown(folder)} is {_TABLES[kind]} table, whose files also "
                    f"hold deleted rows and old versions of rows. {advice}."
                )


def _depth(folder: str) -> tuple[int, str]:
    return folder.count("/"), folder


def table_at(folder: str, has_data_folder: bool = True) -> str | None:
    """The name of the table format, if it is the folder of a table."""
    names = storage.names_in(f"{folder}/metadata") if has_data_folder else ()
    if any(".metadata.json" in name for name in names):
        return "iceberg"
    return next((kind for log, kind in _LOGS.items() if storage.is_folder(f"{folder}/{log}")), None)


class Parquet(ColumnSource):
    """Parquet files. Only the used columns are read.

    Page checksums are checked where the file has them. Types are kept, nested ones and nulls
    included. Dictionary, view and extension types become their plain equivalents. A file with no
    rows, or a column with only nulls, has no say in a type that other files have values for.

    A pandas `Period` becomes the timestamp at which it starts. A tensor that is stored with two
    axes swapped is put back in order. Any other permutation is refused, because Arrow's writer and
    reader disagree on what it means. The `INT96` timestamps that Spark writes are read as
    nanoseconds, so a date outside 1677 to 2262 stops the run. Declare the column as `timestamp` to
    read it in microseconds.

    A folder or a glob in a Delta Lake, Iceberg or Hudi table is refused, because its files also
    hold deleted rows. Use the sources `delta` and `iceberg`, and export a Hudi table to plain
    Parquet.
    """

    name: ClassVar[str] = "parquet"
    suffixes: ClassVar[tuple[str, ...]] = (".parquet", ".parq", ".pq")

    def cut(self, file: FileInfo) -> Iterator[FilePartition]:
        """A partition's `start` and `stop` count row groups."""
        if self.partition_count(file.size) == 1:
            yield FilePartition(file, file.size)
            return
        with open_parquet(file) as parquet:
            groups = range(parquet.num_row_groups)
            sizes = [parquet.metadata.row_group(group).total_byte_size for group in groups]
        count = max(min(self.partition_count(sum(sizes)), len(sizes)), 1)
        for index in range(count):
            start, stop = len(sizes) * index // count, len(sizes) * (index + 1) // count
            yield FilePartition(file, sum(sizes[start:stop]), start, stop)

    def check_listing(self, files: Sequence[FileInfo]) -> None:
        refuse_tables(files)

    def survey_files(self, partitions: Sequence[FilePartition], request: Request) -> Survey:
        sampled = sample_files(partitions) or [partitions[0].file]
        found = [each for file in sampled if (each := _with_rows(file, request))]
        rest = (_with_rows(part.file, request) for part in partitions if not part.start)
        if not (found := found or list(itertools.islice(filter(None, rest), 1))):
            with open_parquet(sampled[0]) as parquet:
                types = _types(parquet, sampled[0], request)
            found = [(sampled[0], types, list(types))]
        survey = Survey(pa.schema([]))
        for each in found:
            survey = _admitted(survey, *each, request)
        return survey

    def read_file(self, partition: FilePartition, reading: Reading) -> Iterator[Chunk]:
        file, request, known = partition.file, reading.request, reading.survey
        with open_parquet(file) as parquet:
            row = rows_before(parquet, partition.start)
            if not rows_before(parquet, None):
                check_row_count(parquet, partition, row)
                return
            types, surveyed = _types(parquet, file, request), types_of(known.schema)
            guessed = _guessed(known)
            unsure = [n for n, kind in types.items() if n in guessed or kind != surveyed.get(n)]
            if unsure:
                empty = _without_values(parquet, file, unsure, request)
                survey = _admitted(known, file, types, empty, request)
                if not guessed <= _guessed(survey):
                    raise SurveyRevised(survey)
                revise(reading, survey)
            self.require_columns(file, offered_types(types, request), reading)
            for count, columns in read_columns(parquet, partition, reading.schema.names):

                def locate(index: int, first: int = row + 1) -> Origin:
                    return Origin(file.path, row=first + index)

                yield conform(columns, count, reading, locate)
                row += count
            check_row_count(parquet, partition, row)

    def merge_file_surveys(self, a: Survey, b: Survey) -> Survey:
        ours, theirs = (set(each.schema.names) - _guessed(each) for each in (a, b))
        # Of two guesses the first stays.
        a, b = _forgetting(a, theirs), _forgetting(b, set(a.schema.names))
        merged = super().merge_file_surveys(a, b)
        return _with_guessed(merged, set(merged.schema.names) - ours - theirs)


def _guessed(survey: Survey) -> set[str]:
    """The columns that have shown only nulls, whose types are a writer's guess.

    Such a type stands until a file has values.
    """
    return set(survey.details.get(_GUESSED, ()))


def _with_guessed(survey: Survey, names: set[str]) -> Survey:
    return replace(survey, details={_GUESSED: sorted(names)} if names else {})


def _forgetting(survey: Survey, names: set[str]) -> Survey:
    """Resets the guessed types of some columns to null."""
    names = names & _guessed(survey)
    fields = [each.with_type(pa.null()) if each.name in names else each for each in survey.schema]
    return replace(survey, schema=pa.schema(fields)) if names else survey


def _admitted(
    survey: Survey, file: FileInfo, types: Types, empty: Sequence[str], request: Request
) -> Survey:
    """Widens a survey for a file. Its `empty` columns set a type only where none is known."""
    offered, known = offered_types(types, request), set(survey.schema.names)
    empty_names = set(empty)
    used = offered.keys() if request.columns is None else set(request.columns)
    paths = offered.keys() - types.keys()
    silent = empty_names | {path for path in paths if dict(splits(path)).keys() & empty_names}
    unheard = silent & known
    shown = (offered.keys() - silent) & used
    told = {name: kind for name, kind in offered.items() if name not in unheard}
    wider = widened(_forgetting(survey, shown), told, request, file)
    guessed = (_guessed(survey) - shown) | (silent - known)
    return wider if guessed == _guessed(survey) else _with_guessed(wider, guessed)


def _with_rows(file: FileInfo, request: Request) -> tuple[FileInfo, Types, list[str]] | None:
    """A file's types and its columns with no values, or None if it has no rows."""
    with open_parquet(file) as parquet:
        if not rows_before(parquet, None):
            return None
        types = _types(parquet, file, request)
        return file, types, _without_values(parquet, file, list(types), request)


def _without_values(
    parquet: Any, file: FileInfo, names: Sequence[str], request: Request
) -> list[str]:
    """Those of some columns that are used, and hold only nulls and empty lists."""
    leaves: dict[str, list[int]] = {name: [] for name in names}
    paths = parquet.reader.column_paths
    used = names if request.columns is None else request.columns
    for leaf in _leaves(parquet, parquet.schema_arrow, used):
        leaves.get(paths[leaf][0], []).append(leaf)
    return [
        name for name, own in leaves.items() if own and not _has_values(parquet, file, name, own)
    ]


def _has_values(parquet: Any, file: FileInfo, name: str, leaves: list[int]) -> bool:
    for group in range(parquet.num_row_groups):
        chunks = [parquet.metadata.row_group(group).column(leaf) for leaf in leaves]
        if all(chunk.is_stats_set and chunk.statistics.has_null_count for chunk in chunks):
            found = any(chunk.statistics.null_count < chunk.num_values for chunk in chunks)
        else:
            batches = read_columns(parquet, FilePartition(file, 0, group, group + 1), [name])
            found = any(columns[name].null_count < count for count, columns in batches)
        if found:
            return True
    return False


def check_row_count(parquet: Any, partition: FilePartition, found: int) -> None:
    """Checks the row count, since Arrow silently stops at a column or row group that is short."""
    promised = rows_before(parquet, partition.stop)
    if partition.stop in (None, parquet.num_row_groups):
        # Some writers leave the file's own count at 0.
        promised = max(promised, parquet.metadata.num_rows)
    if found != promised:
        raise pa.ArrowInvalid(f"found {found:,} rows where the footer has {promised:,}")


def rows_before(parquet: Any, group: int | None) -> int:
    groups = range(parquet.num_row_groups)[:group]
    return sum(parquet.metadata.row_group(index).num_rows for index in groups)


@contextlib.contextmanager
def open_parquet(file: FileInfo, int96_unit: str = "ns", footer: Any = None) -> Iterator[Any]:
    from pyarrow import parquet

    with storage.open_read(file.path) as stream:
        try:
            yield parquet.ParquetFile(
                stream,
                metadata=footer,
                buffer_size=1 << 18,
                pre_buffer=False,
                coerce_int96_timestamp_unit=int96_unit,
                page_checksum_verification=True,
            )
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if getattr(error, "errno", None):
                raise
            place, said = storage.shown(file.path), printable(str(error).strip()[:200])
            if isinstance(error, NotImplementedError) or _UNSUPPORTED.search(said):
                raise DataError(
                    f"{place}: Arrow cannot read this kind of Parquet file ({said}). Write it "
                    "again with the usual settings."
                ) from error
            raise DataError(
                f"{place}: not a Parquet file, or cut off or damaged ({said}). Fetch or write the "
                "file again."
            ) from error


def _types(parquet: Any, file: FileInfo, request: Request) -> dict[str, pa.DataType]:
    return logical_types(parquet.schema_arrow, storage.shown(file.path), request)


def _leaves(parquet: Any, schema: pa.Schema, names: Sequence[str]) -> list[int]:
    """The stored columns that hold the named ones."""
    whole, own = set(names), set(schema.names)
    parents = {key for name in whole - own for key, _ in splits(name)}
    return [
        index
        for index, path in enumerate(parquet.reader.column_paths)
        if path[0] in whole or (path[0] in parents and _on_a_path(path, whole))
    ]


def _on_a_path(path: list[str], names: set[str]) -> bool:
    """Whether a leaf may lie on a requested path.

    Writers give list levels various names, so this may also accept a leaf that is not needed.
    """
    stored = ".".join(path).split(".")
    for name in names:
        remaining = iter(stored)
        if all(key in remaining for key in name.split(".")):
            return True
    return False


def read_columns(
    parquet: Any, partition: FilePartition, names: Sequence[str]
) -> Iterator[tuple[int, dict[str, pa.Array]]]:
    """Reads batches, each sized by the last, since stored sizes say little of repeated values."""
    schema = parquet.schema_arrow
    leaves = _leaves(parquet, schema, names)
    if not (groups := range(parquet.num_row_groups)[partition.start : partition.stop]):
        return
    fields = {field.name: field for field in schema}
    with contextlib.ExitStack() as stack:
        if footer := footer_with_plain_lists(parquet.metadata, schema):
            parquet = stack.enter_context(open_parquet(partition.file, footer=footer))
        readers = [(parquet.reader, leaves)]
        if again := _int96_leaves(parquet, leaves):
            readers.append(
                (stack.enter_context(open_parquet(partition.file, "us", footer)).reader, again)
            )
        streams = [
            each.iter_batches(_FIRST_BATCH_ROWS, groups, own, False) for each, own in readers
        ]
        for batch, *in_microseconds in zip(*streams, strict=False):
            columns = {
                name: logical_values(plain_values(array), fields[name])
                for name, array in zip(batch.schema.names, batch.columns, strict=True)
            }
            for coarse in in_microseconds:
                columns |= _beyond_nanoseconds(coarse, columns)
            yield batch.num_rows, columns
            size = sum(array.get_total_buffer_size() for array in columns.values())
            growth = min(batch_bytes(batch.num_columns) / max(size, 1), _BATCH_GROWTH)
            for reader, _ in readers:
                reader.set_batch_size(min(int(batch.num_rows * growth), _MOST_BATCH_ROWS) or 1)


def _int96_leaves(parquet: Any, leaves: list[int]) -> list[int]:
    """The leaves of the columns that hold the old form of timestamp, which Spark writes."""
    paths, schema = parquet.reader.column_paths, parquet.schema
    names = {paths[leaf][0] for leaf in leaves if schema.column(leaf).physical_type == "INT96"}
    return [leaf for leaf in leaves if paths[leaf][0] in names]


def _beyond_nanoseconds(coarse: pa.RecordBatch, fine: dict[str, pa.Array]) -> dict[str, pa.Array]:
    """The columns with a moment outside the years 1677 to 2262, where nanoseconds wrap around."""
    columns = zip(coarse.schema.names, map(plain_values, coarse.columns), strict=True)
    return {name: array for name, array in columns if convert(array, fine[name].type)[1].any()}


def footer_with_plain_lists(footer: Any, schema: pa.Schema) -> Any:
    """A footer in which no list has a fixed size, or None if the file's own is such.

    Arrow writes a null among fixed-size lists, and then cannot read it. It has no option to
    override the schema that the footer holds, so that is replaced in a copy of the footer.
    """
    if not any(is_tensor(kind) or _with_plain_lists(kind) != kind for kind in schema.types):
        return None
    from pyarrow.parquet import read_metadata

    stored = footer.metadata[_STORED_SCHEMA]
    fields = [
        each.with_type(
            _with_plain_lists(each.type.storage_type if is_tensor(each.type) else each.type)
        )
        for each in schema_from_text(stored.decode())
    ]
    plain = base64.b64encode(pa.schema(fields).serialize().to_pybytes())
    footer.write_metadata_file(file := io.BytesIO())
    thrift = file.getvalue()[4:-8].replace(_thrift_string(stored), _thrift_string(plain))
    return read_metadata(io.BytesIO(b"PAR1" + thrift + len(thrift).to_bytes(4, "little") + b"PAR1"))


def _thrift_string(text: bytes) -> bytes:
    size, varint = len(text), bytearray()
    while size > 0x7F:
        varint.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*varint, size]) + text


def _with_plain_lists(kind: pa.DataType) -> pa.DataType:
    if is_sequence(kind):
        inner = kind.value_field.with_type(_with_plain_lists(kind.value_type))
        return pa.large_list(inner) if pa.types.is_large_list(kind) else pa.list_(inner)
    if pa.types.is_struct(kind):
        return pa.struct([each.with_type(_with_plain_lists(each.type)) for each in kind])
    return kind
