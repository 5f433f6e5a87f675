"""Ops that lengthen or shorten lists."""

import abc
from dataclasses import replace
from typing import Annotated, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, StrictInt, model_validator

from shardmill.arrow.arrays import offsets_of, ranges
from shardmill.arrow.padding import NO_CLASS
from shardmill.arrow.types import inner_shape, is_text, list_depth
from shardmill.errors import quote
from shardmill.frameworks import Tensor, tf
from shardmill.options import Count, PositiveCount
from shardmill.transforms.kernel import ArrowColumn, KernelContext
from shardmill.transforms.op import UNKNOWN_SIZE, Given, GraphOp, ValueType
from shardmill.transforms.tensorflow import text
from shardmill.transforms.tensorflow.columns import Column, offsets_for
from shardmill.transforms.tensorflow.context import Context
from shardmill.transforms.values import fits, without_fixed_axes

_LONGEST_NGRAM = 16
_SPLIT_FIRST = "Put an op that makes a list, such as words, before it."


class InnerListOp(GraphOp):
    """Works on each innermost list."""

    @abc.abstractmethod
    def change(self, column: Column, context: Context) -> tuple[Tensor, Tensor]:
        """Returns the new values end to end, and where each list starts."""

    def check_input(self, given: Given) -> None:
        super().check_input(given)
        kind = given.type.kind
        if not list_depth(kind) or inner_shape(kind):
            raise self.refusal("lists of plain values", given, _SPLIT_FIRST)

    def apply(self, column: Column, context: Context) -> Column:
        values, starts = self.change(column, context)
        return Column(values, (*column.splits[:-1], starts))


class Ngrams(InnerListOp):
    """Joins neighbouring tokens. A list gives all n-grams of the first size, then of the next.

    A null token counts as empty text.
    """

    name = "ngrams"
    takes = "text"

    sizes: Annotated[
        tuple[Annotated[PositiveCount, Field(le=_LONGEST_NGRAM)], ...], Field(min_length=1)
    ] = (1, 2)
    """How many tokens to join."""

    separator: str = " "
    """What goes between them."""

    def result(self, given: Given) -> ValueType:
        return ValueType(without_fixed_axes(given.type.holding(pa.string()).kind))

    def change(self, column: Column, context: Context) -> tuple[Tensor, Tensor]:
        context.note(column, column.nulls(), "null tokens became empty text")
        return tf.raw_ops.StringNGrams(
            data=text.without_nulls(column),
            data_splits=column.splits[-1],
            separator=self.separator,
            ngram_widths=list(self.sizes),
            left_pad="",
            right_pad="",
            pad_width=0,
            preserve_short_sequences=False,
        )


class BeginEnd(InnerListOp):
    """Puts a token before and after each list, even an empty one. Among ids it is an id.

    To cut a tokenizer's ids and keep the end token, set its `add_special_tokens: false`, and put
    this after `truncate`. Right after `tokenizer` or `chat`, both run without TensorFlow.
    """

    name = "begin_end"
    takes = None
    follows_tokens = True

    begin: StrictInt | str | None = None
    """The token to put in front."""

    end: StrictInt | str | None = None
    """The token to put behind."""

    @model_validator(mode="after")
    def _has_a_token(self) -> Self:
        if not self.markers:
            raise ValueError("give begin, end or both")
        return self

    @property
    def markers(self) -> list[int | str]:
        return [marker for marker in (self.begin, self.end) if marker is not None]

    def result(self, given: Given) -> ValueType:
        element, ids = given.type.element, given.type.ids
        element = pa.string() if pa.types.is_null(element) else element
        element = pa.int64() if ids is not None else element
        for marker in self.markers:
            if not fits(marker, element):
                advice = "Give text before vocabulary, and ids after it. A tokenizer has add_eos."
                raise self.refusal(f"a list that can hold {quote(marker)}", given, advice)
        if ids not in (None, UNKNOWN_SIZE):
            ids = max(ids or 0, *(int(marker) + 1 for marker in self.markers))
        pad_id = None if given.type.pad_id in self.markers else given.type.pad_id
        return ValueType(without_fixed_axes(given.type.holding(element).kind), ids, pad_id)

    def change(self, column: Column, context: Context) -> tuple[Tensor, Tensor]:
        return enclose(column.values, column.splits[-1], self.begin, self.end)

    def has_kernel(self, given: Given) -> bool:
        return given.type.ids is not None

    def kernel(self, column: ArrowColumn, context: KernelContext) -> ArrowColumn:
        starts, values = column.splits[-1], column.values.cast(pa.int64())
        ends = ((starts[:-1], self.begin), (starts[1:], self.end))
        places = np.stack([own for own, marker in ends if marker is not None], 1).reshape(-1)
        markers = np.tile(np.array(self.markers, np.int64), len(starts) - 1)
        nulls = np.insert(column.nulls(), places, False) if values.null_count else None
        values = pa.array(np.insert(values.fill_null(0).to_numpy(), places, markers), mask=nulls)
        starts = starts + len(self.markers) * np.arange(len(starts))
        return ArrowColumn(values, (*column.splits[:-1], starts))


def enclose(
    values: Tensor, starts: Tensor, begin: int | str | None, end: int | str | None
) -> tuple[Tensor, Tensor]:
    added = int(begin is not None) + int(end is not None)
    new_starts = starts + added * tf.range(tf.size(starts, tf.int64))
    marks = [(new_starts[:-1, None], begin), (new_starts[1:, None] - 1, end)]
    marks = [(places, marker) for places, marker in marks if marker is not None]
    is_value = tf.ones([new_starts[-1]], tf.int32)
    for places, _ in marks:
        is_value = tf.tensor_scatter_nd_update(
            is_value, places, tf.zeros_like(places[:, 0], tf.int32)
        )
    # One gather is several times as fast as a scatter of all values. The padding is overwritten.
    values = tf.gather(tf.concat([tf.zeros([1], values.dtype), values], 0), tf.cumsum(is_value))
    for places, marker in marks:
        markers = tf.fill(tf.shape(places)[:1], tf.constant(marker, values.dtype))
        values = tf.tensor_scatter_nd_update(values, places, markers)
    return values, new_starts


class Truncate(GraphOp):
    """Shortens each list to `length` items, or text to `length` characters. Cuts are counted."""

    name = "truncate"
    takes = None
    follows_tokens = True

    length: PositiveCount
    """The most items or characters to keep."""

    keep: Literal["start", "end"] = "start"
    """Which end stays."""

    axis: Count = 0
    """In a list of lists, 0 is the outer list and 1 the inner ones."""

    def result(self, given: Given) -> ValueType:
        kind = given.type.kind
        is_plain_text = (is_text(kind) or pa.types.is_null(kind)) and not self.axis
        if not is_plain_text and self.axis >= list_depth(kind):
            wanted = f"lists nested {self.axis + 1} deep" if self.axis else "text or lists"
            raise self.refusal(wanted, given, _SPLIT_FIRST)
        return replace(given.type, kind=pa.string() if is_plain_text else without_fixed_axes(kind))

    def apply(self, column: Column, context: Context) -> Column:
        if not column.splits:
            return self._of_text(column, context)
        outer, starts = column.splits[: self.axis], column.splits[self.axis]
        lengths = starts[1:] - starts[:-1]
        context.note(Column(lengths, outer), lengths > self.length, "lists were cut")
        kept = tf.minimum(lengths, self.length)
        first = starts[:-1] if self.keep == "start" else starts[1:] - kept
        items = Column(column.values, column.splits[self.axis + 1 :]).as_tensor()
        inner = Column.of_tensor(tf.gather(items, tf.ragged.range(first, first + kept).values))
        return Column(inner.values, (*outer, offsets_for(kept), *inner.splits))

    def has_kernel(self, given: Given) -> bool:
        return given.type.ids is not None and not self.axis

    def kernel(self, column: ArrowColumn, context: KernelContext) -> ArrowColumn:
        (starts, *inner), rows = column.splits, ArrowColumn(column.values)
        kept = np.minimum(lengths := np.diff(starts), self.length)
        context.note(rows, lengths > self.length, "lists were cut")
        first = starts[:-1] if self.keep == "start" else starts[1:] - kept
        items, splits = ranges(first, kept), [offsets_of(kept)]
        for own in inner:
            splits.append(offsets_of(sizes := np.diff(own)[items]))
            items = ranges(own[items], sizes)
        cut = ArrowColumn(column.values.take(items), tuple(splits))
        if context.given.type.are_labels and context.given.prompts and self.keep == "start":
            why = f"has more than {self.length:,} ids, so truncate would cut off its prompt"
            context.refuse(rows, lengths > self.length, why)
        elif context.given.type.are_labels:
            had, has = (c.count_by_row(c.values.to_numpy() != NO_CLASS) for c in (column, cut))
            context.note(rows, (had > 0) & (has == 0), "rows have no label left")
        return cut

    def _of_text(self, column: Column, context: Context) -> Column:
        excess = tf.strings.length(column.values, unit="UTF8_CHAR") - self.length
        too_long = (excess > 0) & ~column.nulls()
        context.note(column, too_long, "texts were cut")
        start = 0 if self.keep == "start" else -self.length

        def cut(values: Tensor) -> Tensor:
            return tf.strings.substr(values, start, self.length, "UTF8_CHAR")

        return column.holding(text.on_chosen(column.values, too_long, cut))
