"""The `binary` format: raw little-endian arrays, which `numpy.memmap` reads, then a JSON table.

Single numbers lie together in one record for each row, so that a random row of a wide table is
one read. Encoded rows have that record with the schema's own widths, under `RECORDS`, and a list
for each other part, in any type that holds its values.
"""

import functools
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill import storage
from shardmill.arrow.arrays import Array, Ints, Mask, batch_of, null_mask, offsets_of, with_nulls
from shardmill.io_connectors.format import ShardBytes, ShardReader, ShardWriter, Sink
from shardmill.io_connectors.formats import blocks
from shardmill.io_connectors.formats.blocks import checksums_between
from shardmill.io_connectors.formats.column_streams import (
    ArraySpec,
    FlatColumn,
    RaggedArray,
    cached_by_schema,
    flat_columns,
    from_wire_type,
    numbers_in,
    refuse_clashes,
)
from shardmill.storage import NewFile

RECORDS = "records"

Range = tuple[int, int]

_ALIGNMENT = 64
_MOST_HELD_BYTES = 64 << 20
_OFFSET = np.dtype("<i8")


def array_key(part: str) -> str:
    """A part's column among the encoded rows, and that of its checksums in the index."""
    return f"array:{part}"


def null_flag(column: str) -> str:
    return f"{column}/null"


def range_of(values: Array) -> Range:
    """The smallest and largest value, widened to include 0, which every type holds."""
    if values.dtype.kind not in "biu":
        return 0, 0
    return int(values.min(initial=0)), int(values.max(initial=0))


def narrowest(dtype: np.dtype[Any], span: Range) -> np.dtype[Any]:
    """The smallest type for values of `dtype` that lie within a range."""
    if dtype.kind in "iu":
        for name in ("<u1", "<i1", "<u2", "<i2", "<u4", "<i4"):
            limits = np.iinfo(name)
            if limits.bits < 8 * dtype.itemsize and limits.min <= span[0] <= span[1] <= limits.max:
                return np.dtype(name)
    return dtype


def as_lists(values: Array, offsets: Ints) -> pa.Array:
    """Wraps the buffers as they are. Arrow's own constructors cost more than a small read does."""
    kind = _list_type(values.dtype)
    items = pa.Array.from_buffers(kind.value_type, len(values), [None, _buffer(values)])
    return pa.Array.from_buffers(kind, len(offsets) - 1, [None, _buffer(offsets)], 0, 0, [items])


@functools.cache
def _list_type(dtype: np.dtype[Any]) -> pa.DataType:
    # Arrow's booleans are bits.
    return pa.large_list(pa.uint8() if dtype.kind == "b" else pa.from_numpy_dtype(dtype))


@functools.lru_cache(maxsize=64)
def _empty_lists(count: int) -> pa.Array:
    return as_lists(np.zeros(0, np.uint8), np.zeros(count + 1, np.int64))


def _buffer(values: Array) -> pa.Buffer:
    return pa.py_buffer(np.ascontiguousarray(values))


def as_ragged(lists: pa.Array) -> RaggedArray:
    offsets = lists.offsets.to_numpy()
    return RaggedArray(numbers_in(lists.values)[offsets[0] : offsets[-1]], offsets - offsets[0])


def as_records(records: Array) -> pa.Array:
    buffers = [None, pa.py_buffer(records.view(np.uint8))]
    return pa.Array.from_buffers(pa.binary(records.itemsize), len(records), buffers)


class BinaryLayout:
    def __init__(self, schema: pa.Schema) -> None:
        self.columns = flat_columns(schema)
        parts = [(name, part) for name, each in self.columns.items() for part in each.parts]
        flags = [(name, null_flag(name)) for name in self.columns]
        refuse_clashes([*((name, part.name) for name, part in parts), *flags])
        self.arrays = [part for _, part in parts if part.shape != ()]
        numbers = [(part.name, part.dtype) for _, part in parts if part.shape == ()]
        self.flags = {flag for _, flag in flags}
        self.record = _packed([*numbers, *((flag, np.dtype(bool)) for _, flag in flags)])

    def arrays_of(self, columns: Iterable[str]) -> list[ArraySpec]:
        return [part for name in columns for part in self.columns[name].parts if part.shape != ()]

    def records_in(self, encoded: pa.RecordBatch) -> Array:
        column = encoded[RECORDS]
        start = column.offset * self.record.itemsize
        return np.frombuffer(column.buffers()[1], self.record, len(column), start)

    def field_ranges(self, records: Array) -> dict[str, Range]:
        return {name: range_of(records[name]) for name in self.record.names or ()}

    def narrow_record(self, ranges: Mapping[str, Range]) -> np.dtype[Any]:
        """What is stored: narrow integers, and no flag for a column that has no nulls."""
        return _packed(
            [
                (name, narrowest(self.record[name], span))
                for name, span in ranges.items()
                if name not in self.flags or span[1]
            ]
        )

    def encode(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        records, lists = np.zeros(len(batch), self.record), {}
        for name, column in self.columns.items():
            nulls, runs = null_mask(batch[name]), column.shred(batch[name])
            records[null_flag(name)] = nulls
            for part in column.parts:
                own = runs[part.name] if part.shape is None else _filled(runs, part, nulls)
                if part.shape == ():
                    records[name] = own.values
                else:
                    values = own.values.astype(
                        narrowest(part.dtype, range_of(own.values)), copy=False
                    )
                    lists[array_key(part.name)] = as_lists(values, own.offsets)
        return pa.record_batch({RECORDS: as_records(records), **lists})

    def sizes(self, encoded: pa.RecordBatch) -> Ints:
        record = self.narrow_record(self.field_ranges(self.records_in(encoded)))
        sizes = np.full(len(encoded), record.itemsize, np.int64)
        for part in self.arrays:
            runs = as_ragged(encoded[array_key(part.name)])
            has_offsets = part.shape is None and (len(runs.values) > 0 or not part.is_optional)
            sizes += np.diff(runs.offsets) * runs.values.itemsize + 8 * has_offsets
        return sizes

    def decode(self, encoded: pa.RecordBatch, columns: Sequence[str]) -> pa.RecordBatch:
        records = self.records_in(encoded)
        decoded = {name: _decode(self.columns[name], records, encoded) for name in columns}
        return batch_of(decoded, len(records))


@cached_by_schema
def layout_of(schema: pa.Schema) -> BinaryLayout:
    return BinaryLayout(schema)


def _packed(fields: Sequence[tuple[str, np.dtype[Any]]]) -> np.dtype[Any]:
    # Given as pairs, a field whose name is empty would be renamed.
    return np.dtype({"names": [name for name, _ in fields], "formats": [f for _, f in fields]})


def _filled(runs: Mapping[str, RaggedArray], part: ArraySpec, nulls: Mask) -> RaggedArray:
    """Gives null rows zeros, so that the array keeps its shape."""
    values = runs[part.name].values
    if nulls.any():
        filled = np.zeros((len(nulls), part.size), values.dtype)
        filled[~nulls] = values.reshape(int((~nulls).sum()), part.size)
        values = filled.ravel()
    return RaggedArray(values, np.arange(len(nulls) + 1) * part.size)


def _decode(column: FlatColumn, records: Array, encoded: pa.RecordBatch) -> pa.Array:
    nulls = records[null_flag(column.name)]
    if column.parts[0].shape == ():
        values = pa.array(np.ascontiguousarray(records[column.name]))
        return with_nulls(from_wire_type(values, column.kind), nulls)
    present, runs = ~nulls, {}
    for part in column.parts:
        runs[part.name] = as_ragged(encoded[array_key(part.name)])
        if part.shape is not None and nulls.any():
            kept = runs[part.name].values.reshape(len(nulls), part.size)[present]
            runs[part.name] = RaggedArray(kept.ravel(), offsets_of(present * part.size))
    return column.assemble(runs, present)


class _Spool:
    """Buffers arrays until the shard ends, in memory at first and then in a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MOST_HELD_BYTES)  # noqa: SIM115 - see close
        self._pieces: dict[str, list[tuple[int, int, np.dtype[Any]]]] = {}

    def put(self, key: str, values: Array) -> None:
        with storage.reporting("write", tempfile.gettempdir()):
            self._pieces.setdefault(key, []).append((self._file.tell(), len(values), values.dtype))
            self._file.write(values.tobytes())

    def get(self, key: str) -> Iterator[Array]:
        for start, count, dtype in self._pieces[key]:
            with storage.reporting("read", tempfile.gettempdir()):
                self._file.seek(start)
                data = self._file.read(count * dtype.itemsize)
            yield np.ndarray(count, dtype, data)

    def close(self) -> None:
        self._file.close()


class BinaryWriter(ShardWriter):
    """Writes only at the end, when it knows the narrowest type of each array."""

    def __init__(self, file: NewFile, layout: BinaryLayout) -> None:
        self._file = file
        self._layout = layout
        self._spool = _Spool()
        self._rows = 0
        self._ranges: dict[str, Range] = {}
        self._lengths: dict[str, list[Ints]] = {part.name: [] for part in layout.arrays}
        self._checksums: dict[str, Array] = {}

    def append(self, encoded: pa.RecordBatch) -> None:
        records = self._layout.records_in(encoded)
        ranges = self._layout.field_ranges(records)
        narrow = self._layout.narrow_record(ranges)
        self._spool.put(RECORDS, _with_fields(records, narrow, narrow))
        for part in self._layout.arrays:
            runs = as_ragged(encoded[array_key(part.name)])
            self._spool.put(array_key(part.name), runs.values)
            self._lengths[part.name].append(np.diff(runs.offsets))
            ranges[part.name] = range_of(runs.values)
        for name, (low, high) in ranges.items():
            known = self._ranges.get(name, (0, 0))
            self._ranges[name] = min(low, known[0]), max(high, known[1])
        self._rows += len(records)

    def finish(self) -> tuple[dict[str, Any], dict[str, Any]]:
        table: dict[str, Any] = {"rows": self._rows, RECORDS: self._write_records(), "arrays": {}}
        for part in self._layout.arrays:
            if not part.is_optional or any(each.any() for each in self._lengths[part.name]):
                table["arrays"][part.name] = self._write_array(part)
        text = json.dumps(table).encode()
        self._file.write(text + len(text).to_bytes(8, "little"))
        return self._checksums, table

    def close(self) -> None:
        self._spool.close()

    def _write_records(self) -> dict[str, Any] | None:
        names = self._layout.record.names or ()
        dtype = self._layout.narrow_record({name: self._ranges[name] for name in names})
        if not dtype.names:
            return None
        start, checksums = self._align(), []
        for piece in self._spool.get(RECORDS):
            records = _with_fields(piece, piece.dtype, dtype)
            checksums.append(self._write(records, np.arange(len(records) + 1)))
        self._checksums[RECORDS] = np.concatenate(checksums)
        return {"start": start, "dtype": [[name, dtype[name].str] for name in dtype.names]}

    def _write_array(self, part: ArraySpec) -> dict[str, Any]:
        key, lengths = array_key(part.name), self._lengths[part.name]
        dtype, start = narrowest(part.dtype, self._ranges[part.name]), self._align()
        self._checksums[key] = np.concatenate(
            [
                self._write(values.astype(dtype, copy=False), offsets_of(own))
                for values, own in zip(self._spool.get(key), lengths, strict=True)
            ]
        )
        entry = {"start": start, "dtype": dtype.str}
        if part.shape is not None:
            return entry | {"shape": [self._rows, *part.shape]}
        offsets = offsets_of(np.concatenate(lengths)).astype(_OFFSET)
        entry |= {"shape": [int(offsets[-1])], "offsets_start": self._align()}
        self._file.write(offsets.tobytes())
        return entry

    def _write(self, values: Array, offsets: Ints) -> Array:
        """Returns the checksum of each row."""
        data = values.view(np.uint8)
        self._file.write(data.data)
        return checksums_between(data, offsets * values.itemsize)

    def _align(self) -> int:
        self._file.write(bytes(-self._file.size % _ALIGNMENT))
        return self._file.size


def _with_fields(records: Array, copied: np.dtype[Any], dtype: np.dtype[Any]) -> Array:
    """Makes records of another type, in which only the fields of `copied` are not zero."""
    result = np.zeros(len(records), dtype)
    if names := list(copied.names or ()):
        result[names] = records[names]
    return result


class BinaryReader:
    def __init__(
        self, data: ShardBytes, index: pa.RecordBatch, table: dict[str, Any], layout: BinaryLayout
    ) -> None:
        self._data = data
        self._table = table
        self._layout = layout
        self._checksums = {name: index[name].to_numpy() for name in index.schema.names}
        if entry := table[RECORDS]:
            names, formats = map(list, zip(*entry["dtype"], strict=True))
            self._stored = np.dtype({"names": names, "formats": formats})
            self._widened = layout.record[names]
            self._opaque = np.dtype((np.void, self._stored.itemsize))

    def take(self, rows: Ints, columns: Sequence[str]) -> pa.RecordBatch:
        parts = self._layout.arrays_of(columns)
        return pa.RecordBatch.from_arrays(
            [self._take_records(rows), *(self._take_array(part, rows) for part in parts)],
            [RECORDS, *(array_key(part.name) for part in parts)],
        )

    def _take_records(self, rows: Ints) -> pa.Array:
        wide = np.zeros(len(rows), self._layout.record)
        if entry := self._table[RECORDS]:
            stored = self._data.items(self._opaque, entry["start"], rows)
            offsets = np.arange(len(rows) + 1) * stored.itemsize
            self._check(RECORDS, stored.view(np.uint8), offsets, rows)
            wide.view(self._widened)[...] = stored.view(self._stored)
        return as_records(wide)

    def _take_array(self, part: ArraySpec, rows: Ints) -> pa.Array:
        if (entry := self._table["arrays"].get(part.name)) is None:
            return _empty_lists(len(rows))
        if part.shape is None:
            places = entry["offsets_start"] + rows * _OFFSET.itemsize
            pairs = self._data.gather(places, places + 2 * _OFFSET.itemsize).buffers()[2]
            stored = np.frombuffer(pairs, _OFFSET, 2 * len(rows))
            bounds = stored[::2], stored[1::2]
        else:
            bounds = rows * part.size, (rows + 1) * part.size
        dtype = np.dtype(entry["dtype"])
        starts, ends = (entry["start"] + each * dtype.itemsize for each in bounds)
        copied = blocks.gather_rows(self._data, starts, ends, rows).buffers()[2]
        offsets = offsets_of(ends - starts)
        data = np.frombuffer(copied, np.uint8, offsets[-1])
        self._check(array_key(part.name), data, offsets, rows)
        return as_lists(data.view(dtype), offsets // dtype.itemsize)

    def _check(self, key: str, data: Array, offsets: Ints, rows: Ints) -> None:
        blocks.require_intact(checksums_between(data, offsets) == self._checksums[key][rows], rows)


class BinarySink(Sink):
    """Plain arrays, which load fastest and which `numpy.memmap` reads.

    A writer holds a shard until it ends, beyond 64 MiB in the system's temporary folder.
    """

    name = "binary"
    suffix = ".bin"

    def check(self, schema: pa.Schema) -> None:
        layout_of(schema)

    def parse_spec(self, schema: pa.Schema) -> dict[str, Any]:
        columns = layout_of(schema).columns.values()
        parts = [part for column in columns for part in column.parts if not part.is_optional]
        return {
            "table": "JSON at the end of each shard, then its size as a little-endian uint64",
            "records": {part.name: part.dtype.str for part in parts if part.shape == ()},
            "arrays": {
                part.name: {"dtype": part.dtype.str, "shape": part.shape and list(part.shape)}
                for part in parts
                if part.shape != ()
            },
        }

    def encode(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return layout_of(batch.schema).encode(batch)

    def sizes(self, encoded: pa.RecordBatch, schema: pa.Schema) -> Ints:
        return layout_of(schema).sizes(encoded)

    def alike(self, parts: Sequence[pa.RecordBatch]) -> Sequence[pa.RecordBatch]:
        """Casts to common types, since shards may store integers in different widths."""
        if all(part.schema == parts[0].schema for part in parts[1:]):
            return parts
        kinds = zip(*(part.schema.types for part in parts), strict=True)
        schema = pa.schema(zip(parts[0].schema.names, map(_widest, kinds), strict=True))
        return [part if part.schema == schema else part.cast(schema) for part in parts]

    def decode(
        self, encoded: pa.RecordBatch, schema: pa.Schema, columns: Sequence[str]
    ) -> pa.RecordBatch:
        return layout_of(schema).decode(encoded, columns)

    def writer(self, file: NewFile, schema: pa.Schema, name: str) -> ShardWriter:
        return BinaryWriter(file, layout_of(schema))

    def reader(
        self, data: ShardBytes, index: pa.RecordBatch, facts: dict[str, Any], schema: pa.Schema
    ) -> ShardReader:
        return BinaryReader(data, index, facts, layout_of(schema))


def _widest(kinds: Sequence[pa.DataType]) -> pa.DataType:
    if len(distinct := set(kinds)) == 1:
        return kinds[0]
    dtype = np.result_type(*(str(kind.value_type) for kind in distinct))
    return pa.large_list(pa.from_numpy_dtype(dtype))
