"""The interface of a shard format, which writes rows to a shard and reads any of them back."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Array, Ints
from shardmill.options import Plugin, Registry
from shardmill.storage import NewFile


class DamagedRow(Exception):
    """Raised by a reader for a row that fails its checksum. The caller adds the shard's name."""


class ShardWriter(abc.ABC):
    @abc.abstractmethod
    def append(self, encoded: pa.RecordBatch) -> None:
        """Writes rows as `Sink.encode` gives them."""

    @abc.abstractmethod
    def finish(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Writes what is left, and returns what the reader needs besides the file itself.

        That is arrays with an entry for each row, by name, and any other facts as JSON.
        """

    def companion(self) -> tuple[str, bytes] | None:
        """After `finish`: the suffix and content of a file that must lie beside the shard."""
        return None

    def close(self) -> None:  # noqa: B027 - most writers hold nothing
        """Frees what it holds, whether or not it has finished."""


class ShardBytes(abc.ABC):
    """A shard's content, read from a disk or fetched from object storage as it is needed."""

    may_wait = False
    """Whether the next read is likely to need a request."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def between(self, start: int, stop: int) -> pa.Buffer: ...

    @abc.abstractmethod
    def gather(self, starts: Ints, ends: Ints) -> pa.Array:
        """Copies ranges that lie within the shard."""

    @abc.abstractmethod
    def as_file(self) -> Any: ...

    def items(self, dtype: np.dtype[Any], start: int, positions: Ints) -> Array:
        """Copies some items of the array that begins at `start`."""
        starts = start + positions * dtype.itemsize
        copied = self.gather(starts, starts + dtype.itemsize).buffers()[2]
        return np.frombuffer(copied, dtype, len(positions))

    def release(self) -> None:  # noqa: B027 - only a file on a disk holds anything
        """Called after each read, to close the file or take its mapped pages out of memory."""

    def forget(self) -> None:  # noqa: B027 - only what was fetched has a copy
        """Drops any cached copy."""


class ShardReader(Protocol):
    def take(self, rows: Ints, columns: Sequence[str]) -> pa.RecordBatch:
        """Verifies and returns the rows at sorted indexes, still encoded, with at least `columns`.

        Several threads may call it at once. The result is a copy, which a user may write to.
        """


class Sink(Plugin):
    """A format of shards.

    Rows pass through an encoded form, a batch with one row for each, which can be cut, joined and
    copied between shards without being decoded.
    """

    suffix: ClassVar[str]

    least_value_bytes: ClassVar[int] = 0
    """The fixed overhead of each encoded value, where that is large."""

    @property
    def random_rows_are_costly(self) -> bool:
        """Whether reading one row decompresses many, so that rows are best read in runs."""
        return False

    def uncompressed(self) -> "Sink":
        """A format for the same rows that is cheap to read again, for those that are regrouped."""
        return self

    def file_suffix(self) -> str:
        return self.suffix

    def check(self, schema: pa.Schema) -> None:
        """Raises `RecipeError` for a column that the format cannot hold exactly."""

    def parse_spec(self, schema: pa.Schema) -> dict[str, Any]:
        """Tells other programs, through the manifest, how to read the shards."""
        return {}

    @abc.abstractmethod
    def encode(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Encodes rows.

        The result must not depend on the sink's options, so shards can share it.
        """

    @abc.abstractmethod
    def sizes(self, encoded: pa.RecordBatch, schema: pa.Schema) -> Ints:
        """About how many bytes each row will take, before any compression."""

    def alike(self, parts: Sequence[pa.RecordBatch]) -> Sequence[pa.RecordBatch]:
        """Gives encoded rows from several shards one schema, so that they can be joined."""
        return parts

    @abc.abstractmethod
    def decode(
        self, encoded: pa.RecordBatch, schema: pa.Schema, columns: Sequence[str]
    ) -> pa.RecordBatch:
        """Undoes `encode` for the chosen columns of a dataset that has `schema`."""

    @abc.abstractmethod
    def writer(self, file: NewFile, schema: pa.Schema, name: str) -> ShardWriter:
        """Starts a shard. `name` is unique among the dataset's shards."""

    @abc.abstractmethod
    def reader(
        self, data: ShardBytes, index: pa.RecordBatch, facts: dict[str, Any], schema: pa.Schema
    ) -> ShardReader:
        """Opens a shard's bytes with what its writer returned."""


SINKS: Registry[Sink] = Registry("sink", Sink, "shardmill.io_connectors.formats", "format")
