"""Moves rows between workers by bucket, through spill files in Arrow's format.

A worker appends batches to a spill file of its own, each for one bucket. Only the places of those
batches pass through the runner. The worker that gets a bucket reads them back.
"""

import collections
import itertools
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import xxhash

from shardmill import storage
from shardmill.arrow.arrays import batch_from_bytes, batch_to_bytes
from shardmill.arrow.hashing import Hashes
from shardmill.threads import map_waiting

BUCKET_BYTES = 256 << 20
"""How much of a bucket a worker holds at a time."""
RUN_BYTES = 64 << 20
"""How much a worker should gather before it spills by key, so that the slices are not tiny."""
MOST_BUCKETS = 512
_MOST_BYTES_INLINE = 256 << 10
_KEY = "key"

Unify = Callable[[Sequence[pa.RecordBatch]], Sequence[pa.RecordBatch]]
"""Gives batches one schema."""


@dataclass(frozen=True)
class Slice:
    """One batch in a spill file, or in `data` if the file would be tiny."""

    bucket: int
    order: tuple[int, int]
    """Sorts a bucket's slices the same way in every run."""
    start: int
    size: int
    keys: tuple[int, int] = (0, 0)
    """The least and the greatest, if the rows have keys."""
    path: str = ""
    data: bytes = b""

    def read(self) -> pa.RecordBatch:
        if not self.path:
            return batch_from_bytes(self.data)
        if storage.is_url(self.path):
            span = range(self.start, self.start + self.size)
            return batch_from_bytes(storage.store_of(self.path).read_range(self.path, span))
        with storage.open_read(self.path) as file:
            file.seek(self.start)
            return batch_from_bytes(file.read(self.size))


class Spill:
    """The file that one call of a stage's function writes. Without a folder it stays in memory."""

    def __init__(self, folder: str | None, origin: int | None) -> None:
        """`origin` is the number of the work. Where there is none, slices sort by their content."""
        self._folder = folder
        self._origin = origin
        self._slices: list[Slice] = []
        self._size = 0
        self._file: storage.NewFile | None = None

    def add(self, bucket: int, batch: pa.RecordBatch, keys: tuple[int, int] = (0, 0)) -> int:
        """Returns the size in bytes."""
        data = batch_to_bytes(batch)
        if self._origin is None:
            order = xxhash.xxh64_intdigest(data), uuid.uuid4().int
        else:
            order = self._origin, len(self._slices)
        self._slices.append(Slice(bucket, order, self._size, len(data), keys, data=data))
        self._size += len(data)
        if self._folder and self._size > _MOST_BYTES_INLINE:
            first = -1 if self._file else 0
            self._file = self._file or storage.NewFile(self._folder, is_scratch=True)
            for each in self._slices[first:]:
                self._file.write(each.data)
            self._slices[first:] = [replace(each, data=b"") for each in self._slices[first:]]
        return len(data)

    def add_by_key(
        self, batch: pa.RecordBatch, keys: Hashes, starts: Hashes, sorts: bool = False
    ) -> None:
        """Sends each row to the bucket of its key. `starts` has each bucket's least key.

        A slice's rows keep their order, unless it `sorts` them by key.
        """
        buckets = np.searchsorted(starts, keys, "right") - 1
        # NumPy sorts 16-bit numbers in linear time.
        by = keys if sorts else buckets.astype(np.min_scalar_type(len(starts)))
        order = np.argsort(by, kind="stable")
        batch, ends = batch.append_column(_KEY, pa.array(keys)), np.cumsum(np.bincount(buckets))
        for bucket, rows in enumerate(np.split(order, ends[:-1])):
            if len(rows):
                own = keys[rows]
                self.add(bucket, batch.take(rows), (int(own.min()), int(own.max())))

    def add_all_by_key(
        self, batches: Iterable[tuple[pa.RecordBatch, Hashes]], starts: Hashes, sorts: bool = False
    ) -> None:
        """Gathers some first, so that the slices are not tiny."""
        waiting, size = list[tuple[pa.RecordBatch, Hashes]](), 0
        for each in itertools.chain(batches, [None]):
            if each is not None:
                waiting.append(each)
                size += each[0].nbytes + each[1].nbytes
            if waiting and (each is None or size > RUN_BYTES):
                rows = pa.concat_batches([batch for batch, _ in waiting])
                keys, waiting, size = np.concatenate([own for _, own in waiting]), [], 0
                self.add_by_key(rows, keys, starts, sorts)
                del rows, keys

    def finish(self) -> list[Slice]:
        if not (self._folder and self._file):
            return self._slices
        self._file.finish(name := f"{uuid.uuid4().hex}.arrows")
        return [replace(each, path=os.path.join(self._folder, name)) for each in self._slices]

    def discard(self) -> None:
        if self._file:
            self._file.discard()


@dataclass(frozen=True)
class Bucket:
    number: int
    slices: Sequence[Slice]

    @classmethod
    def of(cls, number: int, slices: Iterable[Slice]) -> "Bucket":
        """Takes each slice once, even if a runner has done some work twice."""
        distinct = {each.order: each for each in slices}
        return cls(number, [distinct[order] for order in sorted(distinct)])

    @property
    def size(self) -> int:
        return sum(each.size for each in self.slices)

    def batches(self) -> Iterator[pa.RecordBatch]:
        """One at a time, in the order of the work that added them."""
        return (each.read() for each in self.slices)

    def by_key(self, unify: Unify = list) -> Iterator[tuple[pa.RecordBatch, Hashes]]:
        """Gives each of `parts` as one batch, and its keys."""
        for batches in self.parts():
            whole = pa.concat_batches(unify(batches))
            batches.clear()
            yield _keyed(whole)

    def parts(self) -> Iterator[list[pa.RecordBatch]]:
        """Gives rows that were added by key in parts that fit in memory. The last column has keys.

        Each part has every row of a range of keys, in no order, and the ranges rise. A bucket that
        is too large is spilled once more, so only the rows of a single key can pass the budget.
        """
        low, high = min(s.keys[0] for s in self.slices), max(s.keys[1] for s in self.slices)
        paths = [each.path for each in self.slices if each.path]
        if self.size <= BUCKET_BYTES or low == high or not paths:
            read = map_waiting if paths and storage.is_url(paths[0]) else map
            yield list(read(Slice.read, self.slices))
            return
        spill = Spill(os.path.dirname(paths[0]), 0)
        count = min(2 * self.size // BUCKET_BYTES + 1, MOST_BUCKETS)
        try:
            for batch in self.batches():
                spill.add_by_key(*_keyed(batch), even_starts(count, low, high))
            slices = spill.finish()
        finally:
            spill.discard()
        for bucket in buckets_of(slices):
            yield from bucket.parts()
        if slices[0].path:
            storage.remove(slices[0].path)


def _keyed(batch: pa.RecordBatch) -> tuple[pa.RecordBatch, Hashes]:
    last = batch.num_columns - 1
    return batch.remove_column(last), batch.column(last).to_numpy()


def buckets_of(slices: Iterable[Slice]) -> list[Bucket]:
    found = collections.defaultdict[int, list[Slice]](list)
    for each in slices:
        found[each.bucket].append(each)
    return [Bucket.of(number, found[number]) for number in sorted(found)]


def even_starts(count: int, low: int = 0, high: int = 2**64 - 1) -> Hashes:
    """The least keys of buckets that share a range of keys evenly."""
    return np.array([low + (high + 1 - low) * n // count for n in range(count)], np.uint64)
