"""Suggests ops for a column from a sample. None can reject a row but for a broken file.

A column that an op might harm is kept as it is, and its comment says why.
"""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrow.arrays import Array, Mask
from shardmill.arrow.types import element_type, is_bytes, is_list, is_number, is_text, type_name
from shardmill.errors import quote
from shardmill.spellings import two_spellings
from shardmill.starter.media import ops_for_files
from shardmill.transforms.values import as_numbers
from shardmill.units import count_of

SURELY_IN_TRAIN = 12
"""The chance that this many distinct rows all miss a train split of 90% is 1 in 10^12."""

_ID_NAME = re.compile(r"(?i:(.*[_ .-])?(id|uuid|key)_*|path|index)|.*[a-z]I[dD]")
_LABEL_NAME = re.compile(r"(?i)labels?|target|class|category|intent|sentiment|species|y")
_CODE_NAME = re.compile(
    r"(?i)(.*[_ .-])?(zip|postal|post|plz|pin|phone|fips|isbn|sku)([_ .-]?(code|number|no))?5?"
    r"|.*[_ .-](code|no|nr|class|label|type|category)|code"
)
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*"
_BESIDE_DIGITS = rf"\b(?:{_MONTH}|{_WEEKDAY}|[ap]m|utc|gmt|usd|eur|gbp|chf|inr|jpy|rs|kr)\b|\dT\d"
# What is left of a date, a time, a price or a measure: digits and signs, and perhaps a unit.
_FIGURE = r"^\PL*\d\PL*(?:\pL{1,4}\.?)?$"
_FEW_CLASSES = 20
_VOCABULARY = "{vocabulary: {size: 30000}}"
_MOST_CLASSES = 1000


@dataclass(frozen=True)
class Suggestion:
    ops: list[str]
    comment: str
    identifies_rows: bool = False
    is_left_out: bool = False


@dataclass(frozen=True)
class SampledRows:
    """What is known of the sampled rows."""

    in_train: Mask
    """False for those of a source that is held out."""
    is_everything: bool
    fewest_values: int
    """A column with fewer may have none in the train split, so it is kept."""


def suggest(name: str, column: pa.Array, rows: SampledRows) -> Suggestion:
    kind, values = column.type, column.drop_null()
    fitted = column.filter(rows.in_train).drop_null()
    about = type_name(kind) + (
        f", {column.null_count / len(column):.0%} null" if column.null_count else ""
    )
    if _PANDAS_INDEX.fullmatch(name) and pa.types.is_integer(kind):
        return Suggestion([], "the row numbers of a pandas frame", is_left_out=True)
    if is_bytes(kind) and (found := ops_for_files(column)):
        return Suggestion(*found, identifies_rows=True)
    if is_list(kind) and is_text(kind.value_type):
        has_gaps = values.flatten().null_count
        filled = 0 if has_gaps else np.count_nonzero(pc.list_value_length(fitted))
        return Suggestion([_VOCABULARY] if filled >= rows.fewest_values else [], about)
    if is_list(kind) and _is_message(kind.value_type):
        return Suggestion([], "conversations; for ids and labels, use {chat: {pretrained: MODEL}}")
    if kind != element_type(kind) or not (is_text(kind) or is_number(kind)):
        return Suggestion([], about)
    if pa.types.is_float16(kind):
        values = values.cast(pa.float32())
    distinct = len(values.unique())
    about += f", {count_of(distinct, 'distinct value')}"
    if _ID_NAME.fullmatch(name) and not pa.types.is_floating(kind):
        return Suggestion([], about, identifies_rows=distinct == len(column))
    if _LABEL_NAME.fullmatch(name) and distinct <= _MOST_CLASSES:
        if not is_text(kind):
            return Suggestion([], f"{about}; looks like the label")
        counts = pc.value_counts(fitted).field("counts").to_numpy()
        is_known = rows.is_everything and not column.null_count and len(counts) == distinct
        if is_known and len(counts) and counts.min() >= 2 * rows.fewest_values - 1:
            return Suggestion(["label"], about)
    if is_text(kind):
        return _for_text(fitted, about, rows.fewest_values)
    if np.isfinite(as_numbers(fitted, False)).sum() < rows.fewest_values or distinct <= 2:
        return Suggestion([], about)
    may_be_negative = not (rows.is_everything or pa.types.is_unsigned_integer(kind))
    return _for_numbers(name, as_numbers(values, False)[:, 0], about, may_be_negative)


def doubt_about_classes(name: str, column: pa.ChunkedArray, ops: list[str]) -> str | None:
    """It looks at the held-out rows too, since another file may spell the labels another way."""
    if not is_text(column.type) or "words" in ops or _ID_NAME.fullmatch(name):
        return None
    classes = column.unique().drop_null()
    if len(classes) > _MOST_CLASSES or _hardly_repeat(
        len(classes), len(column) - column.null_count
    ):
        return None
    return (found := two_spellings(classes.to_pylist())) and f"In {quote(name)}, {found}"


def _hardly_repeat(distinct: int, values: int) -> bool:
    return distinct > max(0.9 * values, _FEW_CLASSES)


def _unsure(about: str, doubt: str) -> Suggestion:
    return Suggestion([], f"{about}; kept, since it may hold {doubt}")


def _for_text(values: pa.Array, about: str, fewest_values: int) -> Suggestion:
    words = pc.count_substring_regex(values, r"[\pL\pN\pP\pS]+").to_numpy()
    if np.count_nonzero(words) < fewest_values:
        return Suggestion([], about)
    bare = pc.replace_substring_regex(values, f"(?i){_BESIDE_DIGITS}", " ")
    if pc.match_substring_regex(bare, _FIGURE).true_count > len(values) / 2:
        return _unsure(about, "dates, amounts or codes")
    distinct = len(values.unique())
    if words.mean() >= 3 and distinct > len(values) / 5:
        return Suggestion(
            ["lowercase", "words", _VOCABULARY], f"{about}, {words.mean():.0f} words a row"
        )
    if _hardly_repeat(distinct, len(values)):
        return Suggestion([], f"{about}; kept, since hardly a value repeats")
    return Suggestion([_VOCABULARY if distinct > _MOST_CLASSES else "vocabulary"], about)


def _for_numbers(name: str, numbers: Array, about: str, may_be_negative: bool) -> Suggestion:
    if np.isinf(numbers).any():
        return Suggestion([], f"{about}; kept, since no scaler takes its infinite values")
    numbers = numbers[~np.isnan(numbers)]
    low, middle, high = np.quantile(numbers / 2, [0, 0.5, 1]) * 2
    about += f", {low:.6g} to {high:.6g}"
    if (numbers == np.round(numbers)).all():
        distinct = len(np.unique(numbers))
        is_numbering = low in (0, 1) and distinct == high - low + 1
        if is_numbering or (distinct <= _FEW_CLASSES and distinct <= len(numbers) / 2):
            return _unsure(about, "classes or codes. For a quantity, add z_score")
        # ZIP codes and YYYYMMDD have a fixed number of digits.
        has_one_width = low >= 10_000 and len(f"{low:.0f}") == len(f"{high:.0f}")
        if has_one_width or _CODE_NAME.fullmatch(name):
            return _unsure(about, "codes or dates. For a quantity, add z_score")
    has_long_tail = low >= 0 and high / 50 > middle + 1
    if has_long_tail and may_be_negative:
        return Suggestion(["z_score"], f"{about}; if no row is negative, put log1p first")
    return Suggestion(["log1p"] * bool(has_long_tail) + ["z_score"], about)


def _is_message(kind: pa.DataType) -> bool:
    names = set(kind.names) if pa.types.is_struct(kind) else set()
    return names >= {"role", "content"} or names >= {"from", "value"}
