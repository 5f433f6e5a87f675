"""The step that applies the rules of Gopher (Rae et al. 2021) or of C4 (Raffel et al. 2020)."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, model_validator

from shardmill import kernels
from shardmill.arrow.arrays import Array, Mask, offsets_of, pack_lists, unpack_lists
from shardmill.arrow.conversion import as_mask, rows_with_any
from shardmill.chunks import Chunk
from shardmill.errors import RecipeError
from shardmill.options import Count
from shardmill.transforms.rows.lookup import Lookup
from shardmill.transforms.rows.steps import Piece, with_column
from shardmill.transforms.rows.text_filter import TextFilter, first_broken, judged

_Share = Annotated[float, Field(ge=0, le=1)] | None
_Number = Annotated[float, Field(ge=0)] | None
_Phrases = tuple[Annotated[str, Field(min_length=1)], ...]

_C4_OPTIONS = frozenset(
    {
        *("min_sentences", "min_line_words", "max_word_length", "end_marks", "remove_citations"),
        *("line_phrases", "page_phrases", "bad_words"),
    }
)
_CITATION = r"\[\d*\]|\[edit\]|\[citation needed\]"
_END_OF_A_SENTENCE = r"[.!?][\"')\]]*\s+[\"'(\[]*[\p{Lu}\p{N}\p{Lo}]"


class Quality(TextFilter):
    """Drops the rows that break a published rule for English web pages, and counts them by rule.

    A threshold of null turns its rule off. `c4` also removes lines from the texts that it keeps.

    Blank lines and white space count in no share. For another language give its `stop_words`, and
    do not use the rules on text without spaces. C4's removal of repeated spans of three sentences
    is not done, and serving does not remove lines.

    A row is counted under the name of the option that it breaks. `c4` takes only plain texts, and
    no lists.
    """

    name = "quality"
    replaces = True

    rules: Literal["gopher", "c4"] = "gopher"
    """`gopher` has the rules of Rae et al. (2021), which are the options up to
    `max_duplicate_10grams`, in their order. `c4` has those of Raffel et al. (2020), which are the
    rest.
    """

    min_words: Count | None = 50
    """The fewest words, which are what lies between white space."""
    max_words: Count | None = 100_000
    """The most words."""

    min_mean_word_length: _Number = 3
    """The least mean length of the words, in characters."""

    max_mean_word_length: _Number = 10
    """The greatest mean length of the words."""

    max_hashes: _Number = 0.1
    """The most `#` signs for each word."""
    max_ellipses: _Number = 0.1
    """The most ellipses for each word."""

    max_bullet_lines: _Share = 0.9
    """The share of lines that start with a bullet."""
    max_ellipsis_lines: _Share = 0.3
    """The share of lines that end with an ellipsis."""
    min_alphabetic_words: _Share = 0.8
    """The share of words that have a letter."""
    min_stop_words: Count | None = 2
    """How many different ones of `stop_words` a text must have."""
    stop_words: _Phrases = ("the", "be", "to", "of", "and", "that", "have", "with")
    """Common words of the language."""

    max_duplicate_lines: _Share = 0.3
    """The share of lines that repeat an earlier one."""

    max_duplicate_paragraphs: _Share = 0.3
    """The share of paragraphs that repeat an earlier one."""

    max_duplicate_line_characters: _Share = 0.2
    """The share of characters in repeated lines."""

    max_duplicate_paragraph_characters: _Share = 0.2
    """The share of characters in repeated paragraphs."""

    max_top_2gram: _Share = 0.2
    """The share of characters in the commonest run of 2 words, if it is repeated."""
    max_top_3gram: _Share = 0.18
    """The share of characters in the commonest run of 3 words, if it is repeated."""

    max_top_4gram: _Share = 0.16
    """The share of characters in the commonest run of 4 words, if it is repeated."""

    max_duplicate_5grams: _Share = 0.15
    """The share of characters in runs of 5 words that came before."""
    max_duplicate_6grams: _Share = 0.14
    """The share of characters in runs of 6 words that came before."""

    max_duplicate_7grams: _Share = 0.13
    """The share of characters in runs of 7 words that came before."""

    max_duplicate_8grams: _Share = 0.12
    """The share of characters in runs of 8 words that came before."""

    max_duplicate_9grams: _Share = 0.11
    """The share of characters in runs of 9 words that came before."""

    max_duplicate_10grams: _Share = 0.1
    """The share of characters in runs of 10 words that came before."""

    min_sentences: Count | None = 3
    """The fewest sentences in the lines that stay. A sentence ends with a line, or at `.`, `!` or
    `?` before a capital or a digit.
    """
    min_line_words: Count | None = 5
    """A line with fewer words is removed."""

    max_word_length: Count | None = 1000
    """A line with a longer word is removed."""
    end_marks: _Phrases = (".", "!", "?", '"', "\u201d")
    """A line must end with one of these, and not with `...`. With none, any line may stay."""
    remove_citations: bool = True
    """Takes out marks such as `[1]` and `[edit]`."""
    line_phrases: _Phrases = (
        *("javascript", "terms of use", "privacy policy", "cookie policy"),
        *("uses cookies", "use of cookies", "use cookies"),
    )
    """A line with one of these, in any case, is removed."""
    page_phrases: _Phrases = ("lorem ipsum", "{")
    """A text with one of these is dropped."""
    bad_words: _Phrases = ()
    """A text with one of these as a whole word is dropped. C4's own list is not built in."""

    @model_validator(mode="after")
    def _has_only_its_own_options(self) -> Self:
        other = "gopher" if self.rules == "c4" else "c4"
        for key in self.options().keys() - {"column", "rules"}:
            if (key in _C4_OPTIONS) == (other == "c4"):
                problem = f"this belongs to the rules {other}. Give those a step of their own."
                raise RecipeError(problem, (key,))
        if self.rules == "gopher" and (self.min_stop_words or 0) > len(self.stop_words):
            problem = "no text could have min_stop_words of these. Lower that, or set it to null."
            raise RecipeError(problem, ("stop_words",))
        return self

    def adds(self) -> tuple[str, ...]:
        return (self.column,) if self.rules == "c4" else ()

    def verdicts(self, texts: pa.Array) -> pa.Array:
        measures = kernels.gopher.measure(texts, self.stop_words, self.min_stop_words or 0)
        return first_broken(
            {
                f"{end}_{name}": _passes(values, end, getattr(self, f"{end}_{name}", None))
                for name, values in measures.items()
                for end in ("min", "max")
            }
        )

    def apply(self, chunk: Chunk, lookup: Lookup) -> Iterator[Piece]:
        if self.rules == "gopher":
            yield from super().apply(chunk, lookup)
            return
        texts = self.texts(chunk.batch)
        lines, offsets = self._kept_lines(whole := texts.fill_null(""))
        sentences = pc.count_substring_regex(lines, _END_OF_A_SENTENCE).to_numpy() + 1
        bad_words = rf"(?:^|[^\pL\pN])(?:{_any_of(self.bad_words)})(?:$|[^\pL\pN])"
        rules = {
            "page_phrases": _has(whole, _any_of(self.page_phrases)),
            "bad_words": _has(whole, bad_words if self.bad_words else ""),
            "min_sentences": np.diff(offsets_of(sentences)[offsets]) < (self.min_sentences or 0),
        }
        cleaned = pc.binary_join(pack_lists(lines, offsets), pa.scalar("\n", lines.type))
        chunk = replace(chunk, batch=with_column(chunk.batch, self.column, cleaned))
        yield judged(chunk, texts, first_broken(rules))

    def _kept_lines(self, texts: pa.Array) -> tuple[pa.Array, Array]:
        lines, offsets = unpack_lists(pc.split_pattern(texts, "\n"))
        if self.remove_citations:
            lines = pc.replace_substring_regex(lines, _CITATION, "")
        lines = pc.utf8_trim_whitespace(lines)
        words, starts = kernels.text.split_words(lines)
        is_long = _passes(pc.utf8_length(words).to_numpy(), "max", self.max_word_length)
        kept = ~rows_with_any(is_long, starts) & (np.diff(starts) >= (self.min_line_words or 0))
        if self.end_marks:
            kept &= np.any([as_mask(pc.ends_with(lines, mark)) for mark in self.end_marks], 0)
            kept &= ~as_mask(pc.ends_with(lines, "..."))
        kept &= ~_has(lines, _any_of(self.line_phrases))
        return lines.filter(kept), offsets_of(kept)[offsets]


def _passes(values: Array, end: str, limit: float | None) -> Mask:
    if limit is None:
        return np.zeros(len(values), bool)
    return values < limit if end == "min" else values > limit


def _any_of(phrases: tuple[str, ...]) -> str:
    return "|".join(re.sub(r"[!-/:-@[-`{-~]", r"\\\g<0>", phrase) for phrase in phrases)


def _has(texts: pa.Array, pattern: str) -> Mask:
    if not pattern:
        return np.zeros(len(texts), bool)
    return as_mask(pc.match_substring_regex(texts, pattern, ignore_case=True))
