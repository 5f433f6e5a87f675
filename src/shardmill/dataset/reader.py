"""Random access to the rows of a split's shards, in any format."""

import collections
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Ints, batch_of, offsets_of, pack_bytes, ranges
from shardmill.dataset.disk import DiskBytes
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.index import index_from_bytes
from shardmill.dataset.manifest import Contents, Manifest, Shard
from shardmill.dataset.page_caches import DiskCache
from shardmill.dataset.pages import PagedBytes
from shardmill.dataset.shard_table import ShardTable
from shardmill.errors import DatasetError, RecipeError, UsageError, did_you_mean, quote
from shardmill.installation import require_full
from shardmill.io_connectors.format import SINKS, DamagedRow, ShardBytes, ShardReader, Sink
from shardmill.io_connectors.formats import blocks
from shardmill.io_connectors.formats.blocks import MappedBytes, by_block
from shardmill.storage.local import map_file
from shardmill.threads import map_waiting

# Each holds a memory map, of its index. Linux allows a process 65,530 maps by default.
_MOST_OPEN_SHARDS = 12_000
_MOST_FETCHED_INDEX_BYTES = 1 << 30
# A read takes this much of a shard at a time, which bounds the pages of the index that it maps,
# and the gaps between rows that it reads along.
_WINDOW_BYTES = 32 << 20
# From this size on, a slice for each row costs less than copying all of them once more.
_LONG_ROW_BYTES = 32 << 10


def sink_of(folder: DatasetFolder, contents: Contents) -> Sink:
    if contents.in_place and contents.format == "tfrecord":
        require_full(f"{folder}: reading TFRecords that were indexed in place")
        from shardmill.dataset.foreign import ForeignRecords

        return ForeignRecords()
    try:
        return SINKS.parse({contents.format: contents.format_options})
    except RecipeError as error:
        raise DatasetError(
            f"{folder}: cannot read this dataset's format: {error} Upgrade shardmill, or install "
            "the package that provides the format."
        ) from None


def contents_of(folder: DatasetFolder, manifest: Manifest) -> Contents:
    if manifest.contents is None:
        raise DatasetError(f"{folder} has a transform but no rows. Run `shardmill build` first.")
    return manifest.contents


def open_split(
    folder: DatasetFolder, manifest: Manifest, split: str, disk_cache: DiskCache | None = None
) -> "StoredSplit":
    contents = contents_of(folder, manifest)
    if not isinstance(split, str):
        raise UsageError(
            f"{folder}: split is {quote(split)}. Give one of: {', '.join(contents.splits)}."
        )
    if split not in contents.splits:
        raise UsageError(
            f"{folder}: no split {quote(split)}. The splits are: {', '.join(contents.splits)}."
            + did_you_mean(split, contents.splits)
        )
    shards = ShardTable.read(folder, contents.segments, split)
    return StoredSplit(folder, sink_of(folder, contents), contents.row_schema, shards, disk_cache)


@dataclass(frozen=True)
class _OpenShard:
    reader: ShardReader
    index: pa.RecordBatch
    files: tuple[ShardBytes, ShardBytes]


class StoredSplit:
    """Rows are numbered from 0 across the shards. It is safe to use from several threads."""

    def __init__(
        self,
        folder: DatasetFolder,
        sink: Sink,
        schema: pa.Schema,
        shards: Iterable[Shard] | ShardTable,
        disk_cache: DiskCache | None = None,
    ) -> None:
        self.disk_cache = disk_cache
        self.folder = folder
        self.sink = sink
        self.schema = schema
        self.shards = ShardTable.of(shards)
        rows, sizes, indexes = map(self.shards.numbers, ("rows", "data.size", "index.size"))
        self.starts = offsets_of(rows)
        self._open: collections.OrderedDict[int, _OpenShard] = collections.OrderedDict()
        self._most_open = _MOST_OPEN_SHARDS
        if folder.is_remote:
            fitting = _MOST_FETCHED_INDEX_BYTES // int(indexes.max(initial=1))
            self._most_open = min(max(fitting, 1), _MOST_OPEN_SHARDS)
        self._checked_indexes: set[int] = set()
        self._windows, self._window_shards = _windows(rows, sizes + indexes)
        self._bytes = int(np.maximum(sizes, self.shards.numbers("uncompressed")).sum())

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredSplit, (self.folder, self.sink, self.schema, self.shards, self.disk_cache)

    def with_shards(self, shards: Sequence[Shard]) -> "StoredSplit":
        return StoredSplit(self.folder, self.sink, self.schema, shards, self.disk_cache)

    def __len__(self) -> int:
        return int(self.starts[-1])

    @property
    def row_bytes(self) -> float:
        """The average size of a stored row, before any compression."""
        return self._bytes / max(len(self), 1)

    @property
    def random_rows_are_slow(self) -> bool:
        """Whether each needs a block decompressed, because the blocks cannot all be kept."""
        return self.sink.random_rows_are_costly and self._bytes > blocks.CACHE_BYTES

    @property
    def random_rows_are_far(self) -> bool:
        """Whether each needs a request, because the shards cannot all be kept."""
        room = max(blocks.PAGE_CACHE_BYTES, self.disk_cache.limit if self.disk_cache else 0)
        return self.folder.is_remote and int(self.shards.numbers("data.size").sum()) > room

    def read(self, rows: Ints, columns: Sequence[str]) -> pa.RecordBatch:
        if not len(rows) or not columns:
            empty = {name: pa.array([], self.schema.field(name).type) for name in columns}
            return batch_of(empty, len(rows))
        return self.sink.decode(self.read_encoded(rows, columns), self.schema, columns)

    def read_encoded(self, rows: Ints, columns: Sequence[str]) -> pa.RecordBatch:
        """Takes one row or more."""
        order, parts = self._gather(rows, lambda shard, own: shard.reader.take(own, columns))
        return _joined(self.sink.alike(parts), order, self.row_bytes >= _LONG_ROW_BYTES)

    def read_index(self, rows: Ints, names: Sequence[str]) -> pa.RecordBatch:
        if not len(rows) or not names:
            return batch_of({name: pa.array([], pa.uint32()) for name in names}, len(rows))
        order, parts = self._gather(rows, lambda shard, own: shard.index.select(names).take(own))
        return _joined(parts, order, False)

    def runs(self, size: int, start: int = 0, stop: int | None = None) -> Iterator[Ints]:
        """Cuts the rows into runs of about `size` bytes."""
        step, stop = max(int(size / max(self.row_bytes, 1)), 1), len(self) if stop is None else stop
        return (np.arange(first, min(first + step, stop)) for first in range(start, stop, step))

    def _gather(
        self, rows: Ints, take: Callable[[_OpenShard, Ints], pa.RecordBatch]
    ) -> tuple[Ints | None, list[pa.RecordBatch]]:
        """Reads rows in rising order. Also returns the order that sorts them, if they need one."""
        order = None if (rows[:-1] <= rows[1:]).all() else np.argsort(rows)
        rising = rows if order is None else rows[order]
        if not 0 <= rising[0] <= rising[-1] < len(self):
            raise IndexError(f"no rows {rising[0]:,} to {rising[-1]:,} among {len(self):,}.")

        def from_window(group: tuple[int, Ints]) -> pa.RecordBatch:
            number, own = group
            try:
                return self._take(number, own - self.starts[number], take)
            except DatasetError:
                if not self.folder.is_remote:
                    raise
            # The damage may be in a cached copy only.
            self._open.pop(number, None)
            self._checked_indexes.discard(number)
            for file in self._files_of(self.shards[number]):
                file.forget()
            return self._take(number, own - self.starts[number], take)

        groups = [(int(self._window_shards[n]), own) for n, own in by_block(rising, self._windows)]
        # Threads only slow down what waits for no request.
        if self.folder.is_remote and any(self._may_wait(number) for number, _ in groups):
            return order, map_waiting(from_window, groups)
        return order, list(map(from_window, groups))

    def _may_wait(self, number: int) -> bool:
        return (shard := self._open.get(number)) is None or shard.files[0].may_wait

    def _take(
        self, number: int, rows: Ints, take: Callable[[_OpenShard, Ints], pa.RecordBatch]
    ) -> pa.RecordBatch:
        try:
            shard = self._shard(number)
            try:
                return take(shard, rows)
            finally:
                for each in shard.files:
                    each.release()
        except DamagedRow as error:
            raise self.folder.damaged(self.shards[number].data, f"is damaged: {error}") from None

    def _shard(self, number: int) -> _OpenShard:
        # Two threads may both open a shard, which harms nothing. A lock would not survive a fork.
        if (shard := self._open.get(number)) is None:
            shard = self._open[number] = self._open_shard(number)
            if len(self._open) > self._most_open:
                self._open.popitem(last=False)
        return shard

    def _open_shard(self, number: int) -> _OpenShard:
        shard = self.shards[number]
        data, index_file = self._files_of(shard)
        index_bytes = index_file.between(0, len(index_file))
        if number not in self._checked_indexes:
            if _checksum(index_bytes, index_file.release) != shard.index.sha256:
                raise self.folder.altered(shard.index)
            self._checked_indexes.add(number)
        index, facts = index_from_bytes(index_bytes)
        if index.num_rows != shard.rows:
            found = f"has {index.num_rows:,} rows and should have {shard.rows:,}"
            raise self.folder.damaged(shard.data, found)
        try:
            reader = self.sink.reader(data, index, facts, self.schema)
        finally:
            data.release()
        return _OpenShard(reader, index, (data, index_file))

    def _files_of(self, shard: Shard) -> tuple[ShardBytes, ShardBytes]:
        folder, cache = self.folder, self.disk_cache
        if folder.is_remote:
            return PagedBytes(folder, shard.data, cache), PagedBytes(folder, shard.index, cache)
        # The index is used in place, as arrays.
        return DiskBytes(folder, shard.data), MappedBytes(folder.opened(shard.index, map_file))


def _windows(rows: Ints, sizes: Ints) -> tuple[Ints, Ints]:
    """Cuts large shards. Returns each window's first row and then the end, and each one's shard."""
    counts, firsts = sizes // _WINDOW_BYTES + 1, offsets_of(rows)
    owners, parts = np.repeat(np.arange(len(rows)), counts), ranges(np.zeros_like(counts), counts)
    return np.append(firsts[owners] + rows[owners] * parts // counts[owners], firsts[-1]), owners


def _checksum(data: pa.Buffer, release: Callable[[], None]) -> str:
    digest = hashlib.sha256()
    for start in range(0, len(data), _WINDOW_BYTES):
        digest.update(data[start : start + _WINDOW_BYTES])
        release()
    return digest.hexdigest()


def _joined(parts: Sequence[pa.RecordBatch], order: Ints | None, are_long: bool) -> pa.RecordBatch:
    """Puts rows that were read in rising order back in the order that was asked for."""
    if order is None:
        return parts[0] if len(parts) == 1 else pa.concat_batches(parts)
    back = np.empty_like(order)
    back[order] = np.arange(len(order))
    if not are_long:
        whole = _joined(parts, None, False)
        columns = [_taken(column, back) for column in whole.columns]
        return pa.RecordBatch.from_arrays(columns, schema=whole.schema)
    single_rows = [part.slice(row, 1) for part in parts for row in range(len(part))]
    return pa.concat_batches([single_rows[row] for row in back.tolist()])


def _taken(column: pa.Array, rows: Ints) -> pa.Array:
    """Arrow takes lists a value at a time, and bytes a row at a time."""
    kind = column.type
    is_numbers = pa.types.is_large_list(kind) and (
        pa.types.is_integer(kind.value_type) or pa.types.is_floating(kind.value_type)
    )
    if not is_numbers or column.null_count or column.values.null_count or not len(column.values):
        return column.take(rows)
    values, offsets, width = column.values, column.offsets.to_numpy(), kind.value_type.byte_width
    data = pack_bytes(values.buffers()[1], (offsets + values.offset) * width).take(rows)
    offsets = offsets_of(np.diff(offsets)[rows])
    values = pa.Array.from_buffers(kind.value_type, offsets[-1], [None, data.buffers()[2]])
    return pa.Array.from_buffers(kind, len(rows), [None, pa.py_buffer(offsets)], children=[values])
