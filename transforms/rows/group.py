"""The step that makes one row of all rows with the same key."""

from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from shardmill.arrow.arrays import with_nulls
from shardmill.chunks import Chunk
from shardmill.errors import RecipeError, quote
from shardmill.options import OneOrMore
from shardmill.transforms.rows.aggregates import AggregateColumns, Aggregates, aggregates_of
from shardmill.transforms.rows.database import scratch
from shardmill.transforms.rows.expression import readable
from shardmill.transforms.rows.keyed import Exchanged, KeyedStep, keys_of
from shardmill.transforms.rows.lookup import ID, ITEM, Lookup, places_of
from shardmill.transforms.rows.steps import POSITION, Piece, with_column

_ORDERED = """
    select rows.* replace (firsts.id as id, firsts.item as item)
    from exchanged as rows join (
        select key, rest, min(id) as id, arg_min(item, (id::hugeint << 32) + item) as item
        from exchanged group by key, rest
    ) as firsts using (key, rest)
    order by key, rest, {} rows.id, rows.item
"""


class Group(KeyedStep):
    """Gives one row for each key, with only `by` and `columns`. It costs one more pass.

    The row takes the place of the key's first. Sources that name splits are grouped apart.

    The other rows of a key are counted as filtered. A later split by `fractions` goes by the
    group's key, unless it has a `by`.
    """

    name = "group"
    replaces = True

    by: OneOrMore
    """The key. Null is a value like any other."""
    order_by: str | None = None
    """The order in which aggregates see the rows, nulls last. Ties stay in the sources' order."""
    columns_: AggregateColumns = Field(alias="columns")
    """By name, an expression with any of DuckDB's aggregates, such as `list(item)`."""

    @model_validator(mode="after")
    def _has_one_value_for_a_key(self) -> Self:
        for name in self.columns_.keys() & set(self.by):
            raise RecipeError("the key has this name. Choose another.", ("columns", name))
        for name in set(self._aggregates.outer_columns) - set(self.by):
            column = next(n for n, each in self._aggregates.results.items() if name in each.columns)
            raise RecipeError(
                f"a group has many values of {quote(name)}. Put it inside an aggregate, such as "
                "first or max, or add it to by.",
                ("columns", column),
            )
        return self

    @property
    def _aggregates(self) -> Aggregates:
        return aggregates_of(tuple(self.columns_.items()))

    def columns(self) -> tuple[str, ...]:
        used = *self.by, *filter(None, [self.order_by]), *self._aggregates.inner_columns
        return tuple(dict.fromkeys(used))

    def adds(self) -> tuple[str, ...]:
        return tuple(self.columns_)

    def exchanged(self, chunk: Chunk) -> pa.RecordBatch:
        chunk, arguments = self._aggregates.with_arguments(chunk)
        batch = chunk.batch
        times = {} if self.order_by is None else {"time": readable(batch[self.order_by])}
        keys = keys_of([batch[name] for name in self.by], len(batch))
        return pa.record_batch(places_of(batch) | times | arguments | keys)

    def resolve(self, rows: Exchanged, others: Exchanged) -> Iterator[pa.RecordBatch]:
        with scratch(self.name) as database:
            database.load("exchanged", rows.batches())
            ordered = database.read(_ORDERED.format("" if self.order_by is None else "time,"))
            yield from self._aggregates.over(database, _framed(ordered))

    def apply(self, chunk: Chunk, lookup: Lookup) -> Iterator[Piece]:
        hidden = [name for name in chunk.batch.schema.names if name in (ID, ITEM, POSITION)]
        chunk, arguments = self._aggregates.with_arguments(chunk)
        for piece, matches in lookup.pieces(chunk, self._aggregates.nothing(arguments)):
            is_first = matches.counts > 0
            own = matches._replace(first=matches.first[is_first], counts=matches.counts[is_first])
            kept = [*dict.fromkeys(self.by), *hidden]
            yield Piece(self._aggregates.with_results(piece.keep(is_first), own, kept))


def _framed(ordered: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """A key's last row has all of them in its frame. The others have no frame and no id."""
    batches, count, start = iter(ordered), 0, 0
    batch = next(batches)
    while batch is not None:
        following = next(batches, None)
        is_last = np.zeros(len(batch), bool)
        for name in ("key", "rest"):
            values = batch[name].to_numpy()
            is_last[:-1] |= values[:-1] != values[1:]
            is_last[-1] |= following is None or following[name][0] != batch[name][-1]
        ends = np.arange(count, count := count + len(batch)) + 1
        after = np.maximum.accumulate(np.where(is_last, ends, start))
        starts, start = np.append(start, after[:-1]), after[-1]
        batch = with_column(batch, "id", with_nulls(batch["id"], ~is_last))
        stops = np.where(is_last, ends, starts)
        yield batch.append_column("start", pa.array(starts)).append_column("stop", pa.array(stops))
        batch = following
