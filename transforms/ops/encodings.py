"""Ops that put a number which train has shown in the place of a category."""

import abc
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import pyarrow as pa
from pydantic import Field

from shardmill.arrow.arrays import Array, pack_tensors
from shardmill.arrow.types import is_number, is_sequence, type_name
from shardmill.errors import RecipeError, quote
from shardmill.frameworks import Tensor, tf
from shardmill.transforms.op import FOLD, Given, Statistics, ValueType
from shardmill.transforms.ops.categories import CategoryOp, token_table
from shardmill.transforms.statistics.counts import RowCounts, commonest, total_count
from shardmill.transforms.statistics.moments import TargetMoments
from shardmill.transforms.statistics.summarizer import Summarizer
from shardmill.transforms.tensorflow.columns import Column
from shardmill.transforms.tensorflow.context import Context


class Encoding(CategoryOp):
    def check_input(self, given: Given) -> None:
        super().check_input(given)
        if is_sequence(given.type.kind):
            advice = "Make a row of each item with explode, or one category with cross."
            raise self.refusal("one category for each row", given, advice)

    def result(self, given: Given) -> ValueType:
        return ValueType(pa.float32())

    def arguments(self, given: Given) -> tuple[str, ...]:
        return ()

    @abc.abstractmethod
    def encoded(self, statistics: Statistics) -> Array:
        """What serving gives for an unseen value, and then for each token."""

    def rows_of(self, column: Column, context: Context, fallback: str) -> Tensor:
        """Each value's row among the tokens, counted from 1, and 0 for null and unseen ones."""
        positions = context.token_positions(column)
        context.note(column, positions < 0, f"null or unseen values became {fallback}")
        return positions + 1


class Frequency(Encoding):
    """Gives the share of train's rows that have the value, as float32.

    It is fitted. Null and an unseen value give 0.
    """

    name = "frequency"

    def summarizer(self) -> Summarizer | None:
        return RowCounts()

    def fit(self, summary: pa.RecordBatch, given: Given) -> Statistics:
        return Statistics(
            {"rows": total_count(summary)}, token_table(commonest(summary, None), given)
        )

    def encoded(self, statistics: Statistics) -> Array:
        return np.append(0, statistics["count"]) / statistics["rows"]

    def apply(self, column: Column, context: Context) -> Column:
        shares = self.encoded(context.statistics)
        return column.holding(tf.gather(shares, self.rows_of(column, context, "0")))


class TargetMean(Encoding):
    """Gives (sum + smoothing × mean) / (count + smoothing) of the target, over train's rows.

    The sum and the count are of the rows with the same value, and the mean is of all. A train row
    leaves its own fold out of all three, so its own target does not reach it. Null and an unseen
    value give the mean. Serving needs no target.

    A frozen transform takes new files. It refuses one that has the name or the size of a file that
    it was fitted on, but not both, since rows that have moved to another fold would get their own
    target. That also holds for `stream()` once the sources have changed.
    """

    name = "target_mean"

    target: str
    """A source column of numbers or booleans. Rows in which it is null do not count."""
    smoothing: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 20
    """How many rows' weight the mean has."""
    folds: Annotated[int, Field(strict=True, ge=2, le=100)] = 5
    """How many folds there are. A row's file and position decide its own. Other splits and serving
    use all of train.
    """

    def other_columns(self) -> tuple[str, ...]:
        return (FOLD,)

    def fit_columns(self) -> tuple[str, ...]:
        return (self.target,)

    def check_fit_columns(self, kinds: Sequence[pa.DataType]) -> None:
        if not (is_number(kinds[0]) or pa.types.is_boolean(kinds[0]) or pa.types.is_null(kinds[0])):
            raise RecipeError(
                f"the target must be numbers or booleans, and {quote(self.target)} is "
                f"{type_name(kinds[0])}. Make one with derive, such as \"answer = 'yes'\"."
            )

    def summarizer(self) -> Summarizer | None:
        return TargetMoments(folds=self.folds)

    def fit(self, summary: pa.RecordBatch, given: Given) -> Statistics:
        keys = (summary := summary.sort_by("key"))["key"].dictionary_encode()
        # Row 0 has the rows with no key.
        places = keys.indices.fill_null(-1).to_numpy() + 1, summary["element"].to_numpy()
        counts, sums = np.zeros((2, len(keys.dictionary) + 1, self.folds))
        counts[places] = summary["count"].to_numpy()
        sums[places] = counts[places] * summary["mean"].to_numpy()
        counts, sums = _without_each_fold(counts), _without_each_fold(sums)
        # With no row in any other fold, nothing is known of the target.
        means = _ratio(sums.sum(0), counts.sum(0), 0)
        encoded = _ratio(sums + self.smoothing * means, counts + self.smoothing, means)[1:]
        seen = pa.record_batch({"value": keys.dictionary, "count": counts[1:, -1].astype(np.int64)})
        by_fold = pack_tensors(pa.array(encoded.ravel()), len(seen), (self.folds + 1,))
        table = token_table(seen, given).append_column("by_fold", by_fold)
        return Statistics({"mean": means[-1], "mean_by_fold": means.tolist()}, table)

    def encoded(self, statistics: Statistics) -> Array:
        by_fold = np.reshape(statistics["by_fold"].flatten(), (-1, self.folds + 1))
        return np.append(statistics["mean"], by_fold[:, -1])

    def apply(self, column: Column, context: Context) -> Column:
        statistics, (fold,) = context.statistics, context.others
        table = np.append(statistics["mean_by_fold"], statistics["by_fold"].flatten())
        folds = tf.where(fold.nulls(), np.int64(self.folds), fold.values % self.folds)
        rows = self.rows_of(column, context, "the mean")
        return column.holding(tf.gather(table, rows * (self.folds + 1) + folds))


def _without_each_fold(amounts: Array) -> Array:
    """For each fold the total of the others, and last that of all.

    They are added up anew, since a difference would keep a trace of the fold in its last bits.
    """
    folds = range(amounts.shape[1])
    return np.stack([*(np.delete(amounts, n, 1).sum(1) for n in folds), amounts.sum(1)], 1)


def _ratio(sums: Array, counts: Array, otherwise: Array | float) -> Array:
    return np.where(counts > 0, sums / np.where(counts > 0, counts, 1), otherwise)
