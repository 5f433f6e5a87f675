"""Ops that look at all values of one row, and at no other row."""

import numpy as np
import pyarrow as pa

from shardmill.arrow.types import is_bytes, is_sequence, is_text
from shardmill.frameworks import Tensor, tf
from shardmill.transforms.op import Given, GraphOp, ValueType
from shardmill.transforms.tensorflow import text
from shardmill.transforms.tensorflow.columns import Column
from shardmill.transforms.tensorflow.context import Context


class Length(GraphOp):
    """The number of items in a list, characters in text or bytes in bytes. Null gives 0."""

    name = "length"

    def result(self, given: Given) -> ValueType:
        if not any(
            is_a(given.type.kind) for is_a in (is_sequence, is_text, is_bytes, pa.types.is_null)
        ):
            raise self.refusal(
                "text or lists", given, "Declare the column as string under columns."
            )
        return ValueType(pa.int64())

    def apply(self, column: Column, context: Context) -> Column:
        if splits := column.as_lists().splits:
            return Column(splits[0][1:] - splits[0][:-1])
        context.note(column, column.nulls(), "null values became 0")
        unit = "BYTE" if is_bytes(context.given.type.kind) else "UTF8_CHAR"
        return Column(tf.cast(tf.strings.length(text.without_nulls(column), unit=unit), tf.int64))


class _Rows:
    """The finite numbers of each row, divided by the row's largest so that no square overflows.

    Sums go by segment, in the order of the values, so they do not depend on the batch.
    """

    def __init__(self, column: Column, context: Context) -> None:
        self._column = column
        flat = column.holding(context.numbers(column)).as_lists()
        self._owners, self._rows = flat.row_numbers(), flat.rows
        self.finite = tf.math.is_finite(flat.values)
        context.refuse_infinite(flat, flat.values)
        context.note(flat, ~self.finite, "null or NaN values counted for nothing")
        numbers = self.only_finite(flat.values)
        largest = tf.math.unsorted_segment_max(tf.abs(numbers), self._owners, self._rows)
        self.scale = tf.maximum(largest, 0)
        self.values = tf.math.divide_no_nan(numbers, self.spread(self.scale))

    def only_finite(self, values: Tensor) -> Tensor:
        return tf.where(self.finite, values, np.float64(0))

    def sum(self, values: Tensor) -> Tensor:
        return tf.math.unsorted_segment_sum(values, self._owners, self._rows)

    def mean(self, values: Tensor) -> Tensor:
        return tf.math.divide_no_nan(self.sum(values), self.counts())

    def counts(self) -> Tensor:
        return self.sum(tf.cast(self.finite, tf.float64))

    def spread(self, by_row: Tensor) -> Tensor:
        return tf.gather(by_row, self._owners)

    def divided(self, values: Tensor, squares: Tensor) -> Column:
        """Divides by the root of each row's `squares`, and gives the column its shape back."""
        results = tf.math.divide_no_nan(values, self.spread(tf.sqrt(squares)))
        return self._column.holding(tf.reshape(results, [-1, *self._column.values.shape[1:]]))


class RowOp(GraphOp):
    takes = "numbers"
    version = 1

    @property
    def refuses(self) -> bool:
        return True

    def result(self, given: Given) -> ValueType:
        if not is_sequence(given.type.kind):
            raise self.refusal("a list or a vector", given, "Name several columns in from.")
        return given.type.holding(pa.float32())


class RowMean(RowOp):
    """The mean of a row's values that are not null, or NaN if it has none.

    An infinity makes a bad row.
    """

    name = "row_mean"

    def result(self, given: Given) -> ValueType:
        return ValueType(super().result(given).element)

    def apply(self, column: Column, context: Context) -> Column:
        rows = _Rows(column, context)
        means, is_empty = Column(rows.mean(rows.values) * rows.scale), rows.counts() == 0
        context.refuse_infinite(means, means.values, means.values)
        context.note(means, is_empty, "rows with no value became NaN")
        return Column(tf.where(is_empty, np.float64("nan"), means.values))


class RowZScore(RowOp):
    """Scales each row by its own mean and deviation. Null, NaN and a constant row give 0.

    An infinity makes a bad row.
    """

    name = "row_z_score"

    def apply(self, column: Column, context: Context) -> Column:
        rows = _Rows(column, context)
        deviations = rows.only_finite(rows.values - rows.spread(rows.mean(rows.values)))
        return rows.divided(deviations, rows.mean(tf.square(deviations)))


class L2Normalize(RowOp):
    """Scales each row to a length of 1. Null and NaN give 0, and a row of zeros stays.

    An infinity makes a bad row.
    """

    name = "l2_normalize"

    def apply(self, column: Column, context: Context) -> Column:
        rows = _Rows(column, context)
        return rows.divided(rows.values, rows.sum(tf.square(rows.values)))
