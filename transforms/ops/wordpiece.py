"""BERT's tokenizer inside the graph, with a vocabulary from a file or learnt from the data."""

import collections
import functools
import heapq
import itertools
import string
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from shardmill.arrow.types import list_depth
from shardmill.errors import RecipeError
from shardmill.frameworks import Tensor, tensorflow_text, tf
from shardmill.options import PositiveCount
from shardmill.transforms.op import UNKNOWN_SIZE, Given, GraphOp, Op, Statistics, ValueType
from shardmill.transforms.ops.categories import pad_id_for
from shardmill.transforms.ops.files import read_tokens
from shardmill.transforms.ops.lists import enclose
from shardmill.transforms.statistics.counts import ValueCounts, commonest
from shardmill.transforms.statistics.summarizer import Summarizer
from shardmill.transforms.tensorflow import text
from shardmill.transforms.tensorflow.columns import Column
from shardmill.transforms.tensorflow.context import Context

CONTINUES = "##"
"""Starts a piece that does not start a word."""

LONGEST_WORD = 100

Pair = tuple[str, str]


def learn_pieces(
    counts: Mapping[str, int], reserved: Sequence[str], size: int, min_count: int
) -> list[str]:
    """The reserved tokens, the characters by falling count, then the joined pieces as learnt.

    Ties go by the pieces' text, so the result does not depend on the order of `counts`.
    """
    words = {word: count for word, count in counts.items() if 0 < len(word) <= LONGEST_WORD}
    spellings = [[word[0], *(CONTINUES + char for char in word[1:])] for word in words]
    characters = collections.Counter[str]()
    for spelling, count in zip(spellings, words.values(), strict=True):
        for piece in spelling:
            characters[piece] += count
    alphabet = sorted(characters, key=lambda piece: (-characters[piece], piece))
    tokens = dict.fromkeys([*reserved, *alphabet][:size])
    pairs = _Pairs(spellings, list(words.values()))
    while len(tokens) < size and (pair := pairs.commonest(min_count)):
        tokens[pairs.join(pair)] = None
    return list(tokens)


class _Pairs:
    """How often each two pieces are neighbours, kept up to date as pieces are joined."""

    def __init__(self, spellings: list[list[str]], weights: list[int]) -> None:
        self._spellings = spellings
        self._weights = weights
        self._counts: dict[Pair, int] = collections.defaultdict(int)
        self._words: dict[Pair, list[int]] = collections.defaultdict(list)
        for word, spelling in enumerate(spellings):
            for pair in itertools.pairwise(spelling):
                self._counts[pair] += weights[word]
                self._words[pair].append(word)
        # An entry may overstate its count. It is corrected when it comes to the top.
        self._heap = [(-count, pair) for pair, count in self._counts.items()]
        heapq.heapify(self._heap)

    def commonest(self, min_count: int) -> Pair | None:
        while self._heap:
            claimed, pair = heapq.heappop(self._heap)
            count = self._counts[pair]
            if count == -claimed:
                return pair if count >= min_count else None
            if count:
                heapq.heappush(self._heap, (-count, pair))
        return None

    def join(self, pair: Pair) -> str:
        piece, risen = pair[0] + pair[1].removeprefix(CONTINUES), set[Pair]()
        for word in dict.fromkeys(self._words.pop(pair)):
            before, weight = self._spellings[word], self._weights[word]
            after = self._spellings[word] = _joined(before, pair, piece)
            for old in itertools.pairwise(before):
                self._counts[old] -= weight
            for new in itertools.pairwise(after):
                self._counts[new] += weight
                if piece in new:
                    self._words[new].append(word)
                    risen.add(new)
        for new in risen:
            heapq.heappush(self._heap, (-self._counts[new], new))
        return piece


def _joined(spelling: list[str], pair: Pair, piece: str) -> list[str]:
    joined: list[str] = []
    for each in spelling:
        if joined and each == pair[1] and joined[-1] == pair[0]:
            joined[-1] = piece
        else:
            joined.append(each)
    return joined


UNKNOWN, BEGIN, END = "[UNK]", "[CLS]", "[SEP]"
SPECIAL_TOKENS = ("[PAD]", UNKNOWN, BEGIN, END, "[MASK]")

WORDS_LEARNT_FROM = 500_000

_IDEOGRAPHS = (
    r"[\x{4e00}-\x{9fff}\x{3400}-\x{4dbf}\x{20000}-\x{2a6df}\x{2a700}-\x{2b81f}"
    r"\x{2b920}-\x{2ceaf}\x{f900}-\x{faff}\x{2f800}-\x{2fa1f}]"
)


class PieceOp(GraphOp):
    """Gives one list for a text, or for a list of texts."""

    takes = "text"

    def pieces_type(self, given: Given, element: pa.DataType) -> ValueType:
        kind = given.type.kind
        if pa.types.is_nested(kind) and (
            list_depth(kind) != 1 or pa.types.is_nested(kind.value_type)
        ):
            raise self.refusal("text or a list of text", given, "Take out the ops that split it.")
        return ValueType(pa.list_(element))


class BertWords(PieceOp):
    """Splits as BERT does: at white space, and around punctuation and Chinese characters.

    It removes control characters. Null gives an empty list.
    """

    name = "bert_words"
    needs_tensorflow_text = True

    lowercase: bool = False
    """Also strips accents, as the uncased models do."""

    def result(self, given: Given) -> ValueType:
        return self.pieces_type(given, pa.string())

    def apply(self, column: Column, context: Context) -> Column:
        context.note(column, column.nulls(), "null values became empty lists")
        return column.replacing_each(*self.words_of(text.without_nulls(column)))

    def words_of(self, values: Tensor) -> tuple[Tensor, Tensor]:
        values = tf.strings.regex_replace(values, r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]", "")
        values = tf.strings.lower(values) if self.lowercase else values
        values = text.on_unicode(Column(values), self._beyond_ascii).values
        values = tf.strings.regex_replace(values, text.character_class(string.punctuation), r" \0 ")
        return text.split_words(values)

    def _beyond_ascii(self, values: Tensor) -> Tensor:
        controls, punctuation = _classes()
        values = tf.strings.regex_replace(values, controls, "")
        values = tf.strings.regex_replace(values, _IDEOGRAPHS, r" \0 ")
        if self.lowercase:
            # BERT lower-cases each character alone, so a sigma never takes its final form.
            values = text.lower(
                Column(tf.strings.regex_replace(text.strip_marks(values), "Σ", "σ"))
            )
        return tf.strings.regex_replace(values, punctuation, r" \0 ")


@functools.cache
def _classes() -> tuple[str, str]:
    return r"[\x{80}-\x{9f}\x{fffd}]|" + text.characters_in("Cf", "Co"), text.characters_in("P")


class WordPiece(PieceOp):
    """Gives BERT's ids: each word as its longest pieces from the left, or else as `[UNK]`.

    With `file: vocab.txt` and `lowercase: true` it is BERT's uncased tokenizer, except that
    `[MASK]` and the like within the text are split as any other text. Null is taken as empty text.

    With `size` it learns from the counts of the 500,000 commonest words. It starts with `[PAD]`,
    `[UNK]`, `[CLS]`, `[SEP]`, `[MASK]` and the characters, and joins the commonest pair of
    neighbouring pieces until it has enough tokens. Written one a line, `transform.vocabulary(name)`
    is a `vocab.txt`.
    """

    name = "wordpiece"
    needs_tensorflow_text = True

    file: str | None = None
    """A `vocab.txt`, in which a token's line, counted from 0, is its id."""
    size: Annotated[int, Field(strict=True, gt=len(SPECIAL_TOKENS))] | None = None
    """In place of `file`: learns at most so many tokens from the counts of all words."""
    min_count: PositiveCount = 2
    """How often two pieces must be next to each other to be learnt as one."""
    lowercase: bool = False
    """Lower-cases and strips accents, as the uncased models do."""
    split: bool = True
    """Starts with `bert_words`. Turn it off after an op of your own that makes words."""
    add_special_tokens: bool = True
    """Puts `[CLS]` before each row and `[SEP]` after it."""

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.file is None) == (self.size is None):
            raise ValueError("give either file, or size to learn a vocabulary")
        if self.lowercase and not self.split:
            raise ValueError("lowercase is a part of the splitting. Use the op lowercase")
        return self

    def parts(self) -> tuple[Op, ...]:
        """The words are a step of their own only where they have to be counted."""
        return (BertWords(lowercase=self.lowercase), self) if self.split and self.size else (self,)

    def result(self, given: Given) -> ValueType:
        pieces, known = self.pieces_type(given, pa.int64()), given.statistics
        if known is None:
            return ValueType(pieces.kind, UNKNOWN_SIZE, pad_id_for(SPECIAL_TOKENS[0]))
        return ValueType(pieces.kind, known["tokens"], pad_id_for(known["token"][0].as_py()))

    def load(self, base: str) -> Statistics | None:
        if self.file is None:
            return None
        tokens = read_tokens(self.file, base, "file")
        for token in (UNKNOWN, BEGIN, END) if self.add_special_tokens else (UNKNOWN,):
            if token not in tokens:
                advice = "Add it" + (
                    "" if token == UNKNOWN else ", or set add_special_tokens: false"
                )
                raise RecipeError(f"{self.file} has no line {token}. {advice}.", ("file",))
        return _statistics(tokens)

    def summarizer(self) -> Summarizer | None:
        return ValueCounts() if self.size else None

    def summary_rows_needed(self) -> int | None:
        return WORDS_LEARNT_FROM

    def fit(self, summary: pa.RecordBatch, given: Given) -> Statistics:
        assert self.size is not None
        kept = commonest(summary, WORDS_LEARNT_FROM)
        words = zip(
            kept["value"].cast(pa.large_string()).to_pylist(),
            kept["count"].to_pylist(),
            strict=True,
        )
        return _statistics(learn_pieces(dict(words), SPECIAL_TOKENS, self.size, self.min_count))

    def tokens(self, statistics: Statistics | None) -> list[Any] | None:
        return statistics["token"].to_pylist() if statistics else None

    def apply(self, column: Column, context: Context) -> Column:
        tokens = context.statistics["token"].to_pylist()
        most_bytes = 4 * LONGEST_WORD
        with tf.init_scope():
            tokenizer = tensorflow_text.FastWordpieceTokenizer(
                tokens, CONTINUES, most_bytes, tf.int64, UNKNOWN, no_pretokenization=True
            )

        def of_words(words: Tensor) -> tuple[Tensor, Tensor]:
            # BERT's limit is in characters, and this tokenizer's in bytes.
            too_long = tf.strings.length(words, unit="UTF8_CHAR") > LONGEST_WORD
            words = text.on_chosen(
                words, too_long, lambda each: tf.fill(tf.shape(each), "?" * (most_bytes + 1))
            )
            pieces = tokenizer.tokenize(words)
            return pieces.values, pieces.row_splits

        def of_texts(texts: Tensor) -> tuple[Tensor, Tensor]:
            words, first_words = BertWords(lowercase=self.lowercase).words_of(texts)
            ids, starts = of_words(words)
            return ids, tf.gather(starts, first_words)

        values = text.without_nulls(column)
        if self.split and self.file:
            context.note(column, column.nulls(), "null values became empty lists")
            column = column.replacing_each(*text.between_spaces(values, of_texts))
        else:
            column = column.replacing_each(*of_words(values))
        context.note(
            column, column.values == np.int64(tokens.index(UNKNOWN)), "values were unknown"
        )
        if not self.add_special_tokens:
            return column
        ids, starts = enclose(
            column.values, column.splits[0], tokens.index(BEGIN), tokens.index(END)
        )
        return Column(ids, (starts,))


def _statistics(tokens: list[str]) -> Statistics:
    table = pa.record_batch({"token": pa.array(tokens, pa.string())})
    return Statistics({"first_id": 0, "tokens": len(tokens)}, table)
