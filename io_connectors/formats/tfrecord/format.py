"""TFRecord files of `tf.train.Example` or `tf.train.SequenceExample`."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Ints, unpack_bytes
from shardmill.io_connectors.format import DamagedRow, ShardBytes, ShardReader, ShardWriter, Sink
from shardmill.io_connectors.formats.blocks import (
    CACHE,
    BlockCutter,
    MappedBytes,
    by_block,
    ends_of,
    gather_rows,
    require_intact,
    row_bounds,
)
from shardmill.io_connectors.formats.tfrecord import examples, framing
from shardmill.io_connectors.formats.tfrecord.protobuf import ProtoCursor
from shardmill.storage import NewFile

_BLOCK_BYTES = 64 << 10
_GZIP = 16 + zlib.MAX_WBITS
_GZIP_LEVEL = 4


class RecordSink(Sink):
    """The encoded form is the column `record`, with each record framed."""

    suffix = ".tfrecord"

    compression: Literal["none", "gzip"] = "none"
    """With `gzip`, every 64 KiB of records is a gzip member of its own. Other readers see one
    stream, and shardmill seeks to a member through the index.
    """

    @property
    def random_rows_are_costly(self) -> bool:
        return self.compression == "gzip"

    def uncompressed(self) -> Sink:
        return type(self)()

    def file_suffix(self) -> str:
        return self.suffix + (".gz" if self.compression == "gzip" else "")

    def reading_options(self) -> dict[str, Any]:
        return {"compression_type": "GZIP" if self.compression == "gzip" else ""}

    def sizes(self, encoded: pa.RecordBatch, schema: pa.Schema) -> Ints:
        return _sizes(encoded)

    def writer(self, file: NewFile, schema: pa.Schema, name: str) -> ShardWriter:
        return _GzipWriter(file) if self.compression == "gzip" else _RecordWriter(file)

    def reader(
        self, data: ShardBytes, index: pa.RecordBatch, facts: dict[str, Any], schema: pa.Schema
    ) -> ShardReader:
        ends = index["end"].to_numpy()
        return (
            _GzipReader(data, ends, facts)
            if self.compression == "gzip"
            else _RecordReader(data, ends)
        )


def as_encoded(records: pa.Array) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([records], ["record"])


def _sizes(encoded: pa.RecordBatch) -> Ints:
    return np.diff(unpack_bytes(encoded["record"])[1])


class _RecordWriter(ShardWriter):
    def __init__(self, file: NewFile) -> None:
        self._file = file
        self._sizes: list[Ints] = []

    def append(self, encoded: pa.RecordBatch) -> None:
        self._file.write(unpack_bytes(encoded["record"])[0].data)
        self._sizes.append(_sizes(encoded))

    def finish(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {"end": ends_of(self._sizes)}, {}


class _GzipWriter(ShardWriter):
    """A gzip member for each block. To any other reader they are one stream."""

    def __init__(self, file: NewFile) -> None:
        self._file = file
        self._cutter = BlockCutter(_BLOCK_BYTES)
        self._sizes: list[Ints] = []
        self._block_rows, self._block_offsets = [0], [0]

    def append(self, encoded: pa.RecordBatch) -> None:
        self._sizes.append(_sizes(encoded))
        self._write(self._cutter.add(encoded, self._sizes[-1]))

    def finish(self) -> tuple[dict[str, Any], dict[str, Any]]:
        self._write(self._cutter.rest())
        facts = {"block_rows": self._block_rows, "block_offsets": self._block_offsets}
        return {"end": ends_of(self._sizes)}, facts

    def _write(self, blocks: Iterable[pa.RecordBatch]) -> None:
        for block in blocks:
            data = unpack_bytes(block["record"])[0].data
            self._file.write(zlib.compress(data, _GZIP_LEVEL, _GZIP))
            self._block_rows.append(self._block_rows[-1] + len(block))
            self._block_offsets.append(self._file.size)


class _RecordReader:
    def __init__(self, data: ShardBytes, ends: Ints) -> None:
        self._data = data
        self._ends = ends

    def take(self, rows: Ints, columns: Sequence[str]) -> pa.RecordBatch:
        return _checked(gather_rows(self._data, *row_bounds(self._ends, rows), rows), rows)


class _GzipReader:
    def __init__(self, data: ShardBytes, ends: Ints, facts: dict[str, Any]) -> None:
        self._data = data
        self._ends = ends
        self._block_rows = np.array(facts["block_rows"], np.int64)
        self._block_offsets = np.array(facts["block_offsets"], np.int64)
        self._token = object()

    def take(self, rows: Ints, columns: Sequence[str]) -> pa.RecordBatch:
        parts = [self._take_from(block, own) for block, own in by_block(rows, self._block_rows)]
        return _checked(pa.concat_arrays(parts), rows)

    def _take_from(self, block: int, rows: Ints) -> pa.Array:
        first, stop = self._block_rows[block : block + 2]
        start = self._ends[first - 1] if first else 0
        size = int(self._ends[stop - 1] - start)
        data = CACHE.get((self._token, block), lambda: self._inflate(block, size), len)
        starts, ends = row_bounds(self._ends, rows)
        return gather_rows(MappedBytes(data), starts - start, ends - start, rows)

    def _inflate(self, block: int, size: int) -> pa.Buffer:
        start, end = self._block_offsets[block : block + 2].tolist()
        try:
            return pa.decompress(self._data.between(start, end), size, "gzip")
        except (OSError, pa.ArrowException):
            row = self._block_rows[block]
            raise DamagedRow(f"the block from row {row} on fails its checksum") from None


def _checked(records: pa.Array, rows: Ints) -> pa.RecordBatch:
    require_intact(framing.are_intact(records), rows)
    return as_encoded(records)


class TFRecordSink(RecordSink):
    """One `tf.train.Example` for each row, for TensorFlow's own tools. It is the default."""

    name = "tfrecord"

    def check(self, schema: pa.Schema) -> None:
        examples.specs_of(schema)

    def parse_spec(self, schema: pa.Schema) -> dict[str, Any]:
        return {"features": examples.feature_specs(schema), **self.reading_options()}

    def encode(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return as_encoded(examples.encode_records(batch))

    def decode(
        self, encoded: pa.RecordBatch, schema: pa.Schema, columns: Sequence[str]
    ) -> pa.RecordBatch:
        cursor = ProtoCursor(encoded["record"], skip=framing.HEADER_BYTES)
        return examples.decode_examples(cursor, schema, columns)


class SequenceExampleSink(RecordSink):
    """One `tf.train.SequenceExample` for each row, for code that expects feature lists.

    A list column is a feature list with a step for each item, so a list of lists has a step for
    each inner list. Each step is stored as a `tfrecord` row of the item's type would be. A null
    item is a step of no kind, and a null row lacks the feature list. All other columns, tensors
    included, are in the context. The manifest's `parse_spec` has `context` and `feature_lists`,
    whose shapes are those of one step. Long lists decode slowly.
    """

    name = "sequence_example"

    def check(self, schema: pa.Schema) -> None:
        examples.specs_of(pa.schema([*examples.context_of(schema), *examples.steps_of(schema)]))

    def parse_spec(self, schema: pa.Schema) -> dict[str, Any]:
        return {
            "context": examples.feature_specs(examples.context_of(schema)),
            "feature_lists": examples.feature_specs(examples.steps_of(schema)),
            **self.reading_options(),
        }

    def encode(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return as_encoded(framing.frame(examples.encode_sequences(batch)))

    def decode(
        self, encoded: pa.RecordBatch, schema: pa.Schema, columns: Sequence[str]
    ) -> pa.RecordBatch:
        cursor = ProtoCursor(encoded["record"], skip=framing.HEADER_BYTES)
        return examples.decode_sequences(cursor, schema, columns)
