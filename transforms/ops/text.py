"""Ops from text to text, and to lists of tokens."""

import abc
from typing import ClassVar, Literal, Self

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import model_validator

from shardmill import kernels
from shardmill.arrow.types import is_bytes, is_text
from shardmill.errors import RecipeError
from shardmill.frameworks import Tensor, tf
from shardmill.transforms.kernel import ArrowColumn, KernelContext
from shardmill.transforms.op import Given, GraphOp, Takes, ValueType
from shardmill.transforms.regex import Pattern, for_re2
from shardmill.transforms.tensorflow import text
from shardmill.transforms.tensorflow.columns import Column, offsets_for
from shardmill.transforms.tensorflow.context import Context


class TextOp(GraphOp):
    takes = "text"

    def result(self, given: Given) -> ValueType:
        return given.type.holding(pa.string())


class Lowercase(TextOp):
    """Lower-cases as Python's `str.lower` does. Null stays null."""

    name = "lowercase"

    def apply(self, column: Column, context: Context) -> Column:
        return column.holding(text.lower(column))

    def kernel(self, column: ArrowColumn, context: KernelContext) -> ArrowColumn:
        return column.holding(kernels.text.lower(column.values))


class Trim(TextOp):
    """Removes white space from both ends, as Python's `str.strip` does. Null stays null."""

    name = "trim"

    def apply(self, column: Column, context: Context) -> Column:
        return _replace(column, r"^\s+|\s+$", "")


class Normalize(TextOp):
    """Brings text into one of Unicode's normal forms. Null stays null."""

    name = "normalize"
    needs_tensorflow_text = True

    form: Literal["NFC", "NFD", "NFKC", "NFKD"] = "NFC"
    """The normal form."""

    def apply(self, column: Column, context: Context) -> Column:
        return text.on_unicode(column, lambda values: text.normalize(values, self.form))


class StripAccents(TextOp):
    """Removes every mark that takes no space of its own, and gives NFC. Null stays null.

    Those are the marks of category Mn, which include some Indic and Arabic vowels.
    """

    name = "strip_accents"
    needs_tensorflow_text = True

    def apply(self, column: Column, context: Context) -> Column:
        return text.on_unicode(column, lambda each: text.normalize(text.strip_marks(each), "NFC"))


class RegexReplace(TextOp):
    """Replaces every match. Null stays null."""

    name = "regex_replace"

    pattern: Pattern
    """A regular expression."""

    replacement: str = ""
    r"""`\0` is the match, `\1` to `\9` are its groups, and `\\` is a backslash."""

    @model_validator(mode="after")
    def _has_its_groups(self) -> Self:
        try:
            pc.replace_substring_regex(pa.array([""]), for_re2(self.pattern), self.replacement)
        except pa.ArrowInvalid:
            problem = (
                r"a backslash here must come before \ or the number of a group of the pattern."
            )
            raise RecipeError(problem, ("replacement",)) from None
        return self

    def apply(self, column: Column, context: Context) -> Column:
        return _replace(column, self.pattern, self.replacement)


def _replace(column: Column, pattern: str, replacement: str) -> Column:
    replaced = tf.strings.regex_replace(column.values, for_re2(pattern), replacement)
    return column.holding(tf.where(column.nulls(), column.values, replaced))


# Neither occurs in UTF-8.
_CUT, _MATCH = b"\xff", b"\xfe"
_NULL_TEXTS = "null values became empty lists"


class SplittingOp(GraphOp):
    takes: ClassVar[Takes | None] = "text"

    @abc.abstractmethod
    def split(self, strings: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Returns the pieces end to end, and where each string's start."""

    def result(self, given: Given) -> ValueType:
        return given.type.holding(pa.list_(pa.string()))

    def apply(self, column: Column, context: Context) -> Column:
        column = column.as_lists()
        context.note(column, column.nulls(), _NULL_TEXTS)
        pieces, starts = self.split(text.without_nulls(column), context)
        return Column(pieces, (*column.splits, starts))


class Words(SplittingOp):
    """Splits on white space as Python's `str.split` does. Null gives an empty list."""

    name = "words"

    def split(self, strings: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        return text.split_words(strings)

    def kernel(self, column: ArrowColumn, context: KernelContext) -> ArrowColumn:
        context.note(column, column.nulls(), _NULL_TEXTS)
        words, starts = kernels.text.split_words(column.values)
        return ArrowColumn(words, (*column.splits, starts))


class Characters(SplittingOp):
    """Splits into strings of one code point. After `words` that is a list of lists.

    Null gives an empty list.
    """

    name = "characters"

    def split(self, strings: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        whole = tf.strings.reduce_join(strings)
        data = tf.io.decode_raw(whole, tf.uint8)
        starts = tf.where(tf.bitwise.bitwise_and(data, 0xC0) != 0x80)[:, 0]
        ends = tf.concat([starts, [tf.size(data, tf.int64)]], 0)[1:]
        pieces = tf.strings.substr(whole, starts, ends - starts)
        return pieces, offsets_for(tf.strings.length(strings, unit="UTF8_CHAR"))


class Bytes(SplittingOp):
    """Splits text or bytes into the numbers of their bytes, 0 to 255. Text is UTF-8.

    Null gives an empty list.
    """

    name = "bytes"
    takes = "anything"

    def result(self, given: Given) -> ValueType:
        if not any(is_a(given.type.element) for is_a in (is_text, is_bytes, pa.types.is_null)):
            raise self.refusal(
                "text or bytes", given, "Declare the column as string under columns."
            )
        return given.type.holding(pa.list_(pa.uint8()), 256)

    def split(self, strings: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        data = tf.io.decode_raw(tf.strings.reduce_join(strings), tf.uint8)
        return tf.cast(data, tf.int64), offsets_for(tf.strings.length(strings))


class RegexSplit(SplittingOp):
    """Splits at every match, and leaves out the matches and any empty pieces.

    Null gives an empty list.
    """

    name = "regex_split"

    pattern: Pattern
    """A regular expression."""

    def split(self, strings: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        return text.split_on_byte(_mark(strings, self.pattern, _CUT), _CUT)


class RegexFind(SplittingOp):
    """Gives every match that is not empty.

    Null gives an empty list.
    """

    name = "regex_find"

    pattern: Pattern
    """A regular expression."""

    def split(self, strings: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        marked = _mark(strings, self.pattern, _CUT + _MATCH + rb"\0" + _CUT)
        pieces, starts = text.split_on_byte(marked, _CUT)
        found = (tf.strings.substr(pieces, 0, 1) == _MATCH) & (tf.strings.length(pieces) > 1)
        matches = tf.strings.substr(tf.gather(pieces, tf.where(found)[:, 0]), 1, -1)
        return matches, tf.gather(offsets_for(found), starts)


def _mark(strings: Tensor, pattern: str, marks: bytes) -> Tensor:
    return tf.raw_ops.RegexReplace(input=strings, pattern=for_re2(pattern), rewrite=marks)
