"""Sets of shingles: their MinHash bands, their exact similarity, and which of them to drop."""

import numpy as np
import pyarrow as pa
from numba import int64, uint32, uint64

from shardmill.arrow.arrays import Array, Ints, pooled, read_only, unpack_lists
from shardmill.arrow.hashing import Hashes, derive, seed_from
from shardmill.kernels.compiler import inlined, kernel
from shardmill.kernels.ngrams import FACTOR, mixed

PERMUTATIONS = 128
_FACTORS, _TERMS = (
    derive(seed_from("minhash", name), np.arange(PERMUTATIONS)).astype(np.uint32) | 1
    for name in ("factors", "terms")
)


def sets_of(hashes: Hashes, starts: Ints) -> pa.Array:
    """Each list's distinct values, as 32 bits that are not all 0."""
    values, offsets = pooled(len(hashes), np.uint32), np.zeros(len(starts), np.int64)
    _distinct(hashes, starts, _table_for(np.diff(starts)), values, offsets)
    return pa.LargeListArray.from_arrays(offsets, values[: offsets[-1]])


def band_keys(sets: pa.Array, width: int) -> tuple[Hashes, Hashes]:
    """For each set and band of `width` minimums, a key, and 16 bits of each of the next four.

    Sorted by those, the sets of one key lie beside the ones that are most like them.
    """
    keys, tails = np.empty((2, len(sets), PERMUTATIONS // width), np.uint64)
    least = np.empty(PERMUTATIONS, np.uint32)
    _bands(*_unpacked(sets), _FACTORS, _TERMS, least, width, keys, tails)
    return keys, tails


def similarities(
    ours: pa.Array, our_rows: Ints, theirs: pa.Array, their_rows: Ints, least: float
) -> Array:
    """Jaccard's, of each pair of sets. It is 0 where their sizes show that it is below `least`."""
    a, b, found = _unpacked(ours), _unpacked(theirs), np.zeros(len(our_rows))
    table = _table_for(np.diff(a[1])[our_rows])
    _compare(*a, our_rows, *b, their_rows, least, table, found)
    return found


def _unpacked(sets: pa.Array) -> tuple[Array, Ints]:
    values, offsets = unpack_lists(sets)
    return read_only(values.to_numpy()), offsets


def _table_for(sizes: Ints) -> Array:
    return np.empty(4 * int(sizes.max(initial=0)) + 2, np.uint32)


@inlined
def _clear(table: Array, values: int) -> int:
    """Returns how much of the table so many values use."""
    size = 2
    while size < 2 * values:
        size *= 2
    for slot in range(size):
        table[slot] = 0
    return size


@inlined
def _slot(table: Array, value: np.uint32) -> int:
    """The value's own, or the empty one that it would get."""
    slot = int64(value) & len(table) - 1
    while table[slot] and table[slot] != value:
        slot = slot + 1 & len(table) - 1
    return slot


@kernel
def _distinct(hashes: Hashes, starts: Ints, room: Array, values: Array, offsets: Ints) -> None:
    end = 0
    for row in range(len(starts) - 1):
        table = room[: _clear(room, starts[row + 1] - starts[row])]
        for whole in hashes[starts[row] : starts[row + 1]]:
            value = max(uint32(whole >> uint64(32)), uint32(1))
            slot = _slot(table, value)
            if not table[slot]:
                table[slot] = values[end] = value
                end += 1
        offsets[row + 1] = end


@kernel
def _bands(
    values: Array,
    offsets: Ints,
    factors: Array,
    terms: Array,
    least: Array,
    width: int,
    keys: Array,
    tails: Array,
) -> None:
    for row in range(len(keys)):
        own = values[offsets[row] : offsets[row + 1]]
        for number in range(PERMUTATIONS):
            factor, term, minimum = factors[number], terms[number], uint32(0xFFFFFFFF)
            for place in range(len(own)):
                minimum = min(minimum, uint32(own[place] * factor + term))
            least[number] = minimum
        for band in range(keys.shape[1]):
            key = uint64(band)
            for minimum in least[band * width : (band + 1) * width]:
                key = mixed(key * FACTOR + uint64(minimum))
            tail = uint64(0)
            for number in range((band + 1) * width, (band + 1) * width + 4):
                tail = tail << uint64(16) | uint64(least[number % PERMUTATIONS] >> 1 & 0xFFFF)
            keys[row, band], tails[row, band] = key, tail


@kernel
def _compare(
    ours: Array,
    our_offsets: Ints,
    our_rows: Ints,
    theirs: Array,
    their_offsets: Ints,
    their_rows: Ints,
    least: float,
    room: Array,
    found: Array,
) -> None:
    """It is fastest if the pairs of one of our rows are neighbours."""
    table, held = room[:0], -1
    for pair in range(len(found)):
        row, other = our_rows[pair], their_rows[pair]
        a = ours[our_offsets[row] : our_offsets[row + 1]]
        b = theirs[their_offsets[other] : their_offsets[other + 1]]
        if min(len(a), len(b)) / max(len(a), len(b)) < least:
            continue
        if held != row:
            table, held = room[: _clear(room, len(a))], row
            for value in a:
                table[_slot(table, value)] = value
        shared = 0
        for value in b:
            shared += table[_slot(table, value)] != 0
        found[pair] = shared / (len(a) + len(b) - shared)


class Clusters:
    """Decides on rows in rising order. It keeps 16 bytes for each one that it drops."""

    def __init__(self, reach: float) -> None:
        """`reach` is how far a dropped row may be from a kept one, in Jaccard's distance."""
        self._reach = reach
        self._rows, self._distances, self._count = np.zeros(0, np.int64), np.zeros(0), 0

    def drop(self, rows: Ints, earlier: Ints, similarity: Array) -> Ints:
        """Takes all similar pairs of some rows, sorted. Returns a pair for each row to drop."""
        if (needed := self._count + len(rows)) > len(self._rows):
            self._rows = np.resize(self._rows, needed * 3 // 2)
            self._distances = np.resize(self._distances, len(self._rows))
        chosen, before = np.empty(len(rows), np.int64), self._count
        pairs = read_only(rows), read_only(earlier), read_only(similarity)
        self._count = _drop(*pairs, self._reach, self._rows, self._distances, before, chosen)
        return chosen[: self._count - before]

    def has(self, rows: Ints) -> Array:
        """Whether each has been dropped."""
        dropped = self._rows[: self._count]
        return np.searchsorted(dropped, rows) < np.searchsorted(dropped, rows, "right")


@kernel
def _drop(
    rows: Ints,
    earlier: Ints,
    similarity: Array,
    reach: float,
    dropped: Ints,
    distances: Array,
    count: int,
    chosen: Ints,
) -> int:
    """Jaccard's distance is a metric, so the sum along a chain bounds that between its ends."""
    before, nearest, best = count, np.inf, 0
    for pair in range(len(rows)):
        low, high = 0, count
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if dropped[middle] < earlier[pair] else (low, middle)
        is_dropped = low < count and dropped[low] == earlier[pair]
        distance = 1 - similarity[pair] + (distances[low] if is_dropped else 0.0)
        if distance < nearest:
            nearest, best = distance, pair
        if pair + 1 == len(rows) or rows[pair + 1] != rows[pair]:
            if nearest <= reach:
                dropped[count], distances[count], chosen[count - before] = rows[pair], nearest, best
                count += 1
            nearest = np.inf
    return count
