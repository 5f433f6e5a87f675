"""An expression in DuckDB's SQL over one row's columns.

A stored transform carries expressions, so one must reach nothing but its row. The database has no
files, network or extensions, and the parsed expression may call only functions whose result
depends on their arguments alone.
"""

import functools
import json
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from pydantic import AfterValidator

from shardmill.arrow.arrays import batch_of, null_mask, single_array
from shardmill.arrow.conversion import convert, plain_type
from shardmill.arrow.types import element_type, type_name, with_element
from shardmill.chunks import Fault
from shardmill.errors import DataError, RecipeError, did_you_mean, list_names, printable, quote
from shardmill.transforms.rows.database import connect, failure, reason_of

_REFUSED_FORMS = {
    "SUBQUERY": "a query",
    "WINDOW": "a window function",
    "STAR": "* or columns()",
    "PARAMETER": "a parameter",
    "POSITIONAL_REFERENCE": "a column's position",
}
# DuckDB marks these as depending on a setting. That is the time zone, which is fixed here.
_BY_TIME_ZONE = {"make_timestamptz", "time_bucket", "timezone", "timezone_hour", "timezone_minute"}
_ABOUT_THE_DATABASE = {
    "version",
    "json_serialize_sql",
    "json_serialize_plan",
    "json_deserialize_sql",
}
_OF_WINDOWS = {"lag", "lead", "row_number", "rank", "dense_rank", "first_value", "last_value"}
_MOST_ERRORS_EXPLAINED = 20
"""In one batch, since each takes a query of its own."""
_MOST_VALUES_SHOWN = 6

_connecting = threading.Lock()


@functools.cache
def _database(process: int) -> Any:
    """A connection does not survive a fork."""
    return connect().execute("set lock_configuration = true")


def _cursor() -> Any:
    with _connecting:
        return _database(os.getpid()).cursor()


@dataclass(frozen=True)
class _Functions:
    names: frozenset[str]
    pure: frozenset[str]
    aggregates: frozenset[str]
    macros: Mapping[str, list[str]]


@functools.cache
def _functions() -> _Functions:
    query = (
        "select function_name, function_type, stability, macro_definition from duckdb_functions()"
    )
    pure, aggregates, macros = set(_BY_TIME_ZONE), set(), dict[str, list[str]]()
    for name, kind, stability, definition in (rows := _cursor().sql(query).fetchall()):
        if kind == "macro":
            macros.setdefault(name, []).append(definition)
        elif kind == "aggregate":
            aggregates.add(name)
        elif kind == "scalar" and stability == "CONSISTENT":
            pure.add(name)
    names = frozenset(row[0] for row in rows)
    return _Functions(names, frozenset(pure - _ABOUT_THE_DATABASE), frozenset(aggregates), macros)


def _selecting(sql: str) -> str:
    """The line end closes a comment."""
    return f"select ({sql}\n)"


def _statements(sql: str) -> list[Any]:
    (text,) = _cursor().execute("select json_serialize_sql(?)", [_selecting(sql)]).fetchall()[0]
    if (parsed := json.loads(text))["error"]:
        advice = (
            "Within braces, YAML ends a value at a comma, so put the whole expression in quotes"
            if sql.count("(") > sql.count(")")
            else "Text goes in single quotes, and a name with a space, or a keyword such as at, "
            "in double quotes"
        )
        raise ValueError(
            f"{quote(sql)} is no expression: {printable(parsed['error_message'])}. {advice}"
        )
    return [each["node"] for each in parsed["statements"]]


def tree_of(sql: str) -> Any:
    (node, *others), (plain,) = _statements(sql), _statements("1")
    selected, _ = node.pop("select_list", ()), plain.pop("select_list")
    if others or node != plain or len(selected) != 1:
        raise ValueError(f"{quote(sql)} is more than one expression")
    return selected[0]


def sql_of(node: Any) -> str:
    """Undoes `tree_of`."""
    (plain,) = _statements("1")
    statement = {"error": False, "statements": [{"node": plain | {"select_list": [node]}}]}
    found = _cursor().execute("select json_deserialize_sql(?)", [json.dumps(statement)])
    return str(found.fetchall()[0][0]).removeprefix("SELECT ")


def is_aggregate(node: Any) -> bool:
    is_call = isinstance(node, dict) and node.get("class") == "FUNCTION"
    return is_call and node["function_name"].lower() in _functions().aggregates


def columns_in(node: Any, bound: frozenset[str] = frozenset()) -> Iterator[str]:
    """Also refuses whatever could reach beyond the row. `bound` has the lambdas' parameters."""
    form = node.get("class") if isinstance(node, dict) else None
    if form in _REFUSED_FORMS:
        raise ValueError(f"an expression sees one row, so it cannot have {_REFUSED_FORMS[form]}")
    names = node["column_names"][:1] if form == "COLUMN_REF" else []
    if form == "FUNCTION":
        _check_function(node["function_name"].lower(), len(node["arguments"]))
        # `text.lower()` is a call on a column.
        names = [name for name in (node["catalog"] or node["schema"],) if name not in ("", "main")]
    yield from (name for name in names if name.lower() not in bound)
    if form == "LAMBDA" and not node.get("syntax_type", "").startswith("SINGLE_ARROW"):
        yield from columns_in(node["expr"], bound | set(map(str.lower, columns_in(node["lhs"]))))
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from columns_in(child, bound)


def _check_function(name: str, arguments: int) -> None:
    known = _functions()
    # With one argument, age counts up to today.
    if (name in known.pure and (name, arguments) != ("age", 1)) or _is_pure_macro(name):
        return
    if name in ("unnest", "unlist"):
        raise ValueError("an expression gives one value for a row. Use the step explode")
    if name in known.aggregates:
        raise ValueError(
            f"{name}() adds up rows, and an expression sees only one. Use the step window or group"
        )
    if name in _OF_WINDOWS:
        raise ValueError(
            f"{name}() is a window function. Use the step window with an aggregate, such as "
            "last(x) for the value before or count(*) for the number of rows before"
        )
    if name in known.macros and not name.startswith(("current_", "pg_")):
        raise ValueError(
            f"{name}() is a macro that may depend on more than the row. If it adds up rows, write "
            "it out in the step window or group, as exp(avg(ln(x))) for geomean(x)"
        )
    if name in known.names:
        raise ValueError(
            f"{name}() depends on more than the row, so a build and serving would not agree"
        )
    raise ValueError(
        f"no function {quote(name)}.{did_you_mean(name, sorted(known.pure))}".rstrip(".")
    )


@functools.cache
def _is_pure_macro(name: str) -> bool:
    if name.startswith(("current_", "pg_")) or not (definitions := _functions().macros.get(name)):
        return False
    try:
        used = [column for each in definitions for column in columns_in(tree_of(each))]
    except ValueError:
        return False
    return not any(column.startswith(("current_", "local", "session_")) for column in used)


@dataclass(frozen=True)
class Evaluated:
    values: pa.Array
    """Null for a row with a fault."""
    faults: dict[int, Fault]


class Expression:
    """Raises `ValueError` for text that is not a safe expression. Several threads may use it."""

    def __init__(self, sql: str, shown: str | None = None) -> None:
        """`shown` is what the user wrote, if this is only a part of that."""
        self.sql = sql
        self._shown = quote(shown or sql)
        try:
            self.columns = tuple(dict.fromkeys(columns_in(tree := tree_of(sql))))
        except RecursionError:
            raise ValueError("this expression nests too deeply. Derive it in steps") from None
        if len(set(map(str.lower, self.columns))) < len(self.columns):
            raise ValueError(
                f"SQL ignores the case of names, and this has {list_names(self.columns)}"
            )
        self.is_column = tree.get("column_names") == list(self.columns)
        self._typed: dict[tuple[pa.DataType, ...], str] = {}

    def evaluate(self, batch: pa.RecordBatch) -> Evaluated:
        """Raises `RecipeError` if it does not suit the columns' types."""
        inputs = batch_of({name: readable(batch[name]) for name in self.columns}, len(batch))
        sql = self._for_types(inputs)
        try:
            return Evaluated(_run(sql, inputs), {})
        except failure():
            return self._with_faults(sql, inputs)

    def _for_types(self, inputs: pa.RecordBatch) -> str:
        """The expression, with a cast to a type that ops take."""
        if (types := tuple(inputs.schema.types)) not in self._typed:
            try:
                kind = str(_relation(self.sql, inputs.slice(0, 0)).types[0])
            except failure() as error:
                raise unsuited(self._shown, error, inputs.schema) from None
            cast = plain_cast(self._shown, kind, inputs.schema)
            self._typed[types] = f"({self.sql}\n){cast}"
        return self._typed[types]

    def _with_faults(self, sql: str, inputs: pa.RecordBatch) -> Evaluated:
        try:
            # The struct is null only where the expression has failed.
            tried = _run(f"try({{'value': {sql}}})", inputs)
        except failure() as error:
            raise DataError(f"{self._shown} cannot be computed: {reason_of(error)}.") from None
        rows = np.flatnonzero(null_mask(tried)).tolist()
        faults = {
            row: self._fault(sql, inputs.slice(row, 1), number < _MOST_ERRORS_EXPLAINED)
            for number, row in enumerate(rows)
        }
        return Evaluated(tried.flatten()[0], faults)

    def _fault(self, sql: str, row: pa.RecordBatch, explains: bool) -> Fault:
        values = (each[0].as_py() for each in row.columns[:_MOST_VALUES_SHOWN])
        shown = ", ".join("null" if value is None else quote(value) for value in values)
        reason = f"{self._shown} fails on {shown or 'every row'}"
        try:
            if explains:
                _run(sql, row)
        except failure() as error:
            reason += f": {reason_of(error)}"
        advice = "Put try(...) around the expression to get null"
        return Fault(reason, ", ".join(self.columns) or None, advice)


@functools.lru_cache(maxsize=1 << 12)
def parsed(sql: str) -> Expression:
    return Expression(sql)


def _checked(sql: str) -> str:
    return parsed(sql).sql


Sql = Annotated[str, AfterValidator(_checked)]


def unsuited(shown: str, error: Exception, columns: Iterable[pa.Field]) -> RecipeError:
    found = ", ".join(f"{each.name} is {type_name(each.type)}" for each in columns)
    return RecipeError(
        f"{shown}: {reason_of(error)}. {printable(found and f'Here {found}. ')}"
        "Add a cast, or declare a column's type under columns."
    )


def plain_cast(shown: str, kind: str, inputs: pa.Schema) -> str:
    """What turns a result of one of DuckDB's types into a type that ops take."""
    if "INTERVAL" in kind:
        raise RecipeError(
            f"{shown} gives an interval. Make a number of it, as date_diff('day', first, last) or "
            "epoch(last - first) does."
        )
    if "UNION(" in kind:
        raise RecipeError(f"{shown} gives a union. Cast it to a plain type, or to a struct.")
    # A literal such as 1.5 is a decimal in SQL, and a sum of integers has 128 bits.
    lists, has_decimals = "[]" * kind.count("["), "decimal" in str(inputs.types)
    if kind.startswith("DECIMAL") and not has_decimals:
        return f"::double{lists}"
    return f"::bigint{lists}" if kind.startswith("HUGEINT") else ""


def readable(column: pa.Array) -> pa.Array:
    """DuckDB has no float16."""
    if pa.types.is_float16(element_type(column.type)):
        return column.cast(with_element(column.type, pa.float32()))
    return column


def _relation(sql: str, inputs: pa.RecordBatch) -> Any:
    rows = inputs if inputs.num_columns else pa.record_batch({"row": pa.nulls(len(inputs))})
    return (
        _cursor()
        .from_arrow(pa.table(rows))
        .query("\N{SECTION SIGN}", f"{_selecting(sql)} from \N{SECTION SIGN}")
    )


def _run(sql: str, inputs: pa.RecordBatch) -> pa.Array:
    values = single_array(_relation(sql, inputs).to_arrow_table().column(0))
    return convert(values, plain_type(values.type))[0]
