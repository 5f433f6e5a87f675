"""Ops that turn ids into vectors."""

import numpy as np
import pyarrow as pa

from shardmill.arrow.types import is_list
from shardmill.errors import RecipeError
from shardmill.frameworks import Tensor, tf
from shardmill.options import PositiveCount
from shardmill.transforms.op import Given, GraphOp, Statistics, ValueType
from shardmill.transforms.statistics.counts import DocumentCounts
from shardmill.transforms.statistics.summarizer import Summarizer
from shardmill.transforms.tensorflow.columns import Column
from shardmill.transforms.tensorflow.context import Context

MAX_WIDTH = 1 << 17


class EncodingOp(GraphOp):
    def width(self, given: Given) -> int:
        if given.type.ids is None:
            advice = "Put vocabulary, label, hash or bucketize before it."
            raise self.refusal("ids", given, advice)
        return given.type.ids

    def vector(self, given: Given) -> pa.DataType:
        if (width := self.width(given)) > MAX_WIDTH:
            raise RecipeError(
                f"{self.name} would make vectors of {width:,} numbers, and the limit is "
                f"{MAX_WIDTH:,}. Make fewer ids, or keep the ids and embed them in the model."
            )
        return pa.list_(pa.float32(), width)

    def valid_ids(self, column: Column, context: Context) -> Tensor:
        """The ids, with -1 for those that set no position."""
        ids, width = column.values, self.width(context.given)
        outside = (ids < 0) | (ids >= width)
        # An op that gives ids has refused such a row itself, and with a better reason.
        if self.refuses:
            context.refuse(
                column, outside & ~column.nulls(), f"gives an id outside 0 to {width - 1}"
            )
        return tf.where(outside, np.int64(-1), ids)

    def counts_by_row(self, column: Column, context: Context) -> Tensor:
        column, width = column.as_lists(), self.width(context.given)
        ids = self.valid_ids(column, context)
        cells = tf.where(ids < 0, ids, column.row_numbers() * width + ids)
        ones = tf.ones(tf.shape(cells), tf.float64)
        return tf.reshape(
            tf.math.unsorted_segment_sum(ones, cells, column.rows * width), [-1, width]
        )


class HotOp(EncodingOp):
    size: PositiveCount | None = None
    """For a source column that already holds ids: how many there are."""

    @property
    def refuses(self) -> bool:
        return self.size is not None

    def width(self, given: Given) -> int:
        element = given.type.element
        if self.size and (pa.types.is_integer(element) or pa.types.is_boolean(element)):
            return self.size
        return super().width(given)


class OneHot(HotOp):
    """Turns each id into a float32 vector with a 1 at that id. Null gives zeros.

    After `vocabulary` or `hash`, a null has become the id 0. A vector may be 131,072 wide.
    """

    name = "one_hot"

    def result(self, given: Given) -> ValueType:
        return given.type.holding(self.vector(given))

    def apply(self, column: Column, context: Context) -> Column:
        ids = self.valid_ids(column, context)
        return column.holding(tf.one_hot(ids, self.width(context.given), dtype=tf.float64))


class MultiHot(HotOp):
    """Turns all ids of a row into one float32 vector with a 1 at each.

    Null sets nothing. A vector may be 131,072 wide.
    """

    name = "multi_hot"

    def result(self, given: Given) -> ValueType:
        return ValueType(self.vector(given))

    def apply(self, column: Column, context: Context) -> Column:
        return Column(tf.minimum(self.counts_by_row(column, context), 1))


class TfIdf(EncodingOp):
    """Weighs each id by (count / length) × (1 + ln((1 + rows) / (1 + rows that have it))).

    It is fitted, and follows an op that gives ids.
    """

    name = "tf_idf"

    per_token: bool = False
    """Gives a list with the weight of each token, and not a vector with that of each id."""

    def result(self, given: Given) -> ValueType:
        self.width(given)
        if not (is_list(given.type.kind) and pa.types.is_integer(given.type.kind.value_type)):
            raise self.refusal("a list of ids", given, "Put words and vocabulary before it.")
        return ValueType(pa.list_(pa.float32()) if self.per_token else self.vector(given))

    def summarizer(self) -> Summarizer | None:
        return DocumentCounts()

    def fit(self, summary: pa.RecordBatch, given: Given) -> Statistics:
        counts = np.zeros(self.width(given) + 1, np.int64)
        counts[summary["value"].to_numpy()] = summary["count"].to_numpy()
        idf = 1 + np.log((1 + counts[-1]) / (1 + counts[:-1]))
        return Statistics(
            {"rows": int(counts[-1])}, pa.record_batch({"count": counts[:-1], "idf": idf})
        )

    def apply(self, column: Column, context: Context) -> Column:
        idf, starts = context.statistics["idf"].to_numpy(), column.splits[0]
        lengths = tf.cast(starts[1:] - starts[:-1], tf.float64)
        if not self.per_token:
            counts = self.counts_by_row(column, context)
            return Column(tf.math.divide_no_nan(counts * idf, lengths[:, None]))
        ids, rows = tf.maximum(self.valid_ids(column, context), 0), column.row_numbers()
        _, pairs, counts = tf.unique_with_counts(rows * len(idf) + ids)
        weights = tf.cast(tf.gather(counts, pairs), tf.float64) * tf.gather(idf, ids)
        return column.holding(tf.math.divide_no_nan(weights, tf.gather(lengths, rows)))
