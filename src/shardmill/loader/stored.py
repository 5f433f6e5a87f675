"""The root of a chain whose rows are stored, and can be read in any order."""

import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self

import cachetools
import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Ints
from shardmill.arrow.hashing import Hashes, digest
from shardmill.arrow.types import element_type, is_sequence, list_depth, type_name
from shardmill.dataset.index import extent_name
from shardmill.dataset.reader import StoredSplit
from shardmill.io_connectors.formats.tfrecord.format import RecordSink
from shardmill.io_connectors.formats.tfrecord.varints import LONG_RUN_BYTES
from shardmill.loader.epochs import Epoch, row_keys
from shardmill.loader.gaps import Gap
from shardmill.loader.node import Blocks, Demand, Node, Shuffle, State, blocks_by_position
from shardmill.loader.provenance import Provenance
from shardmill.loader.read_ahead import stop_if_abandoned
from shardmill.loader.rows import HoldingRows, Rows
from shardmill.loader.steps.shuffle import shuffle_by_position
from shardmill.threads import map_waiting


class RowSource(Protocol):
    """Numbered rows, as `StoredSplit` has them. It must pickle, and be safe in several threads."""

    @property
    def schema(self) -> pa.Schema: ...

    @property
    def row_bytes(self) -> float: ...

    def __len__(self) -> int: ...

    def read(self, rows: Ints, columns: Sequence[str]) -> pa.RecordBatch:
        """The rows come in any order, and may repeat or be none."""

    def read_index(self, rows: Ints, names: Sequence[str]) -> pa.RecordBatch:
        """Is asked only for the list lengths of the columns in `Stored.measured`."""


class BlockCache:
    """A `RowSource` that reads whole blocks of another, and keeps those that are being mixed."""

    def __init__(self, source: RowSource, how: Shuffle) -> None:
        self.schema = source.schema
        self.row_bytes = source.row_bytes
        self.block_rows = max(int((how.block_size or 0) / max(self.row_bytes, 1)), 1)
        self._source = source
        # Blocks of shards stay encoded: every rank reads them, but each decodes only its own rows.
        self._split = source if isinstance(source, StoredSplit) else None
        self._how = how
        # One read may span two stretches of blocks, and each begins and ends within a block.
        self._capacity = 2 * (how.blocks + 2)
        self._blocks = cachetools.LRUCache[int, dict[tuple[str, ...], pa.RecordBatch]](
            self._capacity
        )
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockCache, (self._source, self._how)

    def __len__(self) -> int:
        return len(self._source)

    def read_index(self, rows: Ints, names: Sequence[str]) -> pa.RecordBatch:
        return self._source.read_index(rows, names)

    def read(self, rows: Ints, columns: Sequence[str]) -> pa.RecordBatch:
        if not len(rows):
            return self._source.read(rows, columns)
        numbers, within = np.divmod(rows, self.block_rows)
        order = np.argsort(numbers, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)
        # The blocks that are needed last stay longest, since the next read goes on with them.
        groups.sort(key=lambda own: own[-1])
        if self._split and self._split.folder.is_remote:
            missing = [n for own in groups if (n := numbers[own[0]]) not in self._blocks]
            map_waiting(lambda n: self._block(n, tuple(columns)), missing[: self._capacity // 2])
        parts = [self._block(numbers[own[0]], tuple(columns)).take(within[own]) for own in groups]
        joined = pa.concat_batches(self._split.sink.alike(parts) if self._split else parts)
        joined = joined.take(np.argsort(np.concatenate(groups)))
        return self._split.sink.decode(joined, self.schema, columns) if self._split else joined

    def _block(self, number: int, columns: tuple[str, ...]) -> pa.RecordBatch:
        with self._lock:
            by_columns = self._blocks.setdefault(number, {})
        if columns not in by_columns:
            by_columns[columns] = self._read_block(number, columns)
        return by_columns[columns]

    def _read_block(self, number: int, columns: Sequence[str]) -> pa.RecordBatch:
        stop_if_abandoned()
        start = number * self.block_rows
        rows = np.arange(start, min(start + self.block_rows, len(self)))
        return (self._split.read_encoded if self._split else self._source.read)(rows, columns)


@dataclass(frozen=True, eq=False)
class Stored(Node[Rows]):
    """The first node of a chain over a built split."""

    source: RowSource
    key: str
    """Changes when the rows do."""
    measured: frozenset[str] = frozenset()
    """The columns whose list lengths are in the index. Others are loaded to find theirs."""
    paths: tuple[str, ...] = ()
    limit: int | None = None
    """How many of the rows it has, if not all."""
    numbering: Callable[[Ints], Ints] = np.asarray
    """Gives the numbers that some of its rows have in the shards."""
    gaps: Sequence[Gap] = ()
    provenance: Provenance | None = None

    @classmethod
    def of_split(cls, split: StoredSplit) -> "Stored":
        columns = [(column.name, type_name(column.type)) for column in split.schema]
        rows, checksums = split.shards.numbers("rows").tolist(), split.shards.texts("data.sha256")
        key, root = digest(columns, list(zip(rows, checksums, strict=True))), split.folder.path("")
        paths = tuple(root + path for path in split.shards.texts("data.path"))
        return cls(split, key, frozenset(split.schema.names), paths)

    @property
    def schema(self) -> pa.Schema:
        return self.source.schema

    @cached_property
    def row_bytes(self) -> float:
        return self.source.row_bytes

    @property
    def has_long_varints(self) -> bool:
        source = self.source
        is_records = isinstance(source, StoredSplit) and isinstance(source.sink, RecordSink)
        lists = (element_type(kind) for kind in self.schema.types if is_sequence(kind))
        return (
            is_records and self.row_bytes > LONG_RUN_BYTES and any(map(pa.types.is_integer, lists))
        )

    @property
    def content(self) -> str:
        return self.key

    @property
    def files(self) -> list[str]:
        return list(self.paths)

    @property
    def length(self) -> int:
        return len(self.source) if self.limit is None else self.limit

    @property
    def loads_independently(self) -> bool:
        # The caches of blocks and of pages in memory count on the order. Variants have threads.
        split = self.source
        return isinstance(split, StoredSplit) and bool(
            split.disk_cache or not split.folder.is_remote
        )

    @property
    def indexed(self) -> bool:
        return True

    def describe(self) -> str:
        return "open()"

    def at(self, positions: Ints, epoch: Epoch) -> Rows:
        return StoredRows(self, positions, row_keys(positions, epoch))

    def blocks(self, state: State, epoch: Epoch, demand: Demand) -> Blocks[Rows]:
        return blocks_by_position(self, state, epoch, demand)

    def shuffled(self, how: Shuffle) -> Node[Rows]:
        return shuffle_by_position(self, how)

    def in_blocks(self, how: Shuffle) -> tuple[Node[Rows], int]:
        cache = BlockCache(self.source, how)
        return replace(self, source=cache), cache.block_rows


def warn_of_slow_shuffle(node: Node[Rows]) -> None:
    """For `Dataset.shuffle` to call. Python shows a warning once for the line that caused it."""
    for root in node.walk():
        split = root.source if isinstance(root, Stored) else None
        if isinstance(split, StoredSplit) and split.random_rows_are_slow:
            warnings.warn(
                f"{split.folder}: these shards are compressed and too large to keep in memory, so "
                "a shuffle of all rows decompresses a block for almost every row. Call "
                'shuffle(seed, block_size="4MiB"), or reshard to an uncompressed format.',
                stacklevel=3,
            )
        elif isinstance(split, StoredSplit) and split.random_rows_are_far:
            warnings.warn(
                f"{split.folder}: these shards are too large to keep here, so a shuffle of all "
                'rows makes a request for almost every row. Call shuffle(seed, block_size="4MiB"), '
                "or open the dataset with a cache_dir and a cache_size that holds it.",
                stacklevel=3,
            )


@dataclass(frozen=True, eq=False)
class StoredRows(HoldingRows):
    root: Stored
    numbers: Ints
    row_keys: Hashes

    def __len__(self) -> int:
        return len(self.numbers)

    def choose(self, positions: Ints) -> Self:
        return replace(self, numbers=self.numbers[positions], row_keys=self.row_keys[positions])

    def fetch(self, columns: Sequence[str]) -> pa.RecordBatch:
        return self.root.source.read(self.numbers, columns)

    def extents(self, column: str) -> list[Ints]:
        if column in self.held or column not in self.root.measured or not len(self):
            return super().extents(column)
        axes = range(list_depth(self.root.schema.field(column).type))
        names = [extent_name(column, axis) for axis in axes]
        index = self.root.source.read_index(self.numbers, names)
        return [lengths.to_numpy().astype(np.int64) for lengths in index.columns]

    def keys(self) -> Hashes:
        return self.row_keys
