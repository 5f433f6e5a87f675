"""Hashes each run of words in a text, whatever its case, punctuation and Unicode normal form."""

import functools
import unicodedata

import numpy as np
import pyarrow as pa
from numba import uint64

from shardmill.arrow.arrays import Array, Ints, pooled, read_only, unpack_bytes
from shardmill.arrow.hashing import Hashes
from shardmill.kernels.compiler import inlined, kernel
from shardmill.kernels.text import decode

FACTOR = np.uint64(0x9E3779B97F4A7C15)
"""Of the polynomials that hash the characters of a word, and the words of a run."""

_LETTER, _DIGIT, _MARK, _OWN_WORD, _APOSTROPHE, _POINT, _SEPARATOR, _SPACE = range(8)
_TABLE_SIZE = 0x20000
"""The characters beyond it are ideographs."""
_ALPHABETS_WITHOUT_SPACES = ((0x0E00, 0x0F00), (0x1000, 0x10A0), (0x1780, 0x1800))
"""Thai and Lao, Myanmar, and Khmer."""
_IDEOGRAPHS_AND_KANA = ((0x3000, 0x3100), (0x3400, 0xA000), (0xF900, 0xFB00), (0xFF66, 0xFF9E))


def hash_ngrams(
    texts: pa.Array, size: int, letters_a_word: int = 1, takes_short: bool = False
) -> tuple[Hashes, Ints]:
    """Returns the hashes end to end, and where each text's start.

    An ideograph, a kana or an emoji is a word. So are about `letters_a_word` letters of an alphabet
    that has no spaces. If it `takes_short` texts, one of fewer words gives a hash of all its
    characters, since there `C++` and `C#` must differ.
    """
    data, offsets = unpack_bytes(texts)
    hashes, starts = pooled(len(data) + len(offsets), np.uint64), np.zeros(len(offsets), np.int64)
    is_short_taken = texts.is_valid().to_numpy(zero_copy_only=False) & takes_short
    tables = _kinds(letters_a_word), *_polynomials()
    _hash(read_only(data), offsets, size, is_short_taken, *tables, hashes, starts)
    return hashes[: starts[-1]], starts


@functools.cache
def _kinds(letters_a_word: int) -> Array:
    by_category = {"L": _LETTER, "N": _DIGIT, "M": _MARK, "Cf": _MARK, "So": _OWN_WORD}
    categories = map(unicodedata.category, map(chr, range(_TABLE_SIZE)))
    kinds = np.array(
        [by_category.get(each, by_category.get(each[0], _SEPARATOR)) for each in categories],
        np.uint8,
    )
    for spans, length in ((_IDEOGRAPHS_AND_KANA, 1), (_ALPHABETS_WITHOUT_SPACES, letters_a_word)):
        points = np.concatenate([np.arange(*span) for span in spans])
        points = points[kinds[points] == _LETTER]
        # Some letters start a word wherever they stand, so a copy is cut at the same places.
        kinds[points] = np.where(points % length, _MARK, _OWN_WORD)
    kinds[list(map(ord, "'\u2019\u02bc"))] = _APOSTROPHE
    kinds[list(map(ord, ".,"))] = _POINT
    kinds[[point for point in range(0x3001) if chr(point).isspace()]] = _SPACE
    return kinds


@functools.cache
def _polynomials() -> tuple[Hashes, Hashes]:
    """A character multiplies a hash and adds to it as its decomposed, folded form would."""
    factors, terms = np.full(_TABLE_SIZE, FACTOR), np.arange(_TABLE_SIZE, dtype=np.uint64)
    for point, character in enumerate(map(chr, range(_TABLE_SIZE))):
        folded = unicodedata.normalize("NFKD", character).casefold()
        if unicodedata.category(character) == "Cf":
            folded = ""
        if folded != character:
            factor, term = 1, 0
            for each in folded:
                factor, term = factor * int(FACTOR), term * int(FACTOR) + ord(each)
            factors[point], terms[point] = factor % 2**64, term % 2**64
    return factors, terms


@inlined
def mixed(value: np.uint64) -> np.uint64:
    value = (value ^ value >> uint64(32)) * uint64(0xBF58476D1CE4E5B9)
    value = (value ^ value >> uint64(29)) * uint64(0x94D049BB133111EB)
    return value ^ value >> uint64(32)


@inlined
def _extended(value: np.uint64, point: int, factors: Hashes, terms: Hashes) -> np.uint64:
    if point < _TABLE_SIZE:
        return value * factors[point] + terms[point]
    return value * FACTOR + uint64(point)


@inlined
def _kind(point: int, kinds: Array) -> int:
    return kinds[point] if point < _TABLE_SIZE else _OWN_WORD


@inlined
def _hash_words(text: Array, kinds: Array, factors: Hashes, terms: Hashes, words: Hashes) -> int:
    """An apostrophe within a word, or a point or a comma within a number, does not end it."""
    count, place, word, last = 0, 0, uint64(0), _SPACE
    while place < len(text):
        point, size = decode(text, place)
        place, kind = place + size, _kind(point, kinds)
        if kind <= _DIGIT and last <= _DIGIT:
            word, last = _extended(word, point, factors, terms), kind
            continue
        if kind == _MARK:
            if last <= _OWN_WORD:
                word = _extended(word, point, factors, terms)
            continue
        may_join = (kind, last) == (_APOSTROPHE, _LETTER) or (kind, last) == (_POINT, _DIGIT)
        if may_join and place < len(text) and _kind(decode(text, place)[0], kinds) == last:
            continue
        if last <= _OWN_WORD:
            words[count] = mixed(word)
            count += 1
        word, last = _extended(uint64(0), point, factors, terms), kind
    if last <= _OWN_WORD:
        words[count] = mixed(word)
        count += 1
    return count


@inlined
def _hash_whole(text: Array, kinds: Array, factors: Hashes, terms: Hashes) -> np.uint64:
    whole, place, has_gap = uint64(0), 0, False
    while place < len(text):
        point, size = decode(text, place)
        place += size
        is_space = _kind(point, kinds) == _SPACE
        if not is_space:
            whole = _extended(whole * FACTOR if has_gap else whole, point, factors, terms)
        has_gap = is_space
    return mixed(whole)


@kernel
def _hash(
    data: Array,
    offsets: Ints,
    size: int,
    is_short_taken: Array,
    kinds: Array,
    factors: Hashes,
    terms: Hashes,
    hashes: Hashes,
    starts: Ints,
) -> None:
    """`hashes` needs room for one more than each text has bytes."""
    highest = uint64(1)
    for _ in range(size - 1):
        highest *= FACTOR
    for row in range(len(starts) - 1):
        text, own = data[offsets[row] : offsets[row + 1]], hashes[starts[row] :]
        words, run = _hash_words(text, kinds, factors, terms, own), uint64(0)
        for last in range(words):
            run = run * FACTOR + own[last]
            if last >= size - 1:
                first = own[last - size + 1]
                own[last - size + 1] = mixed(run)
                run -= first * highest
        count = max(words - size + 1, 0)
        if not count and is_short_taken[row]:
            own[0], count = _hash_whole(text, kinds, factors, terms), 1
        starts[row + 1] = starts[row] + count


class HashSet:
    """Takes at most 10 bytes for each of its hashes."""

    def __init__(self, hashes: Hashes) -> None:
        """It sorts them in place."""
        hashes.sort()
        self._hashes = hashes
        self._bits = max(len(hashes).bit_length() - 2, 1)
        firsts = np.arange(1 << self._bits, dtype=np.uint64) << np.uint64(64 - self._bits)
        self._directory = np.append(np.searchsorted(hashes, firsts), len(hashes)).astype(np.int32)

    def __len__(self) -> int:
        return len(self._hashes)

    def has_any(self, hashes: Hashes, starts: Ints) -> Array:
        """For each list of hashes."""
        found = np.zeros(len(starts) - 1, bool)
        _has_any(self._hashes, self._directory, 64 - self._bits, hashes, starts, found)
        return found


@kernel
def _has_any(
    known: Hashes, directory: Array, shift: int, hashes: Hashes, starts: Ints, found: Array
) -> None:
    for row in range(len(found)):
        for wanted in hashes[starts[row] : starts[row + 1]]:
            entry = wanted >> uint64(shift)
            low, high = directory[entry], directory[entry + uint64(1)]
            while low < high:
                middle = (low + high) >> 1
                found[row] |= known[middle] == wanted
                low, high = (middle + 1, high) if known[middle] < wanted else (low, middle)
