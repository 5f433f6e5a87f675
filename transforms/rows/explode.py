"""The step that makes a row of each item of a list."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import unpack_lists
from shardmill.arrow.hashing import derive
from shardmill.arrow.types import is_sequence, type_name
from shardmill.chunks import Chunk
from shardmill.errors import RecipeError, quote
from shardmill.limits import BATCH_BYTES
from shardmill.transforms.rows.steps import POSITION, RowStep, with_column


class Explode(RowStep):
    """Repeats a row for each item of a list, which takes the list's place.

    An empty or null list gives no row, and a null item gives one.
    """

    name = "explode"
    replaces = True

    column: str

    def columns(self) -> tuple[str, ...]:
        return (self.column,)

    def adds(self) -> tuple[str, ...]:
        return (self.column,)

    def rows_added(self, batch: pa.RecordBatch) -> int:
        offsets = unpack_lists(self._lists(batch))[1]
        return int(offsets[-1]) - int(np.count_nonzero(np.diff(offsets)))

    def apply(self, chunk: Chunk) -> Iterator[Chunk]:
        """In pieces, since the other columns may be long and are repeated for each item."""
        items, offsets = unpack_lists(self._lists(chunk.batch))
        others = replace(
            chunk, batch=with_column(chunk.batch, self.column, pa.nulls(len(chunk.batch)))
        )
        step = max(BATCH_BYTES * len(chunk.batch) // max(others.batch.nbytes, 1), 1)
        for start in range(0, max(len(items), 1), step):
            places = np.arange(start, min(start + step, len(items)))
            piece = others.take(rows := np.searchsorted(offsets, places, "right") - 1)
            batch = with_column(piece.batch, self.column, items.slice(start, step))
            if POSITION in batch.schema.names:
                positions = derive(batch[POSITION].to_numpy(), places - offsets[rows])
                batch = with_column(batch, POSITION, pa.array(positions))
            yield replace(piece, batch=batch, rejects=() if start else piece.rejects)

    def _lists(self, batch: pa.RecordBatch) -> pa.Array:
        lists = batch[self.column]
        if pa.types.is_null(lists.type):
            return pa.nulls(len(lists), pa.list_(pa.null()))
        if not is_sequence(lists.type):
            raise RecipeError(
                f"explode takes a column of lists, but {quote(self.column)} is "
                f"{type_name(lists.type)}. Make one with derive, as string_split(text, ',') does."
            )
        return lists
