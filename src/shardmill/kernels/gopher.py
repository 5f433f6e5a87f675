"""Measures texts as the Gopher rules do (Rae et al. 2021, appendix A.1.1).

A word is what lies between white space. Only words count as characters, and only lines with a word
as lines. The first of several equal lines, paragraphs or n-grams is no duplicate.
"""

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numba import int64, uint64

from shardmill.arrow.arrays import Array, Ints, pooled, read_only, unpack_bytes
from shardmill.arrow.hashing import Hashes
from shardmill.kernels.compiler import inlined, kernel
from shardmill.kernels.ngrams import FACTOR, mixed
from shardmill.kernels.text import decode, small_letters

MEASURES = (
    "words",
    "mean_word_length",
    "hashes",
    "ellipses",
    "bullet_lines",
    "ellipsis_lines",
    "alphabetic_words",
    "stop_words",
    "duplicate_lines",
    "duplicate_line_characters",
    "duplicate_paragraphs",
    "duplicate_paragraph_characters",
    *(f"top_{size}gram" for size in range(2, 5)),
    *(f"duplicate_{size}grams" for size in range(5, 11)),
)
_WORDS, _LENGTH, _HASHES, _ELLIPSES, _BULLETS, _ELLIPSIS_LINES, _ALPHABETIC, _STOP_WORDS = range(8)
_LINES, _PARAGRAPHS, _NGRAMS = 8, 10, 12

_SPACE, _LETTER, _BULLET = 1, 2, 4
_NEWLINE, _HASH, _DOT, _ELLIPSIS = map(ord, "\n#.\u2026")
_TABLE_SIZE = 0x20000


def measure(texts: pa.Array, stop_words: Sequence[str], enough: int) -> dict[str, Array]:
    """By the names in `MEASURES`. Counting distinct stop words ends when there are `enough`."""
    data, offsets = unpack_bytes(texts)
    found, most = np.zeros((len(texts), len(MEASURES))), np.diff(offsets).max(initial=0) // 2 + 2
    stops = np.unique(np.array(list(map(_hash_of_letters, stop_words)), np.uint64))
    hashes, numbers = pooled(2 * most, np.uint64), pooled(9 * most, np.int32)
    room = hashes.reshape(2, -1), numbers[: 5 * most].reshape(5, -1), numbers[5 * most :]
    tables = _kinds(), small_letters(), stops, np.full(len(stops), -1)
    _measure(read_only(data), offsets, *tables, enough, *room, found)
    return dict(zip(MEASURES, found.T, strict=True))


def _hash_of_letters(word: str) -> int:
    value = 0
    for point in map(ord, filter(str.isalpha, word)):
        small = small_letters()[point] if point < _TABLE_SIZE else point
        value = (value * int(FACTOR) + int(small)) % 2**64
    return value


@functools.cache
def _kinds() -> Array:
    characters = map(chr, range(_TABLE_SIZE))
    kinds = np.array([_SPACE * c.isspace() + _LETTER * c.isalpha() for c in characters], np.uint8)
    kinds[list(map(ord, "-*\u2013\u2022\u2023\u2043\u25a0\u25a1\u25aa\u25ab\u25cf\u25e6"))] = (
        _BULLET
    )
    return kinds


@kernel
def _measure(
    data: Array,
    offsets: Ints,
    kinds: Array,
    small: Array,
    stops: Hashes,
    last_seen_in: Ints,
    enough: int,
    hashes: Array,
    numbers: Array,
    table: Array,
    found: Array,
) -> None:
    """`hashes` and `numbers` have room for each word of a text, and `table` has four times that."""
    words, keys = hashes[0], hashes[1]
    ends, gaps, places, firsts, counts = numbers[0], numbers[1], numbers[2], numbers[3], numbers[4]
    for row in range(len(found)):
        own, text = found[row], data[offsets[row] : offsets[row + 1]]
        count = lines = place = ends[0] = 0
        gap, has_ellipsis = 2, False
        while place < len(text):
            point, size = decode(text, place)
            kind = kinds[point] if point < _TABLE_SIZE else _LETTER
            if kind == _SPACE:
                gap, place = gap + (point == _NEWLINE), place + size
                continue
            if gap:
                lines += 1
                own[_BULLETS] += kind == _BULLET
                own[_ELLIPSIS_LINES] += has_ellipsis
            word, letters, length, dots, has_letter = uint64(0), uint64(0), 0, 0, False
            while kind != _SPACE:
                word, length, place = word * FACTOR + uint64(point), length + 1, place + size
                if kind == _LETTER:
                    letters = letters * FACTOR + uint64(
                        int64(small[point]) if point < _TABLE_SIZE else point
                    )
                    dots, has_letter, has_ellipsis = 0, True, False
                else:
                    dots = dots + 1 if point == _DOT else 0
                    has_ellipsis = dots >= 3 or point == _ELLIPSIS
                    own[_ELLIPSES] += has_ellipsis and dots % 3 == 0
                    own[_HASHES] += point == _HASH
                if place >= len(text):
                    break
                point, size = decode(text, place)
                kind = kinds[point] if point < _TABLE_SIZE else _LETTER
            words[count], gaps[count], ends[count + 1] = mixed(word), gap, ends[count] + length
            count, gap = count + 1, 0
            own[_ALPHABETIC] += has_letter
            for stop in range(len(stops) if own[_STOP_WORDS] < enough else 0):
                if stops[stop] == letters and last_seen_in[stop] != row:
                    last_seen_in[stop] = row
                    own[_STOP_WORDS] += 1
        if not count:
            continue
        own[_WORDS], own[_LENGTH] = count, ends[count] / count
        own[_BULLETS] /= lines
        own[_ELLIPSIS_LINES] = (own[_ELLIPSIS_LINES] + has_ellipsis) / lines
        for share in (_HASHES, _ELLIPSES, _ALPHABETIC):
            own[share] /= count
        room = keys, places, firsts, table
        _duplicate_parts(words[:count], ends, gaps, 1, room, own[_LINES:])
        _duplicate_parts(words[:count], ends, gaps, 2, room, own[_PARAGRAPHS:])
        _repeated_ngrams(words[:count], ends, counts, room, own[_NGRAMS:])


@inlined
def _find_firsts(keys: Hashes, table: Array, firsts: Array) -> None:
    """For each key, the place of the first one that equals it."""
    size = 2
    while size < 2 * len(keys):
        size *= 2
    for slot in range(size):
        table[slot] = -1
    for place in range(len(keys)):
        slot = int64(keys[place] >> uint64(32)) & size - 1
        while table[slot] >= 0 and keys[table[slot]] != keys[place]:
            slot = slot + 1 & size - 1
        if table[slot] < 0:
            table[slot] = place
        firsts[place] = table[slot]


@inlined
def _duplicate_parts(
    words: Hashes, ends: Array, gaps: Array, newlines: int, room: tuple[Array, ...], found: Array
) -> None:
    """Of the parts between so many newlines, the share of duplicates and of their characters."""
    (keys, starts, firsts, table), count = room, 0
    for word in range(len(words)):
        if gaps[word] >= newlines:
            keys[count], starts[count], count = 0, word, count + 1
        keys[count - 1] = keys[count - 1] * FACTOR + words[word]
    starts[count] = len(words)
    _find_firsts(keys[:count], table, firsts)
    for part in range(count):
        if firsts[part] != part:
            found[0] += 1
            found[1] += ends[starts[part + 1]] - ends[starts[part]]
    found[0] /= count
    found[1] /= ends[len(words)]


@inlined
def _repeated_ngrams(
    words: Hashes, ends: Array, counts: Array, room: tuple[Array, ...], found: Array
) -> None:
    """Only an n-gram that is repeated can start a longer one that is, so few are left for long."""
    (keys, starts, firsts, table), left = room, len(words)
    for word in range(left):
        keys[word], starts[word] = words[word], word
    for size in range(2, 11):
        if left and starts[left - 1] + size > len(words):
            left -= 1
        for gram in range(left):
            keys[gram], counts[gram] = keys[gram] * FACTOR + words[starts[gram] + size - 1], 0
        _find_firsts(keys[:left], table, firsts)
        for gram in range(left):
            counts[firsts[gram]] += 1
        kept = most = characters = covered = 0
        for gram in range(left):
            times, start = int64(counts[firsts[gram]]), int64(starts[gram])
            if times < 2:
                continue
            if size < 5:
                own = times * (ends[start + size] - ends[start])
                if times > most or (times == most and own > characters):
                    most, characters = times, own
            elif firsts[gram] != gram:
                characters += ends[start + size] - ends[max(start, covered)]
                covered = start + size
            keys[kept], starts[kept], kept = keys[gram], start, kept + 1
        found[size - 2], left = characters / ends[len(words)], kept
