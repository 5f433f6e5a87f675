"""Finds the comparisons with which a recipe's row steps start, so that a source can skip files."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from shardmill.io_connectors.source import Condition
from shardmill.transforms.rows.expression import tree_of
from shardmill.transforms.rows.steps import Filter, RowStep

_OPTIONS: dict[str, Any] = {
    "equals": "in",
    "in": "in",
    "min": ">=",
    "max": "<=",
    "above": ">",
    "below": "<",
}
_SQL: dict[str, Any] = {
    "COMPARE_EQUAL": "in",
    "COMPARE_IN": "in",
    "COMPARE_LESSTHAN": "<",
    "COMPARE_LESSTHANOREQUALTO": "<=",
    "COMPARE_GREATERTHAN": ">",
    "COMPARE_GREATERTHANOREQUALTO": ">=",
}


def conditions_of(steps: Sequence[RowStep], declared: Collection[str]) -> list[Condition]:
    """A `declared` column may compare otherwise than its stored values do."""
    found = list[Condition]()
    for step in itertools.takewhile(lambda each: isinstance(each, Filter), steps):
        options = step.options()
        found += _of_sql(tree_of(options["where"])) if "where" in options else ()
        found += (
            Condition(options["column"], _OPTIONS[key], tuple(value) if key == "in" else (value,))
            for key, value in options.items()
            if key in _OPTIONS
        )
    return [each for each in found if each.column not in declared]


def _of_sql(node: Any) -> Iterator[Condition]:
    kind = node["type"]
    if kind == "CONJUNCTION_AND":
        yield from (each for child in node["children"] for each in _of_sql(child))
    elif kind == "COMPARE_BETWEEN":
        yield from _compared(node["input"], ">=", [node["lower"]])
        yield from _compared(node["input"], "<=", [node["upper"]])
    elif kind in _SQL:
        column, *others = node.get("children") or (node["left"], node["right"])
        yield from _compared(column, _SQL[kind], others)


def _compared(column: Any, operator: Any, others: Sequence[Any]) -> Iterator[Condition]:
    values = tuple(map(_constant, others))
    if len(column.get("column_names", ())) == 1 and None not in values:
        yield Condition(column["column_names"][0], operator, values)


def _constant(node: Any) -> int | str | None:
    """Only whole numbers and text, which mean the same to DuckDB and to any table's library."""
    if node["class"] == "CAST" and node["type_expr"].get("type_name", "").lower() == "date":
        text = _constant(node["child"])
        return text if isinstance(text, str) and len(text) == len("2024-01-31") else None
    literal = node.get("literal", {})
    if literal.get("kind") == "INTEGER" and literal["text"].removeprefix("-").isdecimal():
        return int(literal["text"])
    return literal["text"] if literal.get("kind") == "STRING" else None
