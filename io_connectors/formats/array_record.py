"""ArrayRecord files of `tf.train.Example`, which Grain reads.

Google's library writes them, with each record uncompressed in a Riegeli chunk of its own. Our index
has each record's place, so that reading needs neither that library nor a local file.
"""

import mmap
import os
import struct
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill import storage
from shardmill.arrow.arrays import Ints, offsets_of, pack_bytes, ranges, unpack_bytes
from shardmill.errors import RecipeError, StorageError
from shardmill.io_connectors.format import ShardBytes, ShardReader, ShardWriter, Sink
from shardmill.io_connectors.formats.blocks import (
    Checksums,
    checksums_between,
    gather_rows,
    require_intact,
)
from shardmill.io_connectors.formats.tfrecord import examples
from shardmill.io_connectors.formats.tfrecord.protobuf import ProtoCursor
from shardmill.limits import BATCH_BYTES
from shardmill.storage import NewFile

# A header interrupts whatever lies at the start of each block. Places that leave those headers out
# are called logical here.
_BLOCK_BYTES, _BLOCK_HEADER_BYTES = 64 << 10, 24
_BLOCK_ROOM = _BLOCK_BYTES - _BLOCK_HEADER_BYTES
_CHUNK_HEADER = struct.Struct("<8xQ8xc15x")
"""It has the size of the chunk's data, and its type."""
_RECORDS = b"r"


class ArrayRecordSink(Sink):
    """ArrayRecord files, for Grain's `ArrayRecordDataSource`.

    Each record is a `tf.train.Example` as `tfrecord` has it, uncompressed and in a group of its
    own, as Grain advises for random access. Google's library writes a shard into the system's
    temporary folder first. Reading with shardmill does not need it.
    """

    name = "array_record"
    suffix = ".array_record"

    def check(self, schema: pa.Schema) -> None:
        _library()
        examples.specs_of(schema)

    def parse_spec(self, schema: pa.Schema) -> dict[str, Any]:
        return {"features": examples.feature_specs(schema)}

    def encode(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return pa.record_batch({"record": examples.encode_examples(batch)})

    def sizes(self, encoded: pa.RecordBatch, schema: pa.Schema) -> Ints:
        return np.diff(unpack_bytes(encoded["record"])[1]) + _CHUNK_HEADER.size

    def decode(
        self, encoded: pa.RecordBatch, schema: pa.Schema, columns: Sequence[str]
    ) -> pa.RecordBatch:
        # The cursor reads whole words, which may begin ahead of the first record.
        data, offsets = unpack_bytes(encoded["record"])
        offsets[-1] += 8
        cursor = ProtoCursor(pack_bytes(np.append(np.zeros(8, np.uint8), data), offsets), skip=8)
        return examples.decode_examples(cursor, schema, columns)

    def writer(self, file: NewFile, schema: pa.Schema, name: str) -> ShardWriter:
        return _Writer(file)

    def reader(
        self, data: ShardBytes, index: pa.RecordBatch, facts: dict[str, Any], schema: pa.Schema
    ) -> ShardReader:
        return _Reader(data, index)


def _library() -> Any:
    try:
        from array_record.python import array_record_module
    except ModuleNotFoundError:
        raise RecipeError(
            "writing array_record needs the package array-record, which this install lacks. Run "
            "`pip install array-record`, or choose another format."
        ) from None
    return array_record_module


def _physical(places: Any) -> Any:
    return places + (places // _BLOCK_ROOM + 1) * _BLOCK_HEADER_BYTES


class _Writer(ShardWriter):
    """The library takes only a path, so the shard passes through a temporary file."""

    def __init__(self, file: NewFile) -> None:
        self._file = file
        self._folder = tempfile.TemporaryDirectory(prefix="shardmill-")
        self._path = os.path.join(self._folder.name, "shard")
        self._writer = _library().ArrayRecordWriter(self._path, "group_size:1,uncompressed")
        self._sizes: list[Ints] = []
        self._checksums: list[Checksums] = []

    def append(self, encoded: pa.RecordBatch) -> None:
        data, offsets = unpack_bytes(encoded["record"])
        self._sizes.append(np.diff(offsets))
        self._checksums.append(checksums_between(data, offsets))
        try:
            for record in encoded["record"].to_pylist():
                self._writer.write(record)
        except RuntimeError as error:
            raise _failed(error) from None

    def finish(self) -> tuple[dict[str, Any], dict[str, Any]]:
        try:
            self._writer.close()
        except RuntimeError as error:
            raise _failed(error) from None
        sizes = np.concatenate(self._sizes)
        with storage.reporting("read", self._path), open(self._path, "rb") as written:
            with mmap.mmap(written.fileno(), 0, access=mmap.ACCESS_READ) as data:
                ends = np.fromiter(_record_ends(data), np.int64, len(sizes))
            while part := written.read(BATCH_BYTES):
                self._file.write(part)
        checksums = np.concatenate(self._checksums)
        return {"start": ends - sizes, "end": ends, "checksum": checksums}, {}

    def close(self) -> None:
        self._writer = None
        self._folder.cleanup()


def _failed(error: Exception) -> StorageError:
    return StorageError(
        f"cannot write a temporary file: {error}. Set TMPDIR to a folder with room."
    )


def _record_ends(data: mmap.mmap) -> Iterator[int]:
    """Logical ones. A chunk ends with its record."""
    place = 0
    while True:
        start, stop = _physical(place), _physical(place + _CHUNK_HEADER.size - 1) + 1
        header, before = data[start:stop], -start % _BLOCK_BYTES
        if len(header) > _CHUNK_HEADER.size:
            header = header[:before] + header[before + _BLOCK_HEADER_BYTES :]
        size, kind = _CHUNK_HEADER.unpack(header)
        place += _CHUNK_HEADER.size + size
        if kind == _RECORDS:
            yield place


class _Reader:
    def __init__(self, data: ShardBytes, index: pa.RecordBatch) -> None:
        self._data = data
        self._starts, self._ends, self._checksums = (
            index[name].to_numpy() for name in ("start", "end", "checksum")
        )

    def take(self, rows: Ints, columns: Sequence[str]) -> pa.RecordBatch:
        """It reads each record's part of each block that the record reaches into."""
        starts, ends = self._starts[rows], self._ends[rows]
        counts = np.maximum(ends - 1, starts) // _BLOCK_ROOM - starts // _BLOCK_ROOM + 1
        blocks = ranges(starts // _BLOCK_ROOM, counts)
        low = np.maximum(np.repeat(starts, counts), blocks * _BLOCK_ROOM)
        sizes = np.minimum(np.repeat(ends, counts), (blocks + 1) * _BLOCK_ROOM) - low
        low = _physical(low)
        data = unpack_bytes(gather_rows(self._data, low, low + sizes, np.repeat(rows, counts)))[0]
        offsets = offsets_of(ends - starts)
        require_intact(checksums_between(data, offsets) == self._checksums[rows], rows)
        return pa.record_batch({"record": pack_bytes(data, offsets)})
