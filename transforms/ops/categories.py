"""Ops that give each distinct value an id."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, StrictBool, model_validator

from shardmill.arrow.arrays import Array, Mask
from shardmill.arrow.padding import NO_CLASS
from shardmill.arrow.types import is_text, type_name
from shardmill.errors import RecipeError, UsageError
from shardmill.frameworks import Tensor, tf
from shardmill.options import Count, PositiveCount
from shardmill.transforms.kernel import ArrowColumn, KernelContext
from shardmill.transforms.op import (
    TOKEN,
    UNKNOWN_SIZE,
    Given,
    GraphOp,
    Statistics,
    Takes,
    ValueType,
)
from shardmill.transforms.ops.files import read_tokens
from shardmill.transforms.statistics.counts import ValueCounts, commonest, total_count
from shardmill.transforms.statistics.summarizer import Summarizer
from shardmill.transforms.tensorflow.columns import Column
from shardmill.transforms.tensorflow.context import Context, key_tensor
from shardmill.transforms.values import as_keys, form_of, from_form, rows_where, to_form

PADDING, UNKNOWN = "<pad>", "<unk>"
PADDING_ID = 0
FIRST_TOKEN_ID = 2

_MOST_TOKENS_AS_ARGUMENT = 2048
"""The graph hashes these in each call, which for so few costs less than a lookup table does."""
_UNKNOWN_VALUES, _NULL_VALUES = "values were unknown", "null values became 0"
_PADDING_TOKENS = frozenset({PADDING, "[pad]", "<|pad|>", "<|padding|>"})


def pad_id_for(first_token: str | None) -> int | None:
    """For another program's vocabulary: 0, if that id is set aside for padding."""
    return PADDING_ID if str(first_token).lower() in _PADDING_TOKENS else None


class CategoryOp(GraphOp):
    takes_categories = True

    def check_input(self, given: Given) -> None:
        super().check_input(given)
        if pa.types.is_decimal(given.type.element):
            advice = "Declare the column as string or int64 under columns."
            raise self.refusal("text, integers, floats or dates", given, advice)

    def arguments(self, given: Given) -> tuple[str, ...]:
        assert given.statistics is not None
        tokens = given.statistics[TOKEN]
        # A column that has shown only nulls travels as text, whatever its tokens are.
        is_alike = form_of(tokens.type) == form_of(given.type.kind)
        return (TOKEN,) if is_alike and len(tokens) <= _MOST_TOKENS_AS_ARGUMENT else ()

    def has_kernel(self, given: Given) -> bool:
        return form_of(given.type.kind) != "float64"


class Vocabulary(CategoryOp):
    """Fits the tokens, and gives 0 for padding and null, 1 for unknown, then ids from 2.

    The ids go by falling count, and ties by rising UTF-8 bytes. It takes text, bytes, integers,
    floats, booleans and dates. The integer -2⁶³ stands for null and is a bad row, so declare a
    column that has it as `string`.
    """

    name = "vocabulary"

    size: PositiveCount | None = None
    """How many tokens to keep. By default all."""
    min_count: PositiveCount = 1
    """How often a token must occur to be kept."""
    oov_buckets: Count = 0
    """Spreads unknown tokens by hash over this many ids after the last token's, in place of 1."""
    file: str | None = None
    """Takes the tokens from a file and not from the data: one a line, in the order of their ids."""
    shared: Annotated[str, Field(min_length=1)] | None = None
    """Features that give the same name have one vocabulary, counted over all of them.

    They must have the same options and the same type of value.
    """
    keep_ids: StrictBool = False
    """A later build keeps every id that its output has given, also of tokens that are gone from the
    data. New tokens get the next ids, up to `size`.

    The ids follow the name of the feature or of the shared vocabulary, also through an edit or
    `--overwrite`. To number anew, delete the output. It cannot go with `oov_buckets`, and all
    distinct tokens must fit in memory.
    """

    @model_validator(mode="after")
    def _counts_only_without_file(self) -> Self:
        if self.file and self.min_count > 1:
            raise ValueError("a file has no counts, so min_count cannot apply")
        if self.file and (self.shared or self.keep_ids):
            raise ValueError("a file fixes the ids already, so shared and keep_ids cannot apply")
        if self.keep_ids and self.oov_buckets:
            raise ValueError("new tokens would take the ids of oov_buckets. Leave one of them out")
        return self

    @property
    def shares(self) -> str | None:
        return self.shared

    def result(self, given: Given) -> ValueType:
        if given.statistics is None:
            return given.type.holding(pa.int64(), UNKNOWN_SIZE, PADDING_ID)
        ids = FIRST_TOKEN_ID + len(given.statistics["token"]) + self.oov_buckets
        return given.type.holding(pa.int64(), ids, PADDING_ID)

    def needs(self) -> Takes | None:
        return "text" if self.file else self.takes

    def load(self, base: str) -> Statistics | None:
        if self.file is None:
            return None
        tokens = pa.array(read_tokens(self.file, base, "file")[: self.size], pa.string())
        values = {"first_id": FIRST_TOKEN_ID, "tokens": len(tokens)}
        return Statistics(values, pa.record_batch({"token": tokens}))

    def tokens(self, statistics: Statistics | None) -> list[Any] | None:
        assert statistics is not None
        return [PADDING, UNKNOWN, *statistics["token"].to_pylist(), *[UNKNOWN] * self.oov_buckets]

    def summarizer(self) -> Summarizer | None:
        return None if self.file else ValueCounts()

    def summary_rows_needed(self) -> int | None:
        return None if self.keep_ids else self.size

    def fit(self, summary: pa.RecordBatch, given: Given) -> Statistics:
        kept = _after_earlier(commonest(summary, self.size, self.min_count), summary, given)
        if given.earlier and self.size:
            kept = kept[: max(self.size, len(given.earlier[TOKEN]))]
        values = {
            "first_id": FIRST_TOKEN_ID,
            "tokens": len(kept),
            "coverage": total_count(kept) / total_count(summary),
        }
        return Statistics(values, token_table(kept, given, self.keep_ids or bool(self.shared)))

    def drift(self, summary: pa.RecordBatch, statistics: Statistics) -> dict[str, float] | None:
        unknown = summary.filter(
            pc.invert(pc.is_in(summary["value"], to_form(statistics["token"])))
        )
        return {
            "values": total_count(summary),
            "unknown_rate": total_count(unknown) / total_count(summary),
            "fitted_unknown_rate": 1 - statistics["coverage"],
        }

    def arguments(self, given: Given) -> tuple[str, ...]:
        return () if self.oov_buckets else super().arguments(given)

    def apply(self, column: Column, context: Context) -> Column:
        positions, nulls = context.token_positions(column), column.nulls()
        ids = positions + FIRST_TOKEN_ID
        if self.oov_buckets:
            first = FIRST_TOKEN_ID + len(context.statistics[TOKEN])
            ids = tf.where(
                positions < 0, hash_buckets(column.values, self.oov_buckets) + first, ids
            )
        context.note(column, (positions < 0) & ~nulls, _UNKNOWN_VALUES)
        context.note(column, nulls, _NULL_VALUES)
        return column.holding(tf.where(nulls, tf.constant(PADDING_ID, tf.int64), ids))

    def has_kernel(self, given: Given) -> bool:
        return not self.oov_buckets and super().has_kernel(given)

    def kernel(self, column: ArrowColumn, context: KernelContext) -> ArrowColumn:
        ids = context.token_positions(column)
        ids += FIRST_TOKEN_ID
        if column.values.null_count:
            context.note(column, nulls := column.nulls(), _NULL_VALUES)
            ids[nulls] = PADDING_ID
        context.note(column, ids == FIRST_TOKEN_ID - 1, _UNKNOWN_VALUES)
        return column.holding(ids)


_NULL_CLASS = "is not a class\nLeave out such rows with a filter under rows"
_UNSEEN_CLASS = (
    "is not among the classes that the label was fitted on\n"
    "Use vocabulary to give unseen values an id"
)


class Label(CategoryOp):
    """Fits the classes, and gives their ids from 0 in sorted order.

    A null or an unseen class makes a bad row.

    It takes the same types as `vocabulary`.
    """

    name = "label"

    keep_ids: StrictBool = False
    """Keeps the ids from build to build, as the same option of `vocabulary` does."""

    @property
    def refuses(self) -> bool:
        return True

    def result(self, given: Given) -> ValueType:
        ids = UNKNOWN_SIZE if given.statistics is None else len(given.statistics["token"])
        return given.type.holding(pa.int64(), ids, NO_CLASS)

    def summarizer(self) -> Summarizer | None:
        return ValueCounts()

    def tokens(self, statistics: Statistics | None) -> list[Any] | None:
        return statistics["token"].to_pylist() if statistics else None

    def fit(self, summary: pa.RecordBatch, given: Given) -> Statistics:
        keys = summary["value"]
        is_unsigned = pa.types.is_uint64(given.type.element)
        classes = summary.take(pc.sort_indices(keys.view(pa.uint64()) if is_unsigned else keys))
        classes = _after_earlier(classes, summary, given)
        return Statistics(
            {"first_id": 0, "classes": len(classes)}, token_table(classes, given, self.keep_ids)
        )

    def apply(self, column: Column, context: Context) -> Column:
        positions = context.token_positions(column)
        context.refuse(column, column.nulls(), _NULL_CLASS)
        context.refuse(column, (positions < 0) & ~column.nulls(), _UNSEEN_CLASS)
        return column.holding(positions)

    def kernel(self, column: ArrowColumn, context: KernelContext) -> ArrowColumn:
        positions, nulls = context.token_positions(column), column.nulls()
        context.refuse(column, nulls, _NULL_CLASS)
        context.refuse(column, (positions < 0) & ~nulls, _UNSEEN_CLASS)
        return column.holding(positions)

    def inverse(self, values: Array, given: Given, others: Sequence[pa.Array]) -> Array:
        assert given.statistics is not None
        classes = given.statistics[TOKEN].to_numpy(zero_copy_only=False)
        if not (is_id := np.isin(values, np.arange(len(classes)))).all():
            raise UsageError(
                f"label has the ids 0 to {len(classes) - 1:,}, not {values[~is_id].flat[0]:g}. "
                "For a model's scores, take the argmax first."
            )
        return classes[values.astype(np.int64)]

    def refusals(self, columns: Sequence[pa.Array], given: Given) -> Mapping[str, Mask]:
        found = {_NULL_CLASS: rows_where(columns[0], lambda values: as_keys(values).is_null())}
        if given.statistics:
            classes = as_keys(given.statistics["token"])
            found[_UNSEEN_CLASS] = rows_where(
                columns[0], lambda values: pc.invert(pc.is_in(as_keys(values), classes))
            )
        return found


def hash_buckets(values: Tensor, buckets: int) -> Tensor:
    """FarmHash's fingerprint of each value's text, which no release of TensorFlow changes."""
    values = key_tensor(values)
    text = values if values.dtype == tf.string else tf.strings.as_string(values)
    return tf.strings.to_hash_bucket_fast(text, buckets)


def _after_earlier(ranked: pa.RecordBatch, summary: pa.RecordBatch, given: Given) -> pa.RecordBatch:
    """Puts the tokens that have an id already in front, also those that no row has now."""
    if given.earlier is None:
        return ranked
    old, kind = given.earlier[TOKEN], given.type.element
    is_spelt = pa.types.is_integer(old.type) and (is_text(kind) or pa.types.is_integer(kind))
    if old.type != kind and not (is_spelt or form_of(old.type) == form_of(kind) == "float64"):
        raise RecipeError(
            f"keep_ids has given ids to values of {type_name(old.type)}, and the column is now "
            f"{type_name(kind)}. Declare the earlier type, or choose another output path."
        )
    tokens = to_form(old.cast(kind) if is_text(kind) else old)
    counts = summary["count"].take(pc.index_in(tokens, summary["value"])).fill_null(0)
    new = ranked.filter(pc.invert(pc.is_in(ranked["value"], tokens)))
    return pa.concat_batches([pa.record_batch({"value": tokens, "count": counts}), new])


def token_table(summary: pa.RecordBatch, given: Given, is_mixed: bool = False) -> pa.RecordBatch:
    element = given.type.element
    # Between ops a float32 is held as a float64, which must not be rounded here.
    kind = pa.float64() if pa.types.is_floating(element) else element
    # Another feature, or an earlier build, may have had wider integers.
    kind = pa.int64() if is_mixed and pa.types.is_integer(kind) and kind != pa.uint64() else kind
    return pa.record_batch({"token": from_form(summary["value"], kind), "count": summary["count"]})
