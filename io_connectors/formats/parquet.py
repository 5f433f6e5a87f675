"""Parquet files, compressed with Zstandard. The encoded form is the rows themselves."""

import contextlib
import io
from collections.abc import Iterable, Sequence
from typing import Any

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.arrow.arrays import Ints, offsets_of, unpack_bytes, unpack_lists
from shardmill.arrow.types import is_bytes, is_sequence, is_text
from shardmill.errors import DataError, quote
from shardmill.io_connectors.format import DamagedRow, ShardBytes, ShardReader, ShardWriter, Sink
from shardmill.io_connectors.formats.binary import BinarySink
from shardmill.io_connectors.formats.blocks import CACHE, BlockCutter, by_block
from shardmill.io_connectors.formats.column_streams import as_lists, retyped, stream_specs
from shardmill.storage import NewFile

_GROUP_BYTES = 4 << 20
# Each column of a row group has an entry in the footer, however few rows it has.
_LEAST_CHUNK_BYTES = 4 << 10
# Parsed, a footer takes about this many times its stored size.
_FOOTER_GROWTH = 10


class ParquetSink(Sink):
    """Parquet with Zstandard, for the smallest files.

    Pages have checksums. A row group has 4 MiB before compression, or 4 KiB a column if that is
    more, and a random row costs decompressing it. Other readers see tensors as plain lists, times
    in seconds as milliseconds, and `date64` as `date32`. shardmill gives back the schema's types.
    """

    name = "parquet"
    suffix = ".parquet"

    @property
    def random_rows_are_costly(self) -> bool:
        return True

    def uncompressed(self) -> Sink:
        return BinarySink()

    def check(self, schema: pa.Schema) -> None:
        for column in schema:
            stream_specs(pa.schema([column]))

    def encode(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return batch

    def sizes(self, encoded: pa.RecordBatch, schema: pa.Schema) -> Ints:
        return _row_sizes(encoded)

    def decode(
        self, encoded: pa.RecordBatch, schema: pa.Schema, columns: Sequence[str]
    ) -> pa.RecordBatch:
        return encoded.select(columns)

    def writer(self, file: NewFile, schema: pa.Schema, name: str) -> ShardWriter:
        return _ParquetWriter(file, schema)

    def reader(
        self, data: ShardBytes, index: pa.RecordBatch, facts: dict[str, Any], schema: pa.Schema
    ) -> ShardReader:
        return _ParquetReader(data, facts, schema)


def _row_sizes(batch: pa.RecordBatch) -> Ints:
    widths = list(map(_width, batch.schema.types))
    others = (batch.column(number) for number, width in enumerate(widths) if not width)
    return sum(map(_value_sizes, others), np.full(len(batch), sum(filter(None, widths)), np.int64))


def _value_sizes(array: pa.Array) -> Ints:
    """The size of each value before compression."""
    kind = array.type
    if is_text(kind) or is_bytes(kind):
        return np.diff(unpack_bytes(array)[1]) + 4
    if pa.types.is_struct(kind):
        return sum(map(_value_sizes, array.flatten()), np.zeros(len(array), np.int64))
    if not pa.types.is_nested(kind):
        return np.full(len(array), _width(kind) or 1)
    values, offsets = unpack_lists(as_lists(array))
    if width := _width(values.type):
        return np.diff(offsets) * width + 4
    return np.diff(offsets_of(_value_sizes(values))[offsets]) + 4


def _width(kind: pa.DataType) -> int | None:
    is_fixed = pa.types.is_primitive(kind) or pa.types.is_decimal(kind)
    return max(kind.bit_width // 8, 1) if is_fixed and not pa.types.is_null(kind) else None


def _stored_type(kind: pa.DataType) -> pa.DataType:
    """Parquet has no seconds, and Arrow cannot read a null back as a list of fixed size."""
    if pa.types.is_map(kind):
        return pa.map_(_stored_type(kind.key_type), _stored_type(kind.item_type))
    if is_sequence(kind):
        as_list = pa.large_list if pa.types.is_large_list(kind) else pa.list_
        return as_list(_stored_type(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _stored_type(field.type)) for field in kind])
    if pa.types.is_timestamp(kind) and kind.unit == "s":
        return pa.timestamp("ms", kind.tz)
    return {pa.time32("s"): pa.time32("ms"), pa.date64(): pa.date32()}.get(kind, kind)


class _Sections(io.RawIOBase):
    """Checksums each row group and the footer whole. Parquet's own checksums cover only pages."""

    def __init__(self) -> None:
        self.offsets = [0]
        self.checksums: list[int] = []
        self._waiting = bytearray()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._waiting += data
        return len(data)

    def move_to(self, file: NewFile) -> None:
        data, self._waiting = self._waiting, bytearray()
        file.write(memoryview(data))
        self.offsets.append(file.size)
        self.checksums.append(google_crc32c.value(data))


class _ParquetWriter(ShardWriter):
    def __init__(self, file: NewFile, schema: pa.Schema) -> None:
        self._file = file
        self._schema = pa.schema([(column.name, _stored_type(column.type)) for column in schema])
        self._sections = _Sections()
        self._cutter = BlockCutter(max(_GROUP_BYTES, len(schema) * _LEAST_CHUNK_BYTES))
        self._group_rows = [0]
        self._parquet = pq.ParquetWriter(
            self._sections, self._schema, compression="zstd", write_page_checksum=True
        )

    def append(self, encoded: pa.RecordBatch) -> None:
        self._write(self._cutter.add(encoded, _row_sizes(encoded)))

    def finish(self) -> tuple[dict[str, Any], dict[str, Any]]:
        self._write(self._cutter.rest())
        self._parquet.close()
        self._sections.move_to(self._file)
        return {}, {
            "block_rows": self._group_rows,
            "block_offsets": self._sections.offsets,
            "checksums": self._sections.checksums,
        }

    def close(self) -> None:
        with contextlib.suppress(OSError, pa.ArrowException):
            self._parquet.close()

    def _write(self, groups: Iterable[pa.RecordBatch]) -> None:
        for group in groups:
            columns = [_stored(group[column.name], column) for column in self._schema]
            self._parquet.write_batch(pa.record_batch(columns, self._schema), len(group))
            self._sections.move_to(self._file)
            self._group_rows.append(self._group_rows[-1] + len(group))


def _stored(array: pa.Array, column: pa.Field) -> pa.Array:
    try:
        return retyped(array, column.type)
    except pa.ArrowInvalid as error:
        raise DataError(
            f"column {quote(column.name)}: Parquet cannot hold one of its values ({error}). "
            "Choose another output.format."
        ) from None


class _ParquetReader:
    def __init__(self, data: ShardBytes, facts: dict[str, Any], schema: pa.Schema) -> None:
        self._data = data
        self._schema = schema
        self._group_rows = np.array(facts["block_rows"], np.int64)
        self._offsets = facts["block_offsets"]
        self._checksums = facts["checksums"]
        self._token = object()

    def take(self, rows: Ints, columns: Sequence[str]) -> pa.RecordBatch:
        groups = by_block(rows, self._group_rows)
        return pa.concat_batches([self._take_from(n, own, tuple(columns)) for n, own in groups])

    def _take_from(self, group: int, rows: Ints, columns: tuple[str, ...]) -> pa.RecordBatch:
        batch = CACHE.get(
            (self._token, group, columns),
            lambda: self._read(group, columns),
            lambda batch: batch.get_total_buffer_size(),
        )
        return batch.take(rows - self._group_rows[group])

    def _read(self, group: int, columns: tuple[str, ...]) -> pa.RecordBatch:
        footer = CACHE.get(
            self._token, self._footer, lambda footer: footer.serialized_size * _FOOTER_GROWTH
        )
        self._check(group, f"the row group from row {self._group_rows[group]} on")
        file = pq.ParquetFile(self._data.as_file(), metadata=footer, pre_buffer=False)
        # A name with a dot also selects the field of that path in a struct, so pick again after.
        table = file.read_row_group(group, list(columns), use_threads=False)
        return pa.record_batch(
            {n: retyped(table[n].combine_chunks(), self._schema.field(n).type) for n in columns}
        )

    def _footer(self) -> pq.FileMetaData:
        self._check(len(self._checksums) - 1, "the footer")
        return pq.read_metadata(self._data.as_file())

    def _check(self, section: int, what: str) -> None:
        start, end = self._offsets[section : section + 2]
        if google_crc32c.value(self._data.between(start, end)) != self._checksums[section]:
            raise DamagedRow(f"{what} fails its checksum")
