"""The other side of a join, in memory and sorted by key."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Array, Ints, Mask, batch_from_bytes, batch_to_bytes
from shardmill.arrow.hashing import BatchHasher
from shardmill.arrow.types import common_type, is_number, is_text, type_name
from shardmill.cache import Cache
from shardmill.errors import RecipeError, StorageError, quote
from shardmill.storage import shown
from shardmill.transforms.rows.keyed import (
    as_numbers,
    bisect,
    has_values,
    is_moment,
    keys_of,
    time_unit,
)
from shardmill.transforms.rows.lookup import Matches
from shardmill.transforms.sharing import shared

TIME = "\0time"
"""The column by which an as-of join goes, on both sides."""
T = TypeVar("T")
_MOST = np.uint64(2**64 - 1)


def key_name(number: int) -> str:
    """Of a table's key column, which may otherwise have the name of a column that it adds."""
    return f"\0key {number}"


class Comparison(NamedTuple):
    """The types in which the keys and the times of two sides are compared."""

    keys: tuple[pa.DataType | None, ...]
    time: pa.DataType | None

    @classmethod
    def of(cls, left: pa.Schema, by: Sequence[str], right: pa.Schema) -> "Comparison":
        """Raises `RecipeError` for types whose values would never match."""
        keys = (
            _key_type(name, left.field(name).type, right.field(key_name(number)).type)
            for number, name in enumerate(by)
        )
        times = [side.field(TIME).type for side in (left, right) if TIME in side.names]
        return cls(tuple(keys), _time_type(*times) if times else None)

    def comparable(self, keys: Sequence[pa.Array], batch: pa.RecordBatch) -> dict[str, Array]:
        """The columns of `keys_of`, any `time`, and whether each row `can_match`."""
        keys = [
            column if kind is None or pa.types.is_floating(column.type) else column.cast(kind)
            for column, kind in zip(keys, self.keys, strict=True)
        ]
        times = [] if self.time is None else [batch[TIME]]
        found = {"time": as_numbers(times[0], self.time)} if times else {}
        found["can_match"] = has_values([*keys, *times], len(batch))
        return found | keys_of(keys, len(batch))


def _key_type(name: str, ours: pa.DataType, theirs: pa.DataType) -> pa.DataType | None:
    """Keys of different types match where they are spelt alike, as 5, 5.0 and "5" are."""
    kinds = [kind for kind in (ours, theirs) if not pa.types.is_null(kind)]
    if len(set(kinds)) < 2:
        return None
    if all(map(pa.types.is_integer, kinds)) and pa.uint64() not in kinds:
        return pa.int64()
    for is_other in (is_text, pa.types.is_floating):
        if all(pa.types.is_integer(kind) or is_other(kind) for kind in kinds):
            return pa.string()
    if all(map(is_moment, kinds)) and (common := common_type(ours, theirs)):
        return common
    raise _unlike(f"the key {quote(name)}", ours, theirs, "by")


def _time_type(ours: pa.DataType, theirs: pa.DataType) -> pa.DataType:
    kinds = [kind for kind in (ours, theirs) if not pa.types.is_null(kind)]
    zones = {kind.tz is None for kind in kinds if pa.types.is_timestamp(kind)}
    if len(set(map(is_number, kinds))) > 1 or len(zones) > 1:
        raise _unlike("the time", ours, theirs, "as_of")
    return time_unit(ours, theirs)


def _unlike(what: str, ours: pa.DataType, theirs: pa.DataType, key: str) -> RecipeError:
    return RecipeError(
        f"{what} is {type_name(ours)} in the rows and {type_name(theirs)} in the joined source. "
        "Declare one type for both under columns.",
        (key,),
    )


class _Index:
    """Keys are hashes, so a directory of their first bits leads almost straight to each."""

    def __init__(self, found: dict[str, Array]) -> None:
        rows = np.flatnonzero(found["can_match"])
        by = [found[name][rows] for name in ("time", "rest", "key") if name in found]
        self.order = rows[np.lexsort(by)]
        """The rows that can match, by key, then by time, then as the source has them."""
        keys, rest = found["key"][self.order], found["rest"][self.order]
        is_new = np.append(True, (keys[1:] != keys[:-1]) | (rest[1:] != rest[:-1]))
        starts = np.flatnonzero(is_new[: len(rows)])
        self.starts = np.append(starts, [len(rows)] * 2)
        """Of each distinct key's rows. A last key that has none ends every search."""
        self.times = found["time"][self.order] if "time" in found else None
        self._keys, self._rest = (np.append(each[starts], _MOST) for each in (keys, rest))
        bits = len(starts).bit_length() + 1
        self._shift = np.uint64(64 - bits)
        firsts = np.arange(1 << bits, dtype=np.uint64) << self._shift
        self._directory = np.searchsorted(self._keys, firsts).astype(np.int32)

    def find(self, found: dict[str, Array]) -> tuple[Ints, Ints]:
        """For each row, where its key's rows start in `order`, and where they stop."""
        keys, rest = found["key"], found["rest"]
        places = self._directory[keys >> self._shift]
        rows = np.flatnonzero(~(is_there := self._has(places, keys, rest)))
        while len(rows := rows[self._keys[places[rows]] <= keys[rows]]):
            rows = rows[places[rows] < len(self._keys) - 1]
            places[rows] += 1
            is_there[rows] = self._has(places[rows], keys[rows], rest[rows])
            rows = rows[~is_there[rows]]
        first = self.starts[places]
        return first, np.where(is_there & found["can_match"], self.starts[places + 1], first)

    def _has(self, places: Array, keys: Array, rest: Array) -> Mask:
        return (self._keys[places] == keys) & (self._rest[places] == rest)


class JoinTable:
    """Has the columns of `key_name`, any `TIME`, and those to add. Several threads may use it."""

    def __init__(self, rows: pa.RecordBatch, is_whole: bool = True) -> None:
        """One that is not whole has only the first rows of a source that must be exchanged."""
        self.rows = rows
        self.is_whole = is_whole
        self.key = BatchHasher().add(rows).key() if is_whole else ""
        self._stored: tuple[Cache, str] | None = None
        self._indexes: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def share(self, cache: Cache) -> None:
        """It then pickles as a place in the cache, and so stays out of a job's graph."""
        entry = BatchHasher().add(self.rows).key()
        cache.put(entry, batch_to_bytes(self.rows, "zstd"))
        self._stored = cache, entry

    def __reduce__(self) -> tuple[Any, ...]:
        if self._stored:
            return _from_cache, (*self._stored, self.is_whole)
        return JoinTable, (self.rows, self.is_whole)

    def keys_in(self, rows: pa.RecordBatch) -> list[pa.Array]:
        """Of its own rows, or of others from its source."""
        return [rows[name] for name in rows.schema.names if name.startswith(key_name(0)[:-1])]

    def match(self, batch: pa.RecordBatch, by: Sequence[str]) -> Matches:
        """With a `TIME`, only the last row at or before that matches."""
        comparison = Comparison.of(batch.schema, by, self.rows.schema)
        found = comparison.comparable([batch[name] for name in by], batch)
        index, rows = self.once(comparison, functools.partial(self._sorted, comparison))
        first, stops = index.find(found)
        if index.times is not None:
            stops = bisect(index.times, found["time"], first, stops, "right")
            first = np.maximum(first, stops - 1)
        return Matches(rows, first, stops - first)

    def first_repeat(self) -> tuple[int, int] | None:
        """The earliest row whose key is not new, and the first row with that key."""
        own = Comparison((None,) * len(self.keys_in(self.rows)), None)
        index = _Index(own.comparable(self.keys_in(self.rows), self.rows))
        if not len(starts := index.starts[:-1][np.diff(index.starts) > 1]):
            return None
        start = starts[index.order[starts + 1].argmin()]
        return int(index.order[start]), int(index.order[start + 1])

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Keeps an index of its rows, for all threads."""
        with self._lock:
            if key not in self._indexes:
                self._indexes[key] = make()
        return self._indexes[key]

    def _sorted(self, comparison: Comparison) -> tuple[_Index, pa.RecordBatch]:
        index = _Index(comparison.comparable(self.keys_in(self.rows), self.rows))
        return index, self.rows.take(index.order)


def _from_cache(cache: Cache, entry: str, is_whole: bool) -> JoinTable:
    def load() -> JoinTable:
        if (data := cache.get(entry)) is None:
            raise StorageError(f"{shown(cache.root)}: a joined table is gone from it. Run again.")
        table = JoinTable(batch_from_bytes(data), is_whole)
        table._stored = cache, entry
        return table

    return shared(f"{cache.root} {entry}", load)
