"""Megatron-Core's `IndexedDataset`: the ids of documents end to end in `.bin`, and their `.idx`."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import (
    Ints,
    offsets_of,
    pack_lists,
    unpack_bytes,
    unpack_lists,
)
from shardmill.arrow.padding import holds_labels, id_count
from shardmill.arrow.types import is_sequence, list_columns
from shardmill.errors import DataError, RecipeError, quote
from shardmill.io_connectors.format import ShardBytes, ShardReader, ShardWriter, Sink
from shardmill.io_connectors.formats.blocks import (
    Checksums,
    checksums_between,
    ends_of,
    gather_rows,
    require_intact,
    row_bounds,
)
from shardmill.storage import NewFile

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_CODES = {"uint16": 8, "int32": 4}
_MOST_SHORT_IDS = 65_499
"""Megatron's own script takes 16 bits up to here."""


class MegatronSink(Sink):
    """Token ids as Megatron-Core's `IndexedDataset` reads them.

    It holds one feature, a list of ids with no nulls. A shard is a `.bin` file with a `.idx` file
    of the same name, and each row is a document of one sequence. The names sort in row order. Ids
    take 16 bits if the tokenizer has fewer than 65,500, and otherwise 32.
    """

    name = "megatron"
    suffix = ".bin"

    def check(self, schema: pa.Schema) -> None:
        kind = schema.types[0]
        if len(schema) > 1 or not (is_sequence(kind) and pa.types.is_integer(kind.value_type)):
            raise RecipeError(
                f"megatron holds one list of token ids a row, and the rows have "
                f"{list_columns(schema)}. It has no place for the labels of chat or the columns of "
                "pack. Keep one such feature, or choose another format."
            )

    def parse_spec(self, schema: pa.Schema) -> dict[str, Any]:
        return {"dtype": _dtype(schema).name}

    def encode(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        values, offsets = unpack_lists(column := batch.column(0))
        if column.null_count or values.null_count:
            raise DataError(
                f"{quote(batch.schema.names[0])} has a null, which megatron cannot hold. Leave "
                "such rows out with filter."
            )
        return _encoded(values, offsets)

    def sizes(self, encoded: pa.RecordBatch, schema: pa.Schema) -> Ints:
        return np.diff(unpack_lists(encoded["ids"])[1]) * _dtype(schema).itemsize

    def alike(self, parts: Sequence[pa.RecordBatch]) -> Sequence[pa.RecordBatch]:
        if len({part.schema for part in parts}) == 1:
            return parts
        return [part.cast(pa.schema({"ids": pa.list_(pa.int64())})) for part in parts]

    def decode(
        self, encoded: pa.RecordBatch, schema: pa.Schema, columns: Sequence[str]
    ) -> pa.RecordBatch:
        return pa.record_batch({columns[0]: encoded["ids"].cast(schema.types[0])})

    def writer(self, file: NewFile, schema: pa.Schema, name: str) -> ShardWriter:
        return _Writer(file, schema.names[0], _dtype(schema))

    def reader(
        self, data: ShardBytes, index: pa.RecordBatch, facts: dict[str, Any], schema: pa.Schema
    ) -> ShardReader:
        return _Reader(data, index, np.dtype(facts["dtype"]))


def _dtype(schema: pa.Schema) -> np.dtype[Any]:
    column = schema.field(0)
    is_short = (id_count(column) or np.inf) <= _MOST_SHORT_IDS and not holds_labels(column)
    return np.dtype("<u2" if is_short or column.type.value_type == pa.uint16() else "<i4")


def _encoded(values: pa.Array, offsets: Ints) -> pa.RecordBatch:
    return pa.record_batch({"ids": pack_lists(values, offsets)})


class _Writer(ShardWriter):
    def __init__(self, file: NewFile, name: str, dtype: np.dtype[Any]) -> None:
        self._file = file
        self._name = name
        self._dtype = dtype
        self._lengths: list[Ints] = []
        self._checksums: list[Checksums] = []

    def append(self, encoded: pa.RecordBatch) -> None:
        values, offsets = unpack_lists(encoded["ids"])
        try:
            data = values.cast(pa.from_numpy_dtype(self._dtype)).to_numpy().view(np.uint8)
        except pa.ArrowInvalid as error:
            raise DataError(
                f"{quote(self._name)} has an id that megatron cannot hold ({error}). Choose "
                "another format."
            ) from None
        self._file.write(data.data)
        self._lengths.append(np.diff(offsets))
        self._checksums.append(checksums_between(data, offsets * self._dtype.itemsize))

    def finish(self) -> tuple[dict[str, Any], dict[str, Any]]:
        ends = ends_of(self._lengths) * self._dtype.itemsize
        return {"end": ends, "checksum": np.concatenate(self._checksums)}, {
            "dtype": self._dtype.name
        }

    def companion(self) -> tuple[str, bytes]:
        """Each document is one sequence."""
        rows = len(lengths := np.concatenate(self._lengths))
        header = _HEADER.pack(_MAGIC, _VERSION, _CODES[self._dtype.name], rows, rows + 1)
        starts = offsets_of(lengths)[:-1] * self._dtype.itemsize
        parts = lengths.astype("<i4"), starts.astype("<i8"), np.arange(rows + 1, dtype="<i8")
        return ".idx", b"".join([header, *(part.tobytes() for part in parts)])


class _Reader:
    def __init__(self, data: ShardBytes, index: pa.RecordBatch, dtype: np.dtype[Any]) -> None:
        self._data = data
        self._ends, self._checksums = (index[name].to_numpy() for name in ("end", "checksum"))
        self._dtype = dtype

    def take(self, rows: Ints, columns: Sequence[str]) -> pa.RecordBatch:
        data, offsets = unpack_bytes(gather_rows(self._data, *row_bounds(self._ends, rows), rows))
        require_intact(checksums_between(data, offsets) == self._checksums[rows], rows)
        return _encoded(pa.array(data.view(self._dtype)), offsets // self._dtype.itemsize)
