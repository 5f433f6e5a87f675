"""The step that leaves out later copies of a row."""

import abc
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Mask
from shardmill.chunks import Chunk
from shardmill.options import OneOrMore
from shardmill.transforms.rows.keyed import Exchanged, KeyedStep, keys_of
from shardmill.transforms.rows.lookup import Lookup, places_of
from shardmill.transforms.rows.steps import Piece, RowStep


class Deduplication(RowStep):
    """A keyed step that only leaves out rows, so a variant may have it and a sample skip it."""

    @abc.abstractmethod
    def is_first(self, batch: pa.RecordBatch, lookup: Lookup) -> Mask: ...


class Dedup(KeyedStep, Deduplication):
    """Keeps the first of the rows that agree in the columns `by`. It costs one more pass.

    It compares 128-bit hashes. Among a trillion rows, the chance that any two different ones
    collide is about 10⁻¹⁵.
    """

    name = "dedup"

    by: OneOrMore | None = None
    """The columns to compare. By default all that the rows have at this step."""

    def columns(self) -> tuple[str, ...] | None:
        return self.by

    def exchanged(self, chunk: Chunk) -> pa.RecordBatch:
        batch = chunk.batch
        return pa.record_batch(
            places_of(batch) | keys_of(batch.select(self.by).columns, len(batch))
        )

    def resolve(self, rows: Exchanged, others: Exchanged) -> Iterator[pa.RecordBatch]:
        """Finds the later copies."""
        for batch, keys in rows.by_key():
            items, ids, rest = (batch[name].to_numpy() for name in ("item", "id", "rest"))
            order = np.lexsort([items, ids, rest, keys])
            is_later = (np.diff(keys[order]) == 0) & (np.diff(rest[order]) == 0)
            yield batch.select(["id", "item"]).take(order[1:][is_later])

    def apply(self, chunk: Chunk, lookup: Lookup) -> Iterator[Piece]:
        yield Piece(chunk.keep(self.is_first(chunk.batch, lookup)))

    def is_first(self, batch: pa.RecordBatch, lookup: Lookup) -> Mask:
        pieces = lookup.pieces(Chunk.of(batch), batch.slice(0, 0))
        return np.concatenate([matches.counts == 0 for _, matches in pieces])
