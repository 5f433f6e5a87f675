"""The columns of `window` and `group`: expressions over aggregates of a frame of rows.

Each is taken apart. An aggregate's arguments are computed before the exchange and what surrounds
it afterwards, both at the row's source, so a row on which either fails can be located.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from pydantic import AfterValidator, Field

from shardmill.arrow.arrays import offsets_of, pack_lists, ranges, unpack_lists
from shardmill.chunks import Chunk, Fault
from shardmill.errors import RecipeError, quote, under
from shardmill.limits import BATCH_BYTES
from shardmill.transforms.rows.database import Scratch, failure, scratch
from shardmill.transforms.rows.expression import (
    Expression,
    columns_in,
    is_aggregate,
    plain_cast,
    readable,
    sql_of,
    tree_of,
    unsuited,
)
from shardmill.transforms.rows.lookup import Matches
from shardmill.transforms.rows.steps import with_column

_COUNTS = {"count", "count_star", "count_if", "countif", "approx_count_distinct", "regr_count"}
_LISTS = {"list", "array_agg"}
_CONCATENATIONS = {"string_agg", "group_concat", "listagg"}
_WIDEST_MEAN_FRAME = 256
"""Up to this, each frame is added up by itself, so that no other key's rows change its rounding."""


@dataclass(frozen=True)
class _Call:
    """One aggregate."""

    column: str
    """The first that has it."""
    function: str
    sql: str
    """Over the names of its arguments."""
    arguments: tuple[str, ...]

    @property
    def is_plain_list(self) -> bool:
        """DuckDB cannot spill the lists of a large key, and is several times slower at them."""
        return self.function in _LISTS and self.sql == f"{self.function}({self.arguments[0]})"

    @property
    def is_plain_count(self) -> bool:
        return self.sql == "count_star()"


class Aggregates:
    """Raises `RecipeError` for an expression that is wrong or not safe."""

    def __init__(self, columns: Iterable[tuple[str, str]]) -> None:
        self._written = dict(columns)
        self._arguments: dict[str, tuple[str, Expression]] = {}
        """By SQL, its name among the exchanged columns."""
        self._calls: dict[str, _Call] = {}
        self.results: dict[str, Expression] = {}
        for name, sql in self._written.items():
            try:
                outer = Expression(sql_of(self._without_calls(name, tree_of(sql))), sql)
                if self._calls.keys().isdisjoint(outer.columns):
                    raise ValueError(
                        f"{quote(sql)} has no aggregate, such as count(*), sum(x), last(x) or "
                        "list(x). For a value of the row itself, use derive"
                    )
            except RecursionError:
                raise RecipeError("this expression nests too deeply.", (name,)) from None
            except ValueError as error:
                ending = "" if str(error).endswith("?") else "."
                raise RecipeError(f"{error}{ending}", (name,)) from None
            self.results[name] = outer
        self._nothing: dict[pa.Schema, pa.RecordBatch] = {}

    def _without_calls(self, column: str, node: Any) -> Any:
        if isinstance(node, list):
            return [self._without_calls(column, each) for each in node]
        if not isinstance(node, dict) or node.get("class") in ("WINDOW", "SUBQUERY"):
            return node
        if not is_aggregate(node):
            return {key: self._without_calls(column, each) for key, each in node.items()}
        if node["schema"] or node["catalog"]:
            raise ValueError(
                f"write {node['function_name']}(x), and not x.{node['function_name']}()"
            )
        used: list[str] = []
        for each in (*node["arguments"], *node["order_bys"]["orders"]):
            each["expression"] = self._argument(column, each["expression"], used)
        node["filter"] = node["filter"] and self._argument(column, node["filter"], used)
        call = _Call(column, node["function_name"].lower(), sql_of(node), tuple(used))
        if call.function in _LISTS and not used:
            raise ValueError("a list needs a column, as in list(item)")
        known = (name for name, each in self._calls.items() if each.sql == call.sql)
        self._calls.setdefault(name := next(known, f"aggregate {len(self._calls) + 1}"), call)
        return tree_of(f'"{name}"')

    def _argument(self, column: str, node: Any, used: list[str]) -> Any:
        """A constant stays, since a quantile or a separator must be one."""
        if not list(columns_in(node)):
            return node
        if (sql := sql_of(node)) not in self._arguments:
            self._arguments[sql] = f"a{len(self._arguments)}", Expression(sql)
        used.append(self._arguments[sql][0])
        return tree_of(used[-1])

    @property
    def inner_columns(self) -> list[str]:
        return [name for _, each in self._arguments.values() for name in each.columns]

    @property
    def outer_columns(self) -> list[str]:
        """Those of the row itself."""
        names = (name for each in self.results.values() for name in each.columns)
        return [name for name in names if name not in self._calls]

    @property
    def growing(self) -> list[str]:
        """The columns whose values grow with their frames."""
        growing = _LISTS | _CONCATENATIONS
        return [call.column for call in self._calls.values() if call.function in growing]

    def with_arguments(self, chunk: Chunk) -> tuple[Chunk, dict[str, pa.Array]]:
        """Takes out the rows on which one fails."""
        found, faults = {}, dict[int, Fault]()
        for name, expression in self._arguments.values():
            if expression.is_column:
                found[name] = readable(chunk.batch[expression.columns[0]])
                continue
            column = next(call.column for call in self._calls.values() if name in call.arguments)
            with under("columns", column):
                evaluated = expression.evaluate(chunk.batch)
            found[name], faults = evaluated.values, evaluated.faults | faults
        if faults:
            kept = np.delete(np.arange(len(chunk.batch)), list(faults))
            found = {name: values.take(kept) for name, values in found.items()}
        return chunk.reject(faults), found

    def nothing(self, arguments: Mapping[str, pa.Array]) -> pa.RecordBatch:
        """What is found for no rows. Raises `RecipeError` if the arguments' types do not suit."""
        schema = pa.schema({name: values.type for name, values in arguments.items()})
        if schema not in self._nothing:
            own = {"id": pa.uint64(), "item": pa.uint32(), "start": pa.int64(), "stop": pa.int64()}
            rows = pa.RecordBatch.from_pylist([], pa.schema([*schema, *own.items()]))
            with scratch("an aggregate") as database:
                database.load("exchanged", [rows])
                self._nothing[schema] = next(self.over(database, database.read("from exchanged")))
        return self._nothing[schema]

    def over(self, database: Scratch, framed: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Gives the aggregates of each row's frame: the rows from its `start` up to its `stop`.

        Rows count from 0 through all batches, and neither bound ever falls.
        """
        names = ["id", "item", "start", "stop", *(name for name, _ in self._arguments.values())]
        framed = (batch.select(names) for batch in framed)
        plain = {n for n, call in self._calls.items() if call.is_plain_list or call.is_plain_count}
        if others := {name: call for name, call in self._calls.items() if name not in plain}:
            framed = self._in_database(database, framed, others)
        listed = list({c.arguments[0] for c in self._calls.values() if c.is_plain_list})
        values, count = None, 0
        for batch in framed:
            own, count = batch.select(listed), count + len(batch)
            values = own if values is None else pa.concat_batches([values, own])
            yield from self._with_lists(batch, values, count - len(values))
            if len(batch):
                values = values.slice(batch["start"][-1].as_py() - (count - len(values)))

    def _in_database(
        self, database: Scratch, framed: Iterable[pa.RecordBatch], calls: Mapping[str, _Call]
    ) -> Iterator[pa.RecordBatch]:
        rows, members, schema = 0, 0, pa.schema([])

        def numbered() -> Iterator[pa.RecordBatch]:
            nonlocal rows, members, schema
            for batch in framed:
                yield batch.append_column("n", pa.array(np.arange(rows, rows + len(batch))))
                sizes = batch["stop"].to_numpy() - batch["start"].to_numpy()
                rows, members, schema = rows + len(batch), members + int(sizes.sum()), batch.schema

        database.load("framed", numbered())
        if members <= _WIDEST_MEAN_FRAME * rows:
            database.connection.execute("set global debug_window_mode = 'separate'")
        frame = "order by n rows between n - start preceding and n - stop + 1 preceding"
        results = []
        for name, call in calls.items():
            shown, sql = quote(self._written[call.column]), f"{call.sql} over ({frame})"
            with under("columns", call.column):
                try:
                    kind = str(database.connection.sql(f"select {sql} from framed").types[0])
                except failure() as error:
                    raise unsuited(shown, error, self._as_written(call, schema)) from None
                results.append(f'({sql}){plain_cast(shown, kind, schema)} as "{name}"')
        return database.read(f"select *, {', '.join(results)} from framed order by n")

    def _as_written(self, call: _Call, schema: pa.Schema) -> list[pa.Field]:
        own = {name: sql for sql, (name, _) in self._arguments.items()}
        return [schema.field(name).with_name(own[name]) for name in call.arguments]

    def _with_lists(
        self, batch: pa.RecordBatch, values: pa.RecordBatch, first: int
    ) -> Iterator[pa.RecordBatch]:
        """In pieces of the usual size. `values` has the rows from the number `first` on."""
        if batch["id"].null_count:
            batch = batch.filter(batch["id"].is_valid())
        starts = batch["start"].to_numpy()
        sizes = batch["stop"].to_numpy() - starts
        pieces = offsets_of(sizes)[:-1] * (values.nbytes / max(len(values), 1)) // BATCH_BYTES
        bounds = [0, *(np.flatnonzero(np.diff(pieces)) + 1).tolist(), len(batch)]
        for rows in map(slice, bounds, bounds[1:]):
            found = {"id": batch["id"][rows], "item": batch["item"][rows]}
            members = ranges(starts[rows] - first, sizes[rows]) if values.num_columns else None
            for name, call in self._calls.items():
                if call.is_plain_list:
                    items = values[call.arguments[0]].take(members)
                    found[name] = pack_lists(items, offsets_of(sizes[rows]))
                else:
                    found[name] = (
                        pa.array(sizes[rows]) if call.is_plain_count else batch[name][rows]
                    )
            yield pa.record_batch(found)

    def with_results(self, chunk: Chunk, matches: Matches, kept: Sequence[str]) -> Chunk:
        """Of the chunk's own columns, only those that are `kept` stay."""
        batch, results, faults = chunk.batch, chunk.batch.select(kept), dict[int, Fault]()
        for (name, call), values in zip(
            self._calls.items(), matches.take(self._calls), strict=True
        ):
            if values.null_count and call.function in _COUNTS:
                values = values.fill_null(0)
            elif values.null_count and call.function in _LISTS:
                values = pack_lists(*unpack_lists(values))
            batch = with_column(batch, name, values)
        for name, expression in self.results.items():
            if expression.is_column:
                results = with_column(results, name, batch[expression.columns[0]])
                continue
            with under("columns", name):
                found = expression.evaluate(batch)
            results, faults = with_column(results, name, found.values), found.faults | faults
        return replace(chunk, batch=results).reject(faults)


@functools.lru_cache(maxsize=256)
def aggregates_of(columns: tuple[tuple[str, str], ...]) -> Aggregates:
    return Aggregates(columns)


def _checked(columns: dict[str, str]) -> dict[str, str]:
    aggregates_of(tuple(columns.items()))
    return columns


AggregateColumns = Annotated[dict[str, str], Field(min_length=1), AfterValidator(_checked)]
