"""Turns numbers into the ids of ranges that hold about equally many of them."""

import heapq
from typing import Annotated, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, StrictFloat, StrictInt, model_validator

from shardmill.arrow.arrays import Array, Ints, Mask
from shardmill.errors import RecipeError
from shardmill.frameworks import tf
from shardmill.transforms.op import Given, GraphOp, Statistics, ValueType
from shardmill.transforms.ops.elements import element_distributions
from shardmill.transforms.statistics.quantiles import POINTS, Quantiles
from shardmill.transforms.statistics.summarizer import Summarizer
from shardmill.transforms.tensorflow.columns import Column
from shardmill.transforms.tensorflow.context import Context


class Bucketize(GraphOp):
    """Gives each number the id of its bucket, from 0. The buckets are fitted by quantile.

    A much repeated value gets a bucket of its own, and an infinity goes to an end. Null and NaN
    give the id `buckets`, so there are `buckets` + 1 ids. With `boundaries` nothing is fitted, and
    they give the id after the last bucket's.
    """

    name = "bucketize"
    takes = "numbers"

    buckets: Annotated[int, Field(strict=True, ge=2, le=POINTS // 4)] = 10
    """The most buckets to make, up to 4,096. Few distinct values give fewer."""
    per_element: bool = True
    """Whether each position of a vector or tensor has boundaries of its own."""

    boundaries: Annotated[tuple[StrictInt | StrictFloat, ...], Field(min_length=1)] | None = None
    """Rising numbers, each of which starts a bucket, as for `numpy.digitize`."""

    @model_validator(mode="after")
    def _boundaries_stand_alone(self) -> Self:
        if self.boundaries is not None:
            if len(self.options()) > 1:
                raise ValueError(
                    "boundaries are not fitted, so buckets and per_element cannot apply"
                )
            if not (
                np.isfinite(numbers := np.array(self.boundaries, float)).all()
                and all(np.diff(numbers) > 0)
            ):
                raise RecipeError(
                    "these must be finite, and each above the one before.", ("boundaries",)
                )
        return self

    def result(self, given: Given) -> ValueType:
        if self.boundaries:
            return given.type.holding(pa.int64(), len(self.boundaries) + 2)
        null_id = self.buckets if given.statistics is None else _null_id(given.statistics)
        return given.type.holding(pa.int64(), max(self.buckets, null_id + 1))

    def summarizer(self) -> Summarizer | None:
        return None if self.boundaries else Quantiles(per_element=self.per_element)

    def fit(self, summary: pa.RecordBatch, given: Given) -> Statistics:
        elements = element_distributions(summary, given, self.per_element)
        found = [values[bucket_starts(counts, self.buckets)[1:]] for values, counts in elements]
        if len(found) == 1:
            return Statistics({"boundaries": found[0].tolist(), "null_id": self.buckets})
        return Statistics({"null_id": self.buckets}, pa.record_batch({"boundaries": found}))

    def apply(self, column: Column, context: Context) -> Column:
        fixed = self.boundaries and {
            "boundaries": list(map(float, self.boundaries)),
            "null_id": len(self.boundaries) + 1,
        }
        statistics = Statistics(fixed) if fixed else context.statistics
        found = statistics["boundaries"]
        elements = [found] if isinstance(found, list) else found.to_pylist()
        width = max(*map(len, elements), 1)
        boundaries = np.array([own + [np.inf] * (width - len(own)) for own in elements])
        numbers = context.numbers(column)
        missing, null_id = tf.math.is_nan(numbers), _null_id(statistics)
        context.note(column, missing, f"null or NaN values went to bucket {null_id}")
        # Infinity must stay below the padding of the boundaries.
        usable = tf.where(missing, np.float64("-inf"), tf.minimum(numbers, np.finfo(float).max))
        by_element = tf.transpose(tf.reshape(usable, [-1, len(elements)]))
        ids = tf.transpose(tf.searchsorted(boundaries, by_element, "right", tf.int64))
        ids = tf.reshape(ids, [-1, *numbers.shape[1:]])
        return column.holding(tf.where(missing, np.int64(null_id), ids))


def _null_id(statistics: Statistics) -> int:
    """A stored fit that names none put null into the lowest bucket."""
    return statistics.values.get("null_id", 0)


def bucket_starts(counts: Ints, buckets: int) -> Ints:
    """Given how often each of some sorted values occurs, picks the first value of each bucket."""
    if len(counts) <= buckets:
        return np.arange(len(counts))
    heavy, share = _heavy_values(counts, buckets)
    edges = np.flatnonzero(np.concatenate([[True], heavy[1:] | heavy[:-1], [True]]))
    if len(edges) - 1 > buckets:
        return _even_starts(np.minimum(counts, share), buckets)
    runs = np.split(counts, edges[1:-1])
    allotted = zip(edges, runs, _allot(runs, buckets), strict=False)
    return np.concatenate([start + _even_starts(run, number) for start, run, number in allotted])


def _heavy_values(counts: Ints, buckets: int) -> tuple[Mask, float]:
    """The values that would fill a bucket alone, and a bucket's share of the others."""
    heavy = np.zeros(len(counts), bool)
    while True:
        share = counts[~heavy].sum() / (buckets - heavy.sum())
        if np.array_equal(heavier := heavy | (counts >= share), heavy):
            return heavy, share
        heavy = heavier


def _allot(runs: list[Ints], buckets: int) -> list[int]:
    """Gives each run a bucket, and each further one to the run whose buckets are fullest."""
    allotted = [1] * len(runs)
    fullest = [(-float(run.sum()), index) for index, run in enumerate(runs) if len(run) > 1]
    heapq.heapify(fullest)
    for _ in range(buckets - len(runs)):
        index = heapq.heappop(fullest)[1]
        allotted[index] += 1
        if allotted[index] < len(runs[index]):
            heapq.heappush(fullest, (-runs[index].sum() / allotted[index], index))
    return allotted


def _even_starts(weights: Array, buckets: int) -> Ints:
    middles = np.cumsum(weights) - weights / 2
    return np.unique(middles * buckets // weights.sum(), return_index=True)[1]
