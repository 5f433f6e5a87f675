"""The `derive` steps that a transform runs ahead of its features when it serves."""

import functools
from collections.abc import Iterable, Sequence
from typing import Annotated

import pyarrow as pa
from pydantic import Field

from shardmill.arrow.types import schema_from_text, schema_to_text
from shardmill.options import Record
from shardmill.transforms.rows.derive import Derive
from shardmill.transforms.rows.expression import parsed
from shardmill.transforms.rows.steps import RowStep, Steps


class Derivations(Record):
    expressions: Annotated[tuple[tuple[str, str], ...], Field(min_length=1)]
    """Each column and its SQL, in the order in which they run."""
    input_schema: str
    """What serving takes for all features: source columns, and the results of other steps."""

    @classmethod
    def of(
        cls, steps: Sequence[RowStep], schemas: Sequence[pa.Schema], wanted: Iterable[str]
    ) -> "Derivations | None":
        """`schemas` has the columns before each step, and then those after the last.

        What another kind of step adds is an input. So is a derived column that needs an earlier
        column of such an input's name, since a request has each name once.
        """
        needed, inputs, found = (
            dict.fromkeys(wanted),
            dict[str, pa.DataType](),
            list[tuple[str, str]](),
        )
        for step, after in zip(reversed(steps), reversed(schemas), strict=False):
            expressions = step.expressions if isinstance(step, Derive) else {}
            for name in (name for name in reversed(step.adds()) if name in needed):
                del needed[name]
                if name in expressions and inputs.keys().isdisjoint(expressions[name].columns):
                    found.insert(0, (name, expressions[name].sql))
                    needed |= dict.fromkeys(expressions[name].columns)
                else:
                    inputs[name] = after.field(name).type
        schema = pa.schema({name: schemas[0].field(name).type for name in needed} | inputs)
        return cls(expressions=tuple(found), input_schema=schema_to_text(schema)) if found else None

    @functools.cached_property
    def inputs(self) -> pa.Schema:
        return schema_from_text(self.input_schema)

    def way_to(self, columns: Iterable[str]) -> tuple[Steps, list[str]]:
        """The steps that make some columns, and the inputs that those take."""
        needed, steps = dict.fromkeys(columns), list[RowStep]()
        for name, sql in reversed(self.expressions):
            if name in needed:
                del needed[name]
                # This checks the stored text as it does a recipe's.
                steps.insert(0, Derive(**{name: sql}))
                needed |= dict.fromkeys(parsed(sql).columns)
        return tuple(steps), list(needed)
