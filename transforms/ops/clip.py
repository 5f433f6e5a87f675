"""Limits numbers to a range."""

from typing import Annotated, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, StrictFloat, StrictInt, model_validator

from shardmill.frameworks import tf
from shardmill.transforms.op import Given, GraphOp, Statistics, ValueType
from shardmill.transforms.ops.elements import by_element, element_quantiles
from shardmill.transforms.statistics.quantiles import Quantiles
from shardmill.transforms.statistics.summarizer import Summarizer
from shardmill.transforms.tensorflow.columns import Column
from shardmill.transforms.tensorflow.context import Context
from shardmill.transforms.values import fits, float_for

Fraction = Annotated[float, Field(ge=0, le=1)]


class Clip(GraphOp):
    """Moves values beyond a bound to the bound, and counts them. Null and NaN stay.

    Integers stay integers if the bounds are, and otherwise become float64.

    It is fitted if a bound is a quantile.
    """

    name = "clip"
    takes = "numbers"

    min: StrictInt | StrictFloat | None = None
    """The lower bound."""

    max: StrictInt | StrictFloat | None = None
    """The upper bound."""

    min_quantile: Fraction | None = None
    """A quantile from 0 to 1, in place of `min`."""
    max_quantile: Fraction | None = None
    """A quantile from 0 to 1, in place of `max`."""

    per_element: bool = True
    """Whether each position of a vector or tensor has quantiles of its own."""

    @model_validator(mode="after")
    def _has_a_range(self) -> Self:
        given = self.options().keys() - {"per_element"}
        if not given or any({end, f"{end}_quantile"} <= given for end in ("min", "max")):
            raise ValueError("give min or min_quantile, max or max_quantile, or one of each")
        for low, high in ((self.min, self.max), (self.min_quantile, self.max_quantile)):
            if low is not None and high is not None and low > high:
                raise ValueError("the lower bound is above the upper one")
        return self

    @property
    def fractions(self) -> dict[str, float]:
        ends = {"min": self.min_quantile, "max": self.max_quantile}
        return {end: fraction for end, fraction in ends.items() if fraction is not None}

    def result(self, given: Given) -> ValueType:
        element = given.type.element
        is_whole = pa.types.is_integer(element) and element != pa.uint64() and not self.fractions
        if is_whole and all(
            bound is None or fits(bound, element) for bound in (self.min, self.max)
        ):
            return given.type.holding(element)
        return given.type.holding(float_for(element))

    def summarizer(self) -> Summarizer | None:
        return Quantiles(per_element=self.per_element) if self.fractions else None

    def fit(self, summary: pa.RecordBatch, given: Given) -> Statistics:
        bounds = element_quantiles(summary, given, self.per_element, list(self.fractions.values()))
        return by_element(dict(zip(self.fractions, bounds, strict=True)))

    def arguments(self, given: Given) -> tuple[str, ...]:
        return tuple(self.fractions)

    def apply(self, column: Column, context: Context) -> Column:
        values, present = column.values, ~column.nulls()
        if pa.types.is_floating(self.result(context.given).element):
            context.refuse_inexact_floats(column)
            values = context.numbers(column)
        for end, is_beyond in (("min", tf.less), ("max", tf.greater)):
            if end in self.fractions:
                bound = context.by_element(end)
            elif (fixed := getattr(self, end)) is not None:
                bound = tf.constant(np.array(fixed, values.dtype.as_numpy_dtype))
            else:
                continue
            beyond = is_beyond(values, bound) & present
            context.note(column, beyond, "values were clipped")
            values = tf.where(beyond, bound, values)
        return column.holding(values)
