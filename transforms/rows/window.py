"""The step that sums up the earlier rows of each row's key."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, PlainValidator, model_validator

from shardmill.arrow.arrays import Array
from shardmill.chunks import Chunk
from shardmill.errors import DataError, RecipeError, quote, under
from shardmill.options import OneOrMore, PositiveCount
from shardmill.transforms.rows.aggregates import AggregateColumns, Aggregates, aggregates_of
from shardmill.transforms.rows.database import scratch
from shardmill.transforms.rows.keyed import (
    Exchanged,
    KeyedStep,
    as_numbers,
    bisect,
    has_values,
    is_moment,
    keys_of,
    time_unit,
    with_times,
)
from shardmill.transforms.rows.lookup import Lookup, places_of
from shardmill.transforms.rows.steps import Piece
from shardmill.units import seconds_of

LONGEST_LIST = 10_000
"""Without `rows`. The lists of one key grow with the square of its rows."""
_TIME = "\0time"
_INT64 = np.iinfo(np.int64)


def _span(value: Any) -> Any:
    if not seconds_of(value) > 0:
        raise ValueError("this must be above 0")
    return value


Span = Annotated[Any, PlainValidator(_span, json_schema_input_type=float | str)]


class Window(KeyedStep):
    """Adds aggregates over the strictly earlier rows of a row's key. It costs one more pass.

    With no such rows a count is 0, a list is empty and the rest are null. A row with a null in `by`
    or `order_by` has none, and no other row sees it.

    Aggregates see the oldest row first, and ties in the order of the sources. So `list(item)` is a
    history, and `last(price)` is the previous price. Outside an aggregate a column is the row's
    own, as in `amount / avg(amount)`. `distinct` and `filter (where ...)` work.

    A window sees the rows that the steps before it have left, so put a filter after it if the
    filtered rows still belong to the history.
    """

    name = "window"

    by: OneOrMore | None = None
    """The key. By default all rows are one series."""
    order_by: str | None = None
    """Dates, timestamps or numbers. Text is read as ISO timestamps. Rows with an equal time do not
    see each other. By default rows count in the order of the sources.
    """
    columns_: AggregateColumns = Field(alias="columns")
    """By name, an expression with any of DuckDB's aggregates, such as `avg(amount)`."""
    rows: PositiveCount | None = None
    """Only the latest so many rows count. Without it, a list may gather 10,000."""
    within: Span | None = None
    """Only those at most this much earlier: a duration such as `7d`, or a number for numbers."""
    max_gap: Span | None = None
    """A series starts anew where a row is more than this much later than the one before it."""
    per_split: bool = False
    """Whether a row sees only rows of its own split. By default the first rows of `eval` see the
    last of `train`.
    """

    @model_validator(mode="after")
    def _has_a_time(self) -> Self:
        for key in ("within", "max_gap"):
            if getattr(self, key) is not None and self.order_by is None:
                raise RecipeError("this needs a column of times as order_by.", (key,))
        return self

    @property
    def _aggregates(self) -> Aggregates:
        return aggregates_of(tuple(self.columns_.items()))

    def columns(self) -> tuple[str, ...]:
        used = *self._aggregates.inner_columns, *self._aggregates.outer_columns
        return tuple(dict.fromkeys([*(self.by or ()), *filter(None, [self.order_by]), *used]))

    def adds(self) -> tuple[str, ...]:
        return tuple(self.columns_)

    def _prepared(self, chunk: Chunk) -> tuple[Chunk, dict[str, pa.Array]]:
        if self.order_by is not None:
            with under("order_by"):
                chunk = with_times(chunk, self.order_by, _TIME)
        return self._aggregates.with_arguments(chunk)

    def exchanged(self, chunk: Chunk) -> pa.RecordBatch:
        chunk, arguments = self._prepared(chunk)
        batch = chunk.batch
        keys, times = [batch[name] for name in self.by or ()], self._times(batch)
        rows = pa.record_batch(places_of(batch) | times | arguments | keys_of(keys, len(batch)))
        return rows.filter(has_values(keys + ([batch[_TIME]] if times else []), len(batch)))

    def _times(self, batch: pa.RecordBatch) -> dict[str, Array]:
        """Each row's `time`, and the earliest that `within` and `max_gap` allow before it."""
        if self.order_by is None:
            return {}
        kind = batch[_TIME].type
        found = {"time": (times := as_numbers(batch[_TIME], unit := time_unit(kind)))}
        for key in ("within", "max_gap"):
            if (span := getattr(self, key)) is None:
                continue
            if isinstance(span, str) and not (is_moment(kind) or pa.types.is_null(kind)):
                raise RecipeError(
                    f"{quote(span)} is a duration, and {quote(self.order_by)} has numbers. Give a "
                    "number in their unit, or derive a timestamp with to_timestamp or epoch_ms.",
                    (key,),
                )
            if is_moment(kind) and not isinstance(span, str):
                problem = f"{quote(self.order_by)} has times, so {span} needs a unit."
                raise RecipeError(f"{problem} Write {span}d, {span}h, {span}m or {span}s.", (key,))
            reach = seconds_of(span)
            if is_moment(kind):
                reach = round(reach * 1e6) * (1000 if unit.unit == "ns" else 1)
            if times.dtype.kind == "f":
                found[key] = times - reach
            else:
                reach = int(min(reach, _INT64.max))
                found[key] = np.maximum(times, _INT64.min + reach) - reach
        return found

    def resolve(self, rows: Exchanged, others: Exchanged) -> Iterator[pa.RecordBatch]:
        order = "key, rest, id, item" if self.order_by is None else "key, rest, time, id, item"
        with scratch(self.name) as database:
            database.load("exchanged", rows.batches())
            ordered = database.read(f"from exchanged order by {order}")
            yield from self._aggregates.over(database, self._framed(ordered))

    def _framed(self, ordered: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Adds each row's frame. Of earlier batches it holds only the times `within` reach."""
        count = series = stop = 0
        last = reachable = None
        for batch in ordered:
            numbers = np.arange(count, count := count + len(batch))
            own = {name: batch[name].to_numpy() for name in ("key", "rest")}
            own["time"] = numbers if self.order_by is None else batch["time"].to_numpy()
            before = {
                name: np.concatenate([(last or own)[name][-1:], values[:-1]])
                for name, values in own.items()
            }
            is_first = (own["key"] != before["key"]) | (own["rest"] != before["rest"])
            if self.max_gap is not None:
                is_first |= before["time"] < batch["max_gap"].to_numpy()
            is_later = is_first | (own["time"] != before["time"])
            starts = np.maximum.accumulate(np.where(is_first, numbers, series))
            stops = np.maximum.accumulate(np.where(is_later, numbers, stop))
            last, series, stop = own, starts[-1], stops[-1]
            if self.rows:
                starts = np.maximum(starts, stops - min(self.rows, count))
            if self.within is not None:
                times = own["time"] if reachable is None else np.append(reachable, own["time"])
                first, earliest = count - len(times), batch["within"].to_numpy()
                low = np.maximum(starts - first, 0)
                starts = first + bisect(times, earliest, low, stops - first, "left")
                reachable = times[starts[-1] - first :]
            self._refuse_long_lists(int((stops - starts).max()))
            yield batch.append_column("start", pa.array(starts)).append_column(
                "stop", pa.array(stops)
            )

    def _refuse_long_lists(self, longest: int) -> None:
        if longest > LONGEST_LIST and not self.rows and (names := self._aggregates.growing):
            raise DataError(
                f"window: {quote(names[0])} would gather more than the limit of {LONGEST_LIST:,} "
                "earlier rows for one row. Say how many to keep, as in rows: 50."
            )

    def apply(self, chunk: Chunk, lookup: Lookup) -> Iterator[Piece]:
        kept = chunk.batch.schema.names
        chunk, arguments = self._prepared(chunk)
        if not len(chunk.batch):
            self._times(chunk.batch)
        for piece, matches in lookup.pieces(chunk, self._aggregates.nothing(arguments)):
            yield Piece(self._aggregates.with_results(piece, matches, kept))
