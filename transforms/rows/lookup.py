"""What an exchange has found for some rows, by their places."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Ints
from shardmill.arrow.hashing import Hashes
from shardmill.chunks import Chunk

ID = "\0id"
"""A column of numbers that rise through all sources. Rows carry it if a step `goes_by_place`."""
ITEM = "\0item"
"""After a step that repeats rows, this numbers those that share an id."""


def places_of(batch: pa.RecordBatch) -> dict[str, pa.Array]:
    """The columns `id` and `item` of the rows that are exchanged, and of what is found for them."""
    has_items = ITEM in batch.schema.names
    items = batch[ITEM] if has_items else pa.array(np.zeros(len(batch), np.uint32))
    return {"id": batch[ID], "item": items}


class Part(Protocol):
    @property
    def keys(self) -> tuple[int, int]:
        """Its least id and its greatest."""

    def read(self) -> pa.RecordBatch: ...


class Matches(NamedTuple):
    """For each row of a batch, `counts` rows of `found` from its `first` on."""

    found: pa.RecordBatch
    first: Ints
    counts: Ints

    def take(self, names: Iterable[str]) -> list[pa.Array]:
        """Each row's first match, or null."""
        found, first = self.found.select(list(names)), self.first
        if len(first) and self.counts.all() and (np.diff(first) == 1).all():
            return found.slice(first[0], len(first)).columns
        return found.take(pa.array(first, mask=self.counts == 0)).columns


@dataclass(frozen=True, eq=False)
class Lookup:
    parts: Sequence[Part] = ()
    """In the order of their places. One has all that was found for an id."""
    keys: Mapping[int, str] = field(default_factory=dict)
    """By the number of a partition, a key of what was found for its rows."""
    owner: object = None
    """Keeps a temporary folder with the parts from being removed."""

    @classmethod
    def joined(cls, lookups: Sequence["Lookup"]) -> "Lookup":
        keys = {number: key for each in lookups for number, key in each.keys.items()}
        return cls([part for each in lookups for part in each.parts], keys)

    def __reduce__(self) -> tuple[object, ...]:
        return Lookup, (self.parts, self.keys)

    def pieces(self, chunk: Chunk, nothing: pa.RecordBatch) -> Iterator[tuple[Chunk, Matches]]:
        """One for each part that the rows reach, since what was found may be much larger than they.

        `nothing` is what is found for no rows.
        """
        if not (self.parts and (rows := len(chunk.batch))):
            none = np.zeros(len(chunk.batch), np.int64)
            yield chunk, Matches(nothing, none, none)
            return
        owners = np.searchsorted(self._starts, chunk.batch[ID].to_numpy(), "right")
        starts = np.flatnonzero(np.diff(owners, prepend=-1)).tolist()
        for start, stop in zip(starts, [*starts[1:], rows], strict=True):
            piece = chunk.slice(start, stop - start)
            yield piece, _matches(self._read(int(owners[start])), piece.batch)

    @functools.cached_property
    def _starts(self) -> Hashes:
        return np.array([part.keys[0] for part in self.parts[1:]], np.uint64)

    @functools.cached_property
    def _last_read(self) -> list[tuple[int, pa.RecordBatch | None]]:
        return [(-1, None)]

    def _read(self, number: int) -> pa.RecordBatch:
        if (last := self._last_read[0])[0] != number:
            self._last_read[0] = last = number, self.parts[number].read()
        return last[1]


def _matches(found: pa.RecordBatch, batch: pa.RecordBatch) -> Matches:
    theirs, ours = found["id"].to_numpy(), batch[ID].to_numpy()
    if ITEM in batch.schema.names:
        # An id's rank leaves room for the item in one number.
        ranks = np.searchsorted(theirs, ours)
        is_there = np.take(theirs, ranks, mode="clip") == ours
        ours = np.where(is_there, ranks << 32 | batch[ITEM].to_numpy(), -1)
        theirs = np.searchsorted(theirs, theirs) << 32 | found["item"].to_numpy()
    first = np.searchsorted(theirs, ours)
    return Matches(found, first, np.searchsorted(theirs, ours, "right") - first)
