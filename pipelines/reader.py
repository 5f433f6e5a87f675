"""Reads a task's rows, numbers them, and checks that a database gives the same ones each time."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import null_mask
from shardmill.arrow.hashing import Hashes, digest, hash_rows, mix, seed_from
from shardmill.chunks import Chunk, coalesce
from shardmill.errors import DataError
from shardmill.io_connectors.scan import Scan, Task
from shardmill.io_connectors.source import Partition, Source, UnversionedSource
from shardmill.transforms.rows.lookup import ID
from shardmill.transforms.rows.steps import POSITION

ROW_BITS = 40
"""A row's id is its partition's number, followed by this many bits of its own number there."""
_NULL = np.uint64(0x9E3779B97F4A7C15)


class Store(Protocol):
    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, content: bytes) -> None: ...


@dataclass(frozen=True)
class InMemory:
    entries: dict[str, bytes] = field(default_factory=dict)

    def get(self, key: str) -> bytes | None:
        return self.entries.get(key)

    def put(self, key: str, content: bytes) -> None:
        self.entries[key] = content


@dataclass
class _Seen:
    rows: int = 0
    rejects: int = 0
    content: int = 0
    """A sum of the rows' hashes, which their order does not change."""
    order: int = 0

    def add(self, chunk: Chunk) -> None:
        hashes = content_hashes(chunk.batch)
        places = np.arange(self.rows, self.rows + len(hashes), dtype=np.uint64)
        self.content = (self.content + int(hashes.sum())) % 2**64
        self.order = (self.order + int(mix(hashes + places).sum())) % 2**64
        self.rows, self.rejects = self.rows + len(hashes), self.rejects + len(chunk.rejects)


@dataclass(frozen=True)
class RowChecksums:
    """The first pass over a partition stores a count and a digest, and later ones compare."""

    store: Store
    """Shared by all workers, since any of them may make the next pass."""
    keys: Sequence[str]
    """For each source, how its rows are read."""
    minds_order: bool

    def read(
        self, scan: Scan, task: Task, later: Sequence[Partition]
    ) -> Iterator[tuple[int, Chunk]]:
        """Like `Scan.read`. A difference shows at the task's end."""
        seen = [_Seen() for _ in task.partitions]
        for position, chunk in scan.read(task, later):
            seen[position].add(chunk)
            yield position, chunk
        for partition, now in zip(task.partitions, seen, strict=True):
            entry = digest("seen", self.keys[task.source], self.minds_order, partition.fingerprint)
            if (stored := self.store.get(entry)) is None:
                self.store.put(entry, json.dumps(astuple(now)).encode())
            else:
                self._compare(scan.sources[task.source], partition, _Seen(*json.loads(stored)), now)

    def _compare(self, source: Source[Any], partition: Partition, first: _Seen, now: _Seen) -> None:
        if (first.rows, first.rejects, first.content) != (now.rows, now.rejects, now.content):
            counts = first.rows + first.rejects, now.rows + now.rejects
            how = "some have other values"
            if counts[0] != counts[1]:
                how = "there were {:,}, and now there are {:,}".format(*counts)
            advice = (
                "Run it again, on a copy that is at rest or with a where that leaves out the rows "
                "that change. A query must not depend on the time or on chance."
            )
            if isinstance(source, UnversionedSource) and source.version is not None:
                advice = "The source's version says that they stay the same. Give it a new one."
            raise DataError(f"{partition.label}: the rows changed between passes: {how}. {advice}")
        if self.minds_order and first.order != now.order:
            raise DataError(
                f"{partition.label}: two passes gave the rows in different orders, and a step "
                "or op of the recipe knows a row by its place. Sort them, in a sql source with "
                "order_by, or do that work in the query."
            )


@dataclass(frozen=True)
class TaskReader:
    scan: Scan
    is_numbered: bool = False
    """Whether rows carry their ids and positions, which keyed steps and `sample` need."""
    checksums: RowChecksums | None = None
    """For the sources that cannot promise the same rows in each pass."""

    def chunks(self, task: Task, later: Sequence[Partition] = ()) -> Iterator[Chunk]:
        """`later` is as for `Scan.read`."""
        if self.checksums and not self.scan.sources[task.source].replays_in_order:
            read = self.checksums.read(self.scan, task, later)
        elif self.is_numbered:
            read = self.scan.read(task, later)
        else:
            return coalesce(self.scan.read_rows(task, later), task.largest_partition)
        chunks = _numbered(task, read) if self.is_numbered else (chunk for _, chunk in read)
        return coalesce(chunks, task.largest_partition)

    def no_rows(self) -> Chunk:
        """A chunk with the columns that `chunks` gives."""
        hidden = [pa.field(name, pa.uint64()) for name in (ID, POSITION) if self.is_numbered]
        return Chunk.of(pa.RecordBatch.from_pylist([], pa.schema([*self.scan.schema, *hidden])))


def _numbered(task: Task, read: Iterable[tuple[int, Chunk]]) -> Iterator[Chunk]:
    current = rows = 0
    for position, chunk in read:
        rows, current = rows if position == current else 0, position
        numbers = np.arange(rows, rows + len(chunk.batch), dtype=np.uint64)
        rows += len(numbers)
        ids = numbers | np.uint64(task.first_partition + position << ROW_BITS)
        positions = mix(numbers + seed_from(task.partitions[position].label))
        batch = chunk.batch.append_column(ID, pa.array(ids))
        yield replace(chunk, batch=batch.append_column(POSITION, pa.array(positions)))


def content_hashes(batch: pa.RecordBatch) -> Hashes:
    """Of each row's values. Numbers and moments go by their bits, which is faster than as text."""
    others = [column for column in batch.columns if not _has_plain_bits(column.type)]
    hashes = hash_rows(others, 0) if others else np.zeros(len(batch), np.uint64)
    for column in batch.columns:
        if _has_plain_bits(column.type):
            bits = column.view(pa.type_for_alias(f"uint{column.type.bit_width}")).fill_null(0)
            hashes = mix(hashes + bits.to_numpy().astype(np.uint64))
            hashes += null_mask(column) * _NULL
    return mix(hashes)


def _has_plain_bits(kind: pa.DataType) -> bool:
    is_plain = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_temporal(kind)
    return is_plain and kind.bit_width <= 64
