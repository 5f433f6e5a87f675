"""Ops that give ids with no pass over the data, and the crossing of categories."""

import math
from typing import Annotated

import numpy as np
import pyarrow as pa
from pydantic import Field

from shardmill.arrow.types import element_type, inner_shape, is_bytes, list_depth
from shardmill.frameworks import Tensor, tf
from shardmill.transforms.op import Given, GraphOp, Op, ValueType
from shardmill.transforms.ops.categories import PADDING_ID, CategoryOp, hash_buckets
from shardmill.transforms.tensorflow.columns import Column
from shardmill.transforms.tensorflow.context import Context
from shardmill.transforms.values import form_of

Buckets = Annotated[int, Field(strict=True, ge=1, lt=1 << 62)]

_MOST_CROSSED = 32


class Hash(CategoryOp):
    """Gives 1 + the value's FarmHash fingerprint modulo `buckets`, and 0 for padding and null."""

    name = "hash"

    buckets: Buckets
    """How many ids there are besides 0."""

    def result(self, given: Given) -> ValueType:
        return given.type.holding(pa.int64(), self.buckets + 1, PADDING_ID)

    def apply(self, column: Column, context: Context) -> Column:
        context.note(column, column.nulls(), "null values became 0")
        ids = hash_buckets(column.values, self.buckets) + 1
        return column.holding(tf.where(column.nulls(), np.int64(PADDING_ID), ids))


class Cross(GraphOp):
    r"""Joins the columns of `from`, or the items of a vector, into one category such as `a|7`.

    A `|` or `\` in a value gets a `\` before it, and null is `\N`, so no two rows collide.
    """

    name = "cross"
    takes_categories = True
    combines = True

    buckets: Buckets | None = None
    """Goes on to `hash` with so many. Without it, put `vocabulary` next."""

    def parts(self) -> tuple[Op, ...]:
        return (self,) if self.buckets is None else (Cross(), Hash(buckets=self.buckets))

    def result(self, given: Given) -> ValueType:
        kinds = [given.type.kind, *given.others]
        for kind in kinds:
            if form_of(kind) == "float64" or list_depth(kind):
                advice = "For numbers, put bucketize before it."
                raise self.refusal("text, integers or dates", Given(ValueType(kind)), advice)
        if not 2 <= sum(math.prod(inner_shape(kind)) for kind in kinds) <= _MOST_CROSSED:
            advice = "Name the columns as from: [a, b]."
            raise self.refusal(f"2 to {_MOST_CROSSED} values a row", given, advice)
        return ValueType(pa.string())

    def apply(self, column: Column, context: Context) -> Column:
        kinds, parts = [context.given.type.kind, *context.given.others], []
        for each, kind in zip((column, *context.others), kinds, strict=True):
            spelt = tf.where(each.nulls(), r"\N", _spell(each.values, element_type(kind)))
            parts += tf.unstack(tf.reshape(spelt, [-1, math.prod(inner_shape(kind))]), axis=1)
        return Column(tf.strings.join(parts, "|"))


def _spell(values: Tensor, kind: pa.DataType) -> Tensor:
    if is_bytes(kind):
        return tf.io.encode_base64(values)
    if values.dtype == tf.string:
        return tf.strings.regex_replace(values, r"[|\\]", r"\\\0")
    return tf.strings.as_string(values)
