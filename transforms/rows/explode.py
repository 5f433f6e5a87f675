"""The step that makes a row of each item of a list."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import unpack_lists
from shardmill.arrow.types import is_sequence, type_name
from shardmill.chunks import Chunk
from shardmill.errors import RecipeError, quote
from shardmill.transforms.rows.lookup import Lookup
from shardmill.transforms.rows.steps import Piece, RowStep, repeated, with_column


class Explode(RowStep):
    """Repeats a row for each item of a list, which takes the list's place.

    An empty or null list gives no row, and a null item gives one.
    """

    name = "explode"
    replaces = True

    column: str
    """A column of lists."""

    def columns(self) -> tuple[str, ...]:
        return (self.column,)

    def adds(self) -> tuple[str, ...]:
        return (self.column,)

    @property
    def repeats(self) -> bool:
        return True

    def apply(self, chunk: Chunk, lookup: Lookup) -> Iterator[Piece]:
        items, offsets = unpack_lists(self._lists(chunk.batch))
        others = with_column(chunk.batch, self.column, pa.nulls(len(chunk.batch)))
        values = pa.record_batch({self.column: items})
        return repeated(replace(chunk, batch=others), np.diff(offsets), values, offsets)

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
