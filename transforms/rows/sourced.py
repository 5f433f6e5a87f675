"""The base of the steps that read another source."""

import abc
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Self

from pydantic import PlainSerializer, PlainValidator, PrivateAttr, model_validator

from shardmill.errors import RecipeError
from shardmill.io_connectors.source import SOURCES, Source
from shardmill.io_connectors.unbounded_source import UnboundedSource
from shardmill.options import Plugin
from shardmill.transforms.rows.join_table import JoinTable
from shardmill.transforms.rows.steps import RowStep, Steps


class SourcedStep(RowStep):
    source: Annotated[Source[Any], PlainValidator(SOURCES.parse), PlainSerializer(Plugin.as_entry)]
    """Any bounded source."""

    _table: JoinTable | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _has_a_plain_source(self) -> Self:
        if isinstance(self.source, UnboundedSource):
            raise RecipeError("this source must end, as a file or a query does.", ("source",))
        if self.source.split is not None:
            at = ("source", self.source.name, "split")
            raise RecipeError("this source has no split, since it is used for all rows.", at)
        return self

    @property
    @abc.abstractmethod
    def source_keys(self) -> tuple[str, ...]:
        """The source's columns that rows are compared with."""

    @property
    def source_time(self) -> str | None:
        return None

    @property
    def source_columns(self) -> dict[str, str]:
        """For each column that it adds, the source's."""
        return {}

    @abc.abstractmethod
    def named_in_source(self) -> dict[str, Sequence[str]]:
        """By option, the source's columns that it names."""

    @property
    def table(self) -> JoinTable:
        assert self._table is not None
        return self._table

    def with_table(self, table: JoinTable) -> Self:
        bound = self.model_copy()
        bound._table = table
        return bound

    def check_table(self) -> None:
        """Raises `RecipeError` if the rows that have been read will not do."""


def entries_of(steps: Steps, spell: Callable[[Source[Any]], object]) -> list[object]:
    """As a recipe has the steps, with each one's source as `spell` gives it."""
    return [
        {step.name: step.options() | {"source": spell(step.source)}}
        if isinstance(step, SourcedStep)
        else step.as_entry()
        for step in steps
    ]
