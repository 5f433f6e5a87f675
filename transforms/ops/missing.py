"""Ops for values that are null or NaN."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import pyarrow as pa
from pydantic import Field, StrictBool, model_validator

from shardmill.errors import quote
from shardmill.frameworks import tf
from shardmill.options import PlainValue
from shardmill.transforms.op import Given, GraphOp, Op, Statistics, Takes, ValueType
from shardmill.transforms.ops.elements import by_element, element_quantiles, refuse_empty_elements
from shardmill.transforms.statistics.counts import ValueCounts, commonest
from shardmill.transforms.statistics.moments import Moments
from shardmill.transforms.statistics.quantiles import Quantiles
from shardmill.transforms.statistics.summarizer import Summarizer
from shardmill.transforms.tensorflow.columns import Column
from shardmill.transforms.tensorflow.context import Context
from shardmill.transforms.values import as_scalar, fits, float_for, form_of, to_form


class IsMissing(GraphOp):
    """Gives 1 for null and NaN, and 0 for any other value."""

    name = "is_missing"

    def result(self, given: Given) -> ValueType:
        return given.type.holding(pa.int64(), 2)

    def apply(self, column: Column, context: Context) -> Column:
        return column.holding(tf.cast(column.nulls(), tf.int64))


class FillMissing(GraphOp):
    """Replaces null and NaN, and counts them. Integers become float64 if the filler needs it."""

    name = "fill_missing"

    value: PlainValue | None = None
    """What to fill in."""

    with_: Literal["mean", "median", "most_frequent"] | None = Field(None, alias="with")
    """A statistic to fit, in place of `value`."""
    per_element: bool = True
    """Whether each position of a vector or tensor has a mean or median of its own."""
    indicator: StrictBool = False
    """Adds the feature `NAME_missing`, which is 1 where a value was filled in."""

    @model_validator(mode="after")
    def _has_one_filler(self) -> Self:
        if (self.value is None) == (self.with_ is None):
            raise ValueError("give either value, or with: mean, median or most_frequent")
        return self

    def further_features(self) -> Mapping[str, tuple[Op, ...]]:
        return {"missing": (IsMissing(),)} if self.indicator else {}

    def needs(self) -> Takes | None:
        return "numbers" if self.with_ in ("mean", "median") else None

    def result(self, given: Given) -> ValueType:
        element = given.type.element
        if pa.types.is_null(element):
            element = pa.string() if self.value is None else pa.scalar(self.value).type
        is_fraction = type(self.value) is float and not fits(self.value, element)
        if (
            self.needs()
            or pa.types.is_decimal(element)
            or (is_fraction and pa.types.is_integer(element))
        ):
            element = float_for(element)
        if self.value is not None and not fits(self.value, element):
            advice = "Write text in quotes and numbers without, or declare a wider type."
            raise self.refusal(f"a column that can hold {quote(self.value)}", given, advice)
        is_same = element == given.type.element
        return (given.type.stored_as if is_same else given.type.holding)(element)

    def summarizer(self) -> Summarizer | None:
        if self.with_ == "most_frequent":
            return ValueCounts()
        kinds = {"mean": Moments, "median": Quantiles}
        return kinds[self.with_](per_element=self.per_element) if self.with_ else None

    def summary_rows_needed(self) -> int | None:
        return 1

    def fit(self, summary: pa.RecordBatch, given: Given) -> Statistics:
        if self.with_ == "most_frequent":
            return Statistics(table=commonest(summary, 1))
        if self.with_ == "median":
            return by_element(
                {"value": element_quantiles(summary, given, self.per_element, [0.5])[0]}
            )
        refuse_empty_elements(summary["count"].to_numpy())
        return by_element({"value": summary["mean"]})

    def arguments(self, given: Given) -> tuple[str, ...]:
        return ("value",) if self.needs() else ()

    def apply(self, column: Column, context: Context) -> Column:
        element, missing = self.result(context.given).element, column.nulls()
        context.note(column, missing, "null or NaN values were filled in")
        if self.needs():
            filler = context.by_element("value")
        else:
            filler = tf.constant(self._filler(element, context), form_of(element))
        if form_of(element) == form_of(context.given.type.kind):
            return column.holding(tf.where(missing, filler, column.values))
        if form_of(element) == "int64":
            # The column has shown only nulls.
            return column.holding(tf.fill(tf.shape(column.values), filler))
        context.refuse_inexact_floats(column)
        return column.holding(tf.where(missing, filler, context.numbers(column)))

    def _filler(self, element: pa.DataType, context: Context) -> Any:
        if self.value is None:
            return context.statistics["value"][0].as_py()
        return to_form(pa.array([as_scalar(self.value, element)], element))[0].as_py()
