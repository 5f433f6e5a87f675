"""Changes the type of values, and never the values."""

from typing import Literal

import numpy as np
import pyarrow as pa

from shardmill.arrow.types import is_bytes, is_text, parse_type
from shardmill.frameworks import Tensor, tf
from shardmill.transforms.op import Given, GraphOp, ValueType
from shardmill.transforms.tensorflow import text
from shardmill.transforms.tensorflow.columns import Column
from shardmill.transforms.tensorflow.context import Context, inexact_as_float
from shardmill.transforms.values import NULL_INTEGER, NULL_TEXT, form_of

_NUMBER = r"[-+]?([0-9]{1,200}\.?[0-9]{0,200}|\.[0-9]{1,200})([eE][-+]?[0-9]{1,3})?"
_NULL = np.int64(NULL_INTEGER)
_LARGEST = np.iinfo(np.int64).max


class Cast(GraphOp):
    """Gives the same values in another type. One that the type cannot hold makes a bad row.

    Null stays null, which is NaN among floats.

    It parses text, but does not turn floats into text.
    """

    name = "cast"

    to: Literal[
        "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32",
        "float16", "float32", "float64", "string",
    ]  # fmt: skip
    """`bool`, `string`, or any type of numbers but `uint64`."""

    round: bool = False
    """Allows the nearest value of the type. One beyond its range still makes a bad row."""

    @property
    def refuses(self) -> bool:
        return True

    def result(self, given: Given) -> ValueType:
        element, target = given.type.element, parse_type(self.to)
        if is_bytes(element) or (is_text(target) and form_of(element) == "float64"):
            advice = "Declare the column as string under columns."
            raise self.refusal(
                "text or integers" if is_text(target) else "text or numbers", given, advice
            )
        return (given.type.stored_as if pa.types.is_integer(target) else given.type.holding)(target)

    def apply(self, column: Column, context: Context) -> Column:
        source, nulls = context.given.type.element, column.nulls()
        if self.to == "string":
            is_spelt = column.values.dtype == tf.string
            values = (
                tf.bitcast(column.values, tf.uint64) if source == pa.uint64() else column.values
            )
            return (
                column
                if is_spelt
                else column.holding(tf.where(nulls, NULL_TEXT, tf.strings.as_string(values)))
            )
        to_float = self.to.startswith("float")
        values, lost = (self._as_floats if to_float else self._as_integers)(column, context)
        advice = "Cast to a wider type" + ("" if self.round else ", or set round: true")
        context.refuse(column, lost & ~nulls, f"does not fit {self.to} exactly\n{advice}")
        return column.holding(
            tf.where(nulls | lost, np.float64("nan") if to_float else _NULL, values)
        )

    def _as_floats(self, column: Column, context: Context) -> tuple[Tensor, Tensor]:
        if column.values.dtype == tf.string:
            numbers = _parse_floats(column)
            lost = ~tf.math.is_finite(numbers)
        else:
            numbers = _as_stored(context.numbers(column), context.given.type.element)
            lost = inexact_as_float(column, context.given.type.kind) & (not self.round)
        narrow = _rounded_to(numbers, self.to)
        changed = tf.math.is_inf(narrow) & (narrow != numbers) if self.round else narrow != numbers
        return narrow, lost | changed

    def _as_integers(self, column: Column, context: Context) -> tuple[Tensor, Tensor]:
        values, source = column.values, context.given.type.element
        if values.dtype == tf.string:
            values, lost = _parse_integers(column)
        elif values.dtype.is_floating:
            whole = tf.math.rint(_as_stored(values, source))
            lost = ~(tf.abs(whole) < 2.0**63) | (
                (whole != _as_stored(values, source)) & (not self.round)
            )
            values = tf.cast(tf.where(lost, np.float64(0), whole), tf.int64)
        else:
            lost = (values < 0) & (source == pa.uint64())
        low, high = (0, 1) if self.to == "bool" else (np.iinfo(self.to).min, np.iinfo(self.to).max)
        return values, lost | (values < low) | (values > high)


def _as_stored(numbers: Tensor, kind: pa.DataType) -> Tensor:
    """Rounds an earlier op's float32, which the graph holds as float64, as the output would."""
    return _rounded_to(numbers, "float32") if pa.types.is_float32(kind) else numbers


def _rounded_to(numbers: Tensor, dtype: str) -> Tensor:
    return tf.cast(tf.cast(numbers, dtype), tf.float64)


def _parse_floats(column: Column) -> Tensor:
    """NaN for text that is no number, which would make the parser fail the whole batch."""
    spelt = tf.strings.strip(text.without_nulls(column))
    usable = tf.where(tf.strings.regex_full_match(spelt, _NUMBER), spelt, "nan")
    numbers = tf.strings.to_number(usable, tf.float64)
    vanished = (numbers == 0) & tf.strings.regex_full_match(usable, "[^eE]*[1-9].*")
    return tf.where(vanished, np.float64("nan"), numbers)


def _parse_integers(column: Column) -> tuple[Tensor, Tensor]:
    """Reads the last digit apart, because the parser fails the whole batch on an overflow."""
    spelt = tf.strings.strip(text.without_nulls(column))
    is_whole = tf.strings.regex_full_match(spelt, "[-+]?[0-9]{1,19}")
    digits = tf.strings.regex_replace(tf.where(is_whole, spelt, "0"), "^[-+]?", "0")
    tens = tf.strings.to_number(tf.strings.regex_replace(digits, ".$", ""), tf.int64)
    last = tf.strings.to_number(tf.strings.substr(digits, -1, 1), tf.int64)
    size = tens * 10 + last
    is_negative = tf.strings.substr(spelt, 0, 1) == "-"
    return tf.where(is_negative, -size, size), ~is_whole | (tens > (_LARGEST - last) // 10)
