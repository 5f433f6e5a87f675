"""A hash table of tokens, and their order. Neither makes a Python object for a token."""

from typing import Any

import numpy as np
import pyarrow as pa
from numba import int64, uint64

from shardmill.arrow.arrays import Array, Ints, pack_bytes, pooled, read_only, unpack_bytes
from shardmill.kernels.compiler import SLACK, copy, inlined, kernel, load_bytes, prefetch

_FIRST_ROOM = 256
_GROWTH = 2
_CACHED_SLOTS = 1 << 18
_AHEAD = 32
"""This many tokens are hashed, and their slots fetched from memory, before any is compared."""
_SORTED_BY_INSERTION = 32
_ROWS_FETCHED_AHEAD = 4096
_ID_BITS = 32
_ID_MASK = (1 << _ID_BITS) - 1
_HASH_SHIFT = _ID_BITS + 4
"""Between a slot's number and its hash lie four bits for the token's size."""


class TokenTable:
    """Numbers tokens in the order in which they first come. Several threads may `find` at once.

    A token is text, bytes or the bits of a 64-bit number. A slot is two words: the token's first
    eight bytes, and some of its hash and its size above its number plus one. So a short token is
    recognised from its slot alone.
    """

    def __init__(self, room: int = _FIRST_ROOM) -> None:
        self._size = 0
        self._slots = np.zeros(2, np.uint64)
        self._data = np.empty(SLACK, np.uint8)
        self._offsets = np.zeros(1, np.int64)
        self._counts = np.zeros(0, np.int64)
        self._grow(max(room, 1), 0)

    @classmethod
    def of(cls, tokens: pa.Array) -> "TokenTable":
        table = cls(len(tokens))
        table.count(tokens)
        return table

    @property
    def counts(self) -> Ints:
        return self._counts[: self._size]

    def tokens(self, kind: pa.DataType) -> pa.Array:
        data = self._data[: self._offsets[self._size]]
        if pa.types.is_primitive(kind):
            return pa.Array.from_buffers(kind, self._size, [None, pa.py_buffer(data)])
        return pack_bytes(data, self._offsets[: self._size + 1]).cast(kind)

    def count(self, tokens: pa.Array, times: Ints | None = None) -> None:
        """Counts each token once, or so many times. None may be null."""
        data, offsets, done = *_buffers(tokens), 0
        times = np.zeros(0, np.int64) if times is None else times.copy()
        if len(times) > len(self._counts):
            # Tokens that come with their counts are distinct.
            self._grow(len(times), len(data))
        while True:
            done, self._size = self._look_up(data, offsets, times, done, True)
            if done == len(tokens):
                return
            room, needed = len(self._counts), int(offsets[done + 1] - offsets[done])
            self._grow(room * _GROWTH if self._size == room else room, needed)

    def find(self, tokens: pa.Array) -> Ints:
        """Gives each token's number, or -1 if it is not there. What a null gets means nothing."""
        numbers = pooled(len(tokens), np.int64)
        self._look_up(*_buffers(tokens), numbers, 0, False)
        return numbers

    def _look_up(
        self, data: Array, offsets: Ints, numbers: Ints, first: int, adds: bool
    ) -> tuple[int, int]:
        own = self._slots, self._data, self._offsets, self._counts, self._size
        return _look_up(*own, data, offsets, numbers, first, adds, np.empty(_AHEAD, np.uint64))

    def _grow(self, room: int, more_bytes: int) -> None:
        used = int(self._offsets[self._size])
        if used + more_bytes + SLACK > len(self._data):
            size = max(_GROWTH * used, 8 * room) + more_bytes + SLACK
            self._data = _resized(self._data, used, size)
        if room > len(self._counts):
            self._offsets = _resized(self._offsets, self._size + 1, room + 1)
            self._counts = _resized(self._counts, self._size, room)
            # Few taken slots make for few branches, which matters until the cache is outgrown.
            wanted = max(min(4 * room, _CACHED_SLOTS), room * 4 // 3)
            old, self._slots = self._slots, pooled(2 * wanted + 2, np.uint64)
            self._slots.fill(0)
            _move(old, self._slots)


def _buffers(tokens: pa.Array) -> tuple[Array, Ints]:
    if not pa.types.is_primitive(tokens.type):
        data, offsets = unpack_bytes(tokens)
        return read_only(data), offsets
    data = np.frombuffer(tokens.buffers()[1] or b"", np.uint8)[8 * tokens.offset :]
    return read_only(data), np.arange(0, 8 * len(tokens) + 1, 8)


def _resized(array: Array, used: int, size: int) -> Array:
    larger = pooled(size, array.dtype.type)
    larger[:used] = array[:used]
    return larger


def owners_of(tokens: pa.Array, parts: int) -> Array:
    """Spreads tokens evenly over some parts, in the same way on every machine."""
    owners = np.empty(len(tokens), np.uint16 if parts <= 1 << 16 else np.uint32)
    _find_owners(*_buffers(tokens), parts, owners)
    return owners


def in_order(tokens: pa.Array, rows: Ints, most: int | None = None) -> Ints:
    """Sorts some rows by the bytes of their tokens, in place, and gives the first so many."""
    most, size = len(rows) if most is None else most, len(rows)
    words, spare = pooled(size, np.uint64), pooled(2 * size, np.int64).reshape(2, size)
    runs = pooled(4 * (size // 2 + 1), np.int64).reshape(-1, 4)
    _sort(*_buffers(tokens), rows, most, words, spare, runs, np.empty(257, np.int64))
    return rows[:most]


@inlined
def _mixed(word: Any) -> Any:
    word = (word ^ word >> uint64(32)) * uint64(0x9E3779B97F4A7C15)
    return (word ^ word >> uint64(29)) * uint64(0xBF58476D1CE4E5B9)


@inlined
def _hash(data: Array, start: int, size: int) -> Any:
    word, step = _mixed(load_bytes(data, start, size) + uint64(size)), 8
    while step < size:
        word, step = _mixed(word ^ load_bytes(data, start + step, size - step)), step + 8
    return word


@inlined
def _are_equal(data: Array, start: int, other: Array, other_start: int, size: int) -> bool:
    step = 8
    while step < size and load_bytes(data, start + step, size - step) == load_bytes(
        other, other_start + step, size - step
    ):
        step += 8
    return step >= size


@inlined
def _first_slot(word: Any, slots: Array) -> Any:
    """Goes by the bits of the hash that a slot keeps, so that growing needs no token."""
    place = (word >> uint64(_HASH_SHIFT)) * uint64(len(slots) >> 1) >> uint64(64 - _HASH_SHIFT)
    return place << uint64(1)


@inlined
def _next_slot(slot: Any, slots: Array) -> Any:
    return slot + uint64(2) if slot + uint64(2) < uint64(len(slots)) else uint64(0)


@kernel
def _look_up(
    slots: Array,
    own_data: Array,
    own_offsets: Ints,
    counts: Ints,
    count: int,
    data: Array,
    offsets: Array,
    numbers: Ints,
    first: int,
    adds: bool,
    hashes: Array,
) -> tuple[int, int]:
    """Finds `numbers`, or adds them to the counts.

    It stops at the first token that there is no room for, and returns that and the table's size.
    """
    one, rows = uint64(1), len(offsets) - 1
    for group in range(first, rows, _AHEAD):
        stop = min(group + _AHEAD, rows)
        for row in range(group, stop):
            start = offsets[uint64(row)]
            word = _hash(data, start, offsets[uint64(row + 1)] - start)
            hashes[uint64(row - group)] = word
            prefetch(slots, _first_slot(word, slots) * uint64(8))
        for row in range(group, stop):
            start = offsets[uint64(row)]
            size, word = offsets[uint64(row + 1)] - start, hashes[uint64(row - group)]
            head, slot = load_bytes(data, start, size), _first_slot(word, slots)
            tag = word >> uint64(_HASH_SHIFT) << uint64(4) | uint64(min(size, 9))
            number = -1
            while slots[slot + one]:
                if slots[slot] == head and slots[slot + one] >> uint64(_ID_BITS) == tag:
                    number = int64(slots[slot + one] & uint64(_ID_MASK)) - 1
                    if size <= 8:
                        break
                    at = own_offsets[number]
                    if own_offsets[number + 1] - at == size and _are_equal(
                        data, start, own_data, at, size
                    ):
                        break
                    number = -1
                slot = _next_slot(slot, slots)
            if number < 0 and adds:
                at = own_offsets[count]
                if count == len(counts) or at + size + SLACK > len(own_data):
                    return row, count
                copy(own_data, at, data, start, size)
                number, count = count, count + 1
                own_offsets[count], counts[number] = at + size, 0
                slots[slot], slots[slot + one] = head, tag << uint64(_ID_BITS) | uint64(count)
            if adds:
                counts[uint64(number)] += numbers[uint64(row)] if len(numbers) else 1
            else:
                numbers[uint64(row)] = number
    return rows, count


@kernel
def _move(old: Array, slots: Array) -> None:
    for place in range(0, len(old), 2):
        if old[place + 1]:
            slot = _first_slot(old[place + 1], slots)
            while slots[slot + uint64(1)]:
                slot = _next_slot(slot, slots)
            slots[slot], slots[slot + uint64(1)] = old[place], old[place + 1]


@kernel
def _find_owners(data: Array, offsets: Ints, parts: int, owners: Array) -> None:
    for row in range(len(owners)):
        # Mixed again, or else a part's tokens would crowd into a few of its table's slots.
        word = _mixed(_hash(data, offsets[row], offsets[row + 1] - offsets[row]))
        owners[row] = (word >> uint64(32)) * uint64(parts) >> uint64(32)


@inlined
def _sort_word(data: Array, start: int, stop: int) -> Any:
    """Seven bytes, the first of them highest, and then how many there are, or 8 if more."""
    word, size = uint64(0), min(stop - start, 8)
    found = load_bytes(data, start, min(size, 7))
    for step in range(7):
        word |= (found >> uint64(8 * step) & uint64(255)) << uint64(56 - 8 * step)
    return word | uint64(size)


@inlined
def _push(runs: Array, count: int, start: int, stop: int, skip: int, shift: int) -> int:
    if stop - start < 2:
        return count
    runs[count, 0], runs[count, 1], runs[count, 2], runs[count, 3] = start, stop, skip, shift
    return count + 1


@kernel
def _sort(
    data: Array,
    offsets: Ints,
    rows: Ints,
    most: int,
    words: Array,
    spare: Array,
    runs: Array,
    ends: Ints,
) -> None:
    """A radix sort from the first byte on. `runs` has the rows that are equal so far."""
    count = _push(runs, 0, 0, len(rows), 0, 56)
    while count:
        count -= 1
        start, stop, skip, shift = runs[count, 0], runs[count, 1], runs[count, 2], runs[count, 3]
        if start >= most:
            continue
        if shift == 56:
            # Rows that are equal so far lie all over memory.
            for place in range(start, stop if stop - start < _ROWS_FETCHED_AHEAD else start):
                prefetch(data, offsets[rows[place]] + skip)
            for place in range(start, stop):
                row = rows[place]
                words[place] = _sort_word(data, offsets[row] + skip, offsets[row + 1])
        if stop - start <= _SORTED_BY_INSERTION or shift < 0:
            for place in range(start + 1, stop):
                word, row, other = words[place], rows[place], place
                while other > start and words[other - 1] > word:
                    words[other], rows[other], other = words[other - 1], rows[other - 1], other - 1
                words[other], rows[other] = word, row
            for place in range(start + 1, stop + 1):
                if place == stop or words[place] != words[start]:
                    if words[start] & uint64(8):
                        count = _push(runs, count, start, place, skip + 7, 56)
                    start = place
            continue
        for byte in range(257):
            ends[byte] = 0 if byte else start
        for place in range(start, stop):
            spare[0, place], spare[1, place] = words[place], rows[place]
            ends[(words[place] >> uint64(shift) & uint64(255)) + uint64(1)] += 1
        for byte in range(256):
            ends[byte + 1] += ends[byte]
            count = _push(runs, count, ends[byte], ends[byte + 1], skip, shift - 8)
        for place in range(start, stop):
            byte = spare[0, place] >> shift & 255
            words[ends[byte]], rows[ends[byte]] = spare[0, place], spare[1, place]
            ends[byte] += 1
