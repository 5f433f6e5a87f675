"""Ops that put numbers on a common scale. They compute in float64 and give float32."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from shardmill import kernels
from shardmill.arrow.arrays import Array, Mask
from shardmill.arrow.types import inner_shape, type_name
from shardmill.errors import RecipeError, UsageError
from shardmill.frameworks import Tensor, tf
from shardmill.kernels.logarithm import EXPONENT_SHIFT, ROOT_OF_A_HALF, log1p_of_parts
from shardmill.options import as_tuple
from shardmill.transforms.kernel import ArrowColumn, KernelContext
from shardmill.transforms.op import Given, GraphOp, Statistics, ValueType
from shardmill.transforms.ops.elements import by_element, element_quantiles, refuse_empty_elements
from shardmill.transforms.statistics.moments import COLUMNS, KeyedMoments, Moments, with_overall
from shardmill.transforms.statistics.quantiles import Quantiles
from shardmill.transforms.statistics.summarizer import Summarizer
from shardmill.transforms.tensorflow.columns import Column
from shardmill.transforms.tensorflow.context import Context, too_large_for
from shardmill.transforms.values import (
    as_keys,
    element_count,
    rows_where,
    shape_of_statistic,
    to_form,
)

_TOO_LOW = "gives log1p a value of -1 or less\nPut clip before it, or take log1p out"
_AVERAGED = "null or NaN values became the average"
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


Numbers = Annotated[
    tuple[FiniteFloat, ...],
    BeforeValidator(as_tuple, json_schema_input_type=float | list[float]),
    Field(min_length=1),
]


class FloatOp(GraphOp):
    takes = "numbers"

    @property
    def refuses(self) -> bool:
        return True

    def result(self, given: Given) -> ValueType:
        return given.type.holding(pa.float32())


class Log1p(FloatOp):
    """The natural logarithm of 1 + x. Null gives NaN, and -1 or less makes a bad row."""

    name = "log1p"
    version = 2

    def apply(self, column: Column, context: Context) -> Column:
        numbers = context.numbers(column)
        context.refuse(column, too_low := numbers <= -1, _TOO_LOW)
        total = numbers + 1.0
        bits = tf.bitcast(total, tf.int64)
        exponent = tf.bitwise.right_shift(bits - ROOT_OF_A_HALF, EXPONENT_SHIFT)
        fraction = tf.bitcast(bits - exponent * (1 << EXPONENT_SHIFT), tf.float64)
        results = log1p_of_parts(numbers, total, tf.cast(exponent, tf.float64), fraction)
        results = tf.where((total != 1.0) & (total < np.inf), results, numbers)
        return column.holding(tf.where(too_low, np.float64("nan"), results))

    def kernel(self, column: ArrowColumn, context: KernelContext) -> ArrowColumn:
        numbers = column.numbers()
        context.refuse(column, numbers <= -1, _TOO_LOW)
        return column.holding(kernels.numbers.log1p(numbers))

    def inverse(self, values: Array, given: Given, others: Sequence[pa.Array]) -> Array:
        return np.expm1(values)


class Scaling(FloatOp):
    """Gives (x - origin) / unit, or 0 with no spread. Null and NaN count as the average."""

    uses: ClassVar[tuple[str, ...]]
    """The statistics that `terms` looks at."""

    @abc.abstractmethod
    def terms(self, statistic: Callable[[str], Any], where: Any) -> tuple[Any, Any, Any]:
        """The origin, half of the unit, and the average, as arrays or as tensors.

        Half, because the distance between two float64 values may not fit into one.
        """

    def refusals(self, columns: Sequence[pa.Array], given: Given) -> Mapping[str, Mask]:
        if not pa.types.is_floating(given.type.element):
            return {}
        infinite = rows_where(columns[0], lambda values: pc.is_inf(to_form(values)))
        return {too_large_for(self.name): infinite}

    def arguments(self, given: Given) -> tuple[str, ...]:
        return () if given.others else self.uses

    def apply(self, column: Column, context: Context) -> Column:
        return scale(column, context, *self.terms(context.by_element, tf.where))

    def kernel(self, column: ArrowColumn, context: KernelContext) -> ArrowColumn:
        numbers, terms = column.numbers(), self.terms(context.statistics.__getitem__, np.where)
        scaled = kernels.numbers.scaled(numbers, *map(float, terms))
        context.note(column, np.isnan(numbers), _AVERAGED)
        too_large = np.isinf(numbers) | (np.abs(scaled) > _LARGEST_FLOAT32)
        context.refuse(column, too_large, too_large_for(self.name))
        return column.holding(scaled)

    def inverse(self, values: Array, given: Given, others: Sequence[pa.Array]) -> Array:
        statistic = functools.partial(self._beside, values, given, others)
        origin, half_unit, _ = self.terms(statistic, np.where)
        return (values * half_unit + origin / 2) * 2

    def _beside(self, values: Array, given: Given, others: Sequence[pa.Array], name: str) -> Array:
        """A statistic in a shape that goes with the values, whose first axis is the rows."""
        assert given.statistics is not None
        keys = given.statistics["keys"] + 1 if others else 1
        numbers = np.reshape(given.statistics[name], (keys, -1))
        shape = shape_of_statistic(given.type.kind, numbers.shape[1])
        if values.shape[values.ndim - len(shape) :] != shape:
            raise UsageError(
                f"{self.name} has statistics for each position of the shape {shape}, and the "
                f"values have the shape {values.shape}. Give them those last axes."
            )
        if not others:
            return numbers.reshape(shape)
        known = given.statistics["key"][:: numbers.shape[1]][:-1]
        rows = pc.index_in(as_keys(others[-1]), known).fill_null(len(known)).to_numpy()
        return numbers[rows].reshape(len(rows), *[1] * (values.ndim - 1 - len(shape)), *shape)


class MomentScaling(Scaling):
    version = 1

    per_element: bool = True
    """Whether each position of a vector or tensor has statistics of its own."""
    per_channel: bool = False
    """Gives each position of the last axis statistics of its own, over all other axes."""
    by: str | None = None
    """A source column whose values each have statistics of their own.

    A key that is null or was not seen gets those of all rows.
    """

    def other_columns(self) -> tuple[str, ...]:
        return () if self.by is None else (self.by,)

    def check_input(self, given: Given) -> None:
        super().check_input(given)
        if self.per_channel and not inner_shape(given.type.kind):
            advice = "Declare a type such as float32[3] under columns, or leave out per_channel."
            raise self.refusal("values whose last axis has a fixed size", given, advice)
        if self.by and (pa.types.is_nested(key := given.others[-1]) or pa.types.is_decimal(key)):
            problem = (
                f"by takes a column of text, integers or dates, but is given {type_name(key)}."
            )
            raise RecipeError(f"{problem} Name another, or declare its type under columns.")

    def summarizer(self) -> Summarizer | None:
        kind = Moments if self.by is None else KeyedMoments
        return kind(per_element=self.per_element, per_channel=self.per_channel)

    def fit(self, summary: pa.RecordBatch, given: Given) -> Statistics:
        if self.by is None:
            refuse_empty_elements(summary["count"].to_numpy())
            return by_element({name: summary[name] for name in COLUMNS})
        size = self._elements(given)
        table = with_overall(summary, size)
        refuse_empty_elements(table["count"].to_numpy()[-size:])
        return Statistics({"keys": len(table) // size - 1}, table)

    def drift(self, summary: pa.RecordBatch, statistics: Statistics) -> dict[str, float] | None:
        """Over all keys and elements. The shift is in the standard deviations of the fit."""
        elements = np.arange(len(summary)) if self.by is None else summary["element"].to_numpy()
        rows = 1 if self.by is None else statistics["keys"] + 1
        fitted = (np.asarray(statistics[name]).reshape(rows, -1)[-1] for name in ("mean", "std"))
        mean, deviation = (each[elements] for each in fitted)
        counts, new = summary["count"].to_numpy(), summary["mean"].to_numpy()
        with np.errstate(over="ignore"):
            halves = np.divide(
                new / 2 - mean / 2, deviation, np.zeros(len(new)), where=deviation > 0
            )
        # A manifest cannot hold an infinity.
        shifts = halves.clip(-_LARGEST_FLOAT32, _LARGEST_FLOAT32) * 2
        measures = {"mean": new, "fitted_mean": mean, "mean_shift": shifts}
        averages = {name: float(each @ (counts / counts.sum())) for name, each in measures.items()}
        return {"values": int(counts.sum()), **averages}

    def apply(self, column: Column, context: Context) -> Column:
        if self.by is None:
            return super().apply(column, context)
        found = self.terms(lambda name: np.asarray(context.statistics[name]), np.where)
        return scale(column, context, *self._by_key(column, context, found))

    def _by_key(self, column: Column, context: Context, found: tuple[Array, ...]) -> list[Any]:
        size, key = self._elements(context.given), context.others[-1]
        keys = context.statistics["key"][:-size][::size]
        positions = context.positions(key, keys)
        context.note(key, positions < 0, "rows had a key with no statistics of its own")
        positions = tf.where(positions < 0, np.int64(len(keys)), positions)
        positions = tf.gather(positions, column.row_numbers()) if column.splits else positions
        own = shape_of_statistic(kind := context.given.type.kind, size)
        shape = [*[1] * (len(inner_shape(kind)) - len(own)), *own]
        return [tf.gather(each.reshape(-1, *shape), positions) for each in found]

    def _elements(self, given: Given) -> int:
        return element_count(given.type.kind, self.per_element, self.per_channel)


class ZScore(MomentScaling):
    """Fits the mean and the population's standard deviation, and scales by them.

    Null and NaN count as the mean, a constant column gives 0, and an infinity makes a bad row.
    """

    name = "z_score"
    uses = ("mean", "std")

    mean: Numbers | None = None
    """With `std`, takes the place of the fit: one number, or one for each channel."""
    std: Numbers | None = None
    """The deviation that goes with `mean`."""

    @model_validator(mode="after")
    def _has_both_or_neither(self) -> Self:
        if self.mean or self.std:
            if np.size(self.mean or []) != np.size(self.std or []) or self.by:
                raise ValueError("give mean and std with as many numbers each, and without by")
            if min(self.std or ()) <= 0:
                raise RecipeError("this must be above 0.", ("std",))
        return self

    def check_input(self, given: Given) -> None:
        super().check_input(given)
        if self.mean and len(self.mean) not in (1, *inner_shape(given.type.kind)[-1:]):
            wanted = f"a last axis of {len(self.mean)}, as its mean has"
            raise self.refusal(wanted, given, "Give one number, or one for each channel.")

    def load(self, base: str) -> Statistics | None:
        return by_element({"mean": self.mean, "std": self.std}) if self.mean else None

    def summarizer(self) -> Summarizer | None:
        return None if self.mean else super().summarizer()

    def terms(self, statistic: Callable[[str], Any], where: Any) -> tuple[Any, Any, Any]:
        return statistic("mean"), statistic("std") / 2, statistic("mean")


class MinMax(MomentScaling):
    """Fits the smallest and the largest value, and maps them to 0 and 1.

    New values may fall outside. Null and NaN count as the mean, a constant column gives 0, and an
    infinity makes a bad row.
    """

    name = "min_max"
    uses = ("min", "max", "mean")

    def terms(self, statistic: Callable[[str], Any], where: Any) -> tuple[Any, Any, Any]:
        low, high, mean = map(statistic, self.uses)
        return low, high / 2 - low / 2, mean


class RobustScale(Scaling):
    """Fits the median and the interquartile range, and scales by them, or by 1 where that is 0.

    Null and NaN count as the median, and an infinity makes a bad row.
    """

    name = "robust_scale"
    uses = ("q1", "median", "q3")
    version = 1

    per_element: bool = True
    """Whether each position of a vector or tensor has statistics of its own."""

    def summarizer(self) -> Summarizer | None:
        return Quantiles(per_element=self.per_element)

    def fit(self, summary: pa.RecordBatch, given: Given) -> Statistics:
        found = element_quantiles(summary, given, self.per_element, [0.25, 0.5, 0.75])
        return by_element(dict(zip(self.uses, found, strict=True)))

    def terms(self, statistic: Callable[[str], Any], where: Any) -> tuple[Any, Any, Any]:
        q1, median, q3 = map(statistic, self.uses)
        return median, where(q1 < q3, q3 / 2 - q1 / 2, np.float64(0.5)), median


def scale(
    column: Column, context: Context, origin: Tensor, half_unit: Tensor, average: Tensor
) -> Column:
    numbers = context.numbers(column)
    missing = tf.math.is_nan(numbers)
    context.note(column, missing, _AVERAGED)
    usable = tf.where(missing, average, numbers)
    scaled = tf.math.divide_no_nan(usable * 0.5 - origin * 0.5, half_unit)
    context.refuse_infinite(column, numbers, scaled)
    return column.holding(scaled)
