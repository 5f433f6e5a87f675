"""What the formats share: byte ranges, checksums, blocks of rows and the caches of both."""

import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import google_crc32c
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache

from shardmill.arrow.arrays import Array, Ints, Mask, offsets_of, pack_bytes
from shardmill.io_connectors.format import DamagedRow, ShardBytes
from shardmill.storage import local

CACHE_BYTES = 128 << 20
"""How much a process keeps of the blocks that it has decompressed, over all datasets."""
PAGE_CACHE_BYTES = 256 << 20
"""The same for what it has fetched from object storage."""

T = TypeVar("T")

Checksums = npt.NDArray[np.uint32]

# From this size on, a view of a row costs less than a copy.
_LONG_ROW_BYTES = 1024
# So it does for this many rows, since Arrow has a cost for each call.
_FEW_ROWS = 64


class MappedBytes(ShardBytes):
    def __init__(self, buffer: pa.Buffer) -> None:
        self._buffer = buffer

    def __len__(self) -> int:
        return len(self._buffer)

    def between(self, start: int, stop: int) -> pa.Buffer:
        return self._buffer[start:stop]

    def gather(self, starts: Ints, ends: Ints) -> pa.Array:
        return gather(self._buffer, starts, ends)

    def as_file(self) -> Any:
        return pa.BufferReader(self._buffer)

    def release(self) -> None:
        local.release(self._buffer)


def gather(data: pa.Buffer | Array, starts: Ints, ends: Ints) -> pa.Array:
    """Copies ranges in any order, by taking every other piece between their bounds."""
    cuts = np.zeros(2 * len(starts) + 2, np.int64)
    cuts[1:-1:2], cuts[2:-1:2] = starts, ends
    # Arrow reserves room by the mean size of a piece, which it works out from the last bound.
    cuts[-1] = min(3 * int((ends - starts).sum()), len(data))
    return pack_bytes(data, cuts).take(np.arange(1, len(cuts) - 1, 2))


def gather_rows(data: ShardBytes, starts: Ints, ends: Ints, rows: Ints) -> pa.Array:
    """Copies byte ranges after checking their bounds, since the file may be damaged."""
    require_intact((starts >= 0) & (starts <= ends) & (ends <= len(data)), rows)
    return data.gather(starts, ends)


def row_bounds(ends: Array, rows: Ints) -> tuple[Ints, Ints]:
    """Where some rows start and end, if each starts where the one before it ends."""
    return ends[rows - 1] * (rows > 0), ends[rows]


def ends_of(sizes: list[Ints]) -> Ints:
    return offsets_of(np.concatenate(sizes))[1:]


def require_intact(intact: Mask, rows: Ints) -> None:
    if not intact.all():
        raise DamagedRow(f"row {rows[intact.argmin()]} fails its checksum")


def checksums_of(pieces: Iterable[Any], count: int) -> Checksums:
    return np.fromiter(map(google_crc32c.value, pieces), np.uint32, count)


def checksums_between(data: Array, offsets: Ints, head: int = 0, tail: int = 0) -> Checksums:
    """Covers the bytes from each offset to the next, but for `head` and `tail` at their ends."""
    count = len(offsets) - 1
    if count <= _FEW_ROWS or len(data) >= count * _LONG_ROW_BYTES:
        ranges = map(slice, (offsets[:-1] + head).tolist(), (offsets[1:] - tail).tolist())
        return checksums_of(map(data.data.__getitem__, ranges), count)
    rows: pa.Array = pack_bytes(data, offsets)
    if head or tail:
        rows = pc.binary_slice(rows, head, -tail or None)
    return checksums_of(rows.to_numpy(zero_copy_only=False), count)


def join_rows(parts: Sequence[pa.Array | pa.Scalar]) -> pa.Array:
    """Joins the parts of each row."""
    return pc.binary_join_element_wise(*parts, pa.scalar(b"", pa.large_binary()))


def only_where(messages: pa.Array, choice: Ints, present: Mask, blank: bytes = b"") -> pa.Array:
    """Takes `messages[choice]` for each row that is present, and `blank` for the others."""
    if present.all():
        return messages.take(choice)
    with_blank = pa.concat_arrays([messages, pa.array([blank], pa.large_binary())])
    return with_blank.take(np.where(present, choice, len(messages)))


class BlockCutter:
    """Cuts rows into blocks of about `block_bytes`.

    The cuts do not depend on how rows are batched.
    """

    def __init__(self, block_bytes: int) -> None:
        self._block_bytes = block_bytes
        self._waiting: list[pa.RecordBatch] = []
        self._size = 0

    def add(self, batch: pa.RecordBatch, sizes: Ints) -> Iterator[pa.RecordBatch]:
        offsets, start = offsets_of(sizes), 0
        while start < len(sizes):
            full = int(np.searchsorted(offsets, offsets[start] + self._block_bytes - self._size))
            stop = min(full, len(sizes))
            self._waiting.append(batch.slice(start, stop - start))
            self._size += int(offsets[stop] - offsets[start])
            if full == stop:
                yield from self.rest()
            start = stop

    def rest(self) -> Iterator[pa.RecordBatch]:
        waiting, self._waiting, self._size = self._waiting, [], 0
        if waiting:
            yield pa.concat_batches(waiting) if waiting[1:] else waiting[0]


def by_block(rows: Ints, starts: Ints) -> Iterator[tuple[int, Ints]]:
    """Groups sorted rows by block. `starts` has each block's first row, then the number of rows."""
    if len(rows) < len(starts):
        blocks = np.unique(np.searchsorted(starts, rows, "right") - 1)
        cuts = np.searchsorted(rows, starts[blocks]).tolist()
        return zip(blocks.tolist(), np.split(rows, cuts[1:]), strict=False)
    ends = np.searchsorted(rows, starts)
    return ((n, rows[ends[n] : ends[n + 1]]) for n in np.flatnonzero(np.diff(ends)).tolist())


class SharedCache:
    """A least-recently-used cache that is bounded in bytes, and that threads may share."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.clear()
        # Another thread may hold the lock at the moment when a DataLoader forks its workers.
        os.register_at_fork(after_in_child=self.clear)

    def clear(self) -> None:
        self._entries = LRUCache[Hashable, tuple[Any, int]](self._max_bytes, lambda pair: pair[1])
        self._lock = threading.Lock()

    def get(self, key: Hashable, load: Callable[[], T], size_of: Callable[[T], int]) -> T:
        if (value := self.find(key)) is None:
            value = load()
            self.keep(key, value, size_of(value))
        return value

    def find(self, key: Hashable) -> Any:
        with self._lock:
            return self._entries[key][0] if key in self._entries else None

    def drop(self, key: Hashable) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def keep(self, key: Hashable, value: Any, size: int) -> None:
        if size <= self._max_bytes:
            with self._lock:
                self._entries[key] = value, size


CACHE, PAGES = SharedCache(CACHE_BYTES), SharedCache(PAGE_CACHE_BYTES)
