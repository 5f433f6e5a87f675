"""The step that computes columns from the other columns of their row."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
from pydantic import ConfigDict, model_validator

from shardmill.chunks import Chunk
from shardmill.errors import RecipeError, quote, under
from shardmill.transforms.rows.expression import Expression, parsed
from shardmill.transforms.rows.lookup import Lookup
from shardmill.transforms.rows.steps import Piece, RowStep, with_column


class Derive(RowStep):
    """Gives each key the value of its SQL expression, which may use the keys before it.

    A key that names an existing column replaces it.
    """

    name = "derive"
    replaces = True
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _has_expressions(self) -> "Derive":
        if not self.model_extra:
            raise ValueError('name a column and its expression, as in {total: "price * quantity"}')
        for name, sql in self.model_extra.items():
            try:
                if not isinstance(sql, str):
                    raise ValueError(f"expected an expression in quotes, but found {quote(sql)}")
                parsed(sql)
            except ValueError as error:
                ending = "" if str(error).endswith("?") else "."
                raise RecipeError(f"{error}{ending}", (name,)) from None
        return self

    def __repr_args__(self) -> list[tuple[str, Any]]:
        return list(self.options().items())

    def as_entry(self) -> dict[str, Any]:
        return {self.name: dict(self.model_extra or {})}

    @property
    def expressions(self) -> dict[str, Expression]:
        return {name: parsed(sql) for name, sql in (self.model_extra or {}).items()}

    def columns(self) -> tuple[str, ...]:
        read, made = list[str](), set[str]()
        for name, expression in self.expressions.items():
            read += [column for column in expression.columns if column not in made]
            made.add(name)
        return tuple(dict.fromkeys(read))

    def adds(self) -> tuple[str, ...]:
        return tuple(self.model_extra or ())

    def apply(self, chunk: Chunk, lookup: Lookup) -> Iterator[Piece]:
        for name, expression in self.expressions.items():
            with under(name):
                found = expression.evaluate(chunk.batch)
            batch: pa.RecordBatch = with_column(chunk.batch, name, found.values)
            chunk = replace(chunk, batch=batch).reject(found.faults)
        yield Piece(chunk)
