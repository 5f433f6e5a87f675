"""Hashes that are the same on any machine and in any release: of rows, and of plain data."""

import collections
import hashlib
import itertools
import json
import re

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardmill.arrow.arrays import Ints, null_mask, unpack_bytes, unpack_lists
from shardmill.arrow.types import NULL_WORDS, is_bytes, is_sequence, is_text

Hashes = npt.NDArray[np.uint64]

_BYTES = pa.large_binary()
_THOUSANDS = "[, \xa0\u202f\u2009'’]"
_WHOLE = f"(?:0|[1-9][0-9]*|[1-9][0-9]{{0,2}}(?:{_THOUSANDS}[0-9]{{3}})+)"
_NUMBER = f"(?:[-−]?{_WHOLE}[.]?|[-+−]?{_WHOLE}?[.][0-9]+)(?:e[-+]?[0-9]{{1,3}})?"
_WORDS = "|".join(re.sub(r"[.?\\]", r"\\\g<0>", word) for word in NULL_WORDS)
_TYPED = f"(?i)^[ \t\xa0]*(?:{_NUMBER}|[-+]?(?:nan|inf|infinity)|true|false|{_WORDS})[ \t\xa0]*$"


def digest(*parts: object) -> str:
    """A key for anything that JSON can hold. The order of a dict's keys counts."""
    return hashlib.sha256(json.dumps(parts).encode("ascii")).hexdigest()[:32]


def hash_rows(columns: list[pa.Array], seed: int, loosely: bool = False) -> Hashes:
    """XXH3 of each row's key.

    `loosely` leaves out nulls, and reads text as a column of numbers would. Unequal rows may then
    be alike, but a row keeps its hash when other rows add a column or turn numbers into text.
    """
    keys = _row_keys(columns, loosely).to_numpy(zero_copy_only=False)
    hashes = map(xxhash.xxh3_64_intdigest, keys, itertools.repeat(seed))
    return np.fromiter(hashes, np.uint64, len(keys))


def fingerprint_rows(columns: list[pa.Array]) -> Hashes:
    """128 bits for each row, in the shape (rows, 2): enough to stand for the row itself."""
    keys = _row_keys(columns).to_numpy(zero_copy_only=False)
    return np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, keys)), "<u8").reshape(-1, 2)


class BatchHasher:
    """A key for the values of some batches, whatever their layout and however they are cut."""

    def __init__(self) -> None:
        self._streams = collections.defaultdict[str, xxhash.xxh3_128](xxhash.xxh3_128)

    def add(self, batch: pa.RecordBatch) -> "BatchHasher":
        for field, column in zip(batch.schema, batch.columns, strict=True):
            self._add(str(field), column)
        return self

    def _add(self, path: str, array: pa.Array) -> None:
        kind = array.type
        self._streams[f"{path} nulls"].update(null_mask(array).data)
        array = array.drop_null() if array.null_count else array
        if pa.types.is_map(kind):
            self._add(f"{path} map", _entries(array))
        elif pa.types.is_struct(kind):
            for number, column in enumerate(array.flatten()):
                self._add(f"{path} {number}", column)
        elif is_sequence(kind):
            values, offsets = unpack_lists(array)
            self._streams[f"{path} lengths"].update(np.diff(offsets).data)
            self._add(f"{path} items", values)
        elif is_text(kind) or is_bytes(kind):
            data, offsets = unpack_bytes(array)
            self._streams[f"{path} lengths"].update(np.diff(offsets).data)
            self._streams[path].update(data.data)
        elif not pa.types.is_null(kind):
            array = array.cast(pa.uint8()) if pa.types.is_boolean(kind) else array
            width, whole = array.type.byte_width, memoryview(array.buffers()[1] or b"")
            self._streams[path].update(whole[array.offset * width :][: len(array) * width])

    def key(self) -> str:
        return digest([(path, each.hexdigest()) for path, each in sorted(self._streams.items())])


def mix(values: Hashes) -> Hashes:
    """SplitMix64's finalizer: a bijection under which near numbers land far apart."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def derive(keys: Hashes | np.uint64, numbers: Hashes | Ints | int) -> Hashes:
    """An unrelated key for each pair of a key and a number."""
    return mix(keys + (np.atleast_1d(numbers).astype(np.uint64) + np.uint64(1)) * GOLDEN_RATIO)


def seed_from(*parts: object) -> np.uint64:
    return np.uint64(int(digest(*parts)[:16], 16))


def unit_interval(hashes: Hashes) -> npt.NDArray[np.float64]:
    """Spreads hashes evenly over [0, 1)."""
    return (hashes >> 11) * 2.0**-53


def _row_keys(columns: list[pa.Array], loosely: bool = False) -> pa.Array:
    """Spells each value as `LENGTH:TEXT`, and a null as `-`, so unequal rows have unequal keys.

    Going by text keeps a row in its split when its column widens from 5 to 5.0 or "5".
    """
    return _join(*(_delimited(each, loosely) for each in columns))


def _delimited(array: pa.Array, loosely: bool) -> pa.Array:
    text = _as_text(array, loosely)
    length = pc.binary_length(text).cast(pa.large_string()).cast(_BYTES)
    return _join(length, pa.scalar(b":", _BYTES), text).fill_null(b"" if loosely else b"-")


def _as_text(array: pa.Array, loosely: bool) -> pa.Array:
    kind = array.type
    if loosely and is_text(kind):
        return _as_if_typed(array.cast(pa.large_string()))
    if is_text(kind) or is_bytes(kind):
        return array.cast(_BYTES)
    if pa.types.is_map(kind):
        return _as_text(_entries(array), loosely)
    if is_sequence(kind):
        values, offsets = unpack_lists(array)
        lists = pa.LargeListArray.from_arrays(offsets, _delimited(values, loosely))
        return _keep_nulls(pc.binary_join(lists, pa.scalar(b"", _BYTES)), array)
    if pa.types.is_struct(kind):
        fields = sorted(zip(kind.names, array.flatten(), strict=True), key=lambda each: each[0])
        values = [field for _, field in fields] if loosely else array.flatten()
        return _keep_nulls(_row_keys(values or [pa.nulls(len(array))], loosely), array)
    if pa.types.is_floating(kind):
        return _float_text(array.cast(pa.float64()))
    return array.cast(pa.large_string()).cast(_BYTES)


def _entries(maps: pa.Array) -> pa.Array:
    """As lists of structs. Arrow's cast makes a broken array if a map has lists of nulls."""
    kind, buffers = pa.list_(maps.type.field(0)), maps.buffers()[:2]
    return pa.Array.from_buffers(kind, len(maps), buffers, -1, maps.offset, [maps.values])


def _as_if_typed(text: pa.Array) -> pa.Array:
    places = np.flatnonzero(pc.match_substring_regex(text, _TYPED).fill_null(False))
    if not len(places):
        return text.cast(_BYTES)
    found = pc.ascii_lower(pc.utf8_trim(text.take(places), " \t\xa0"))
    found = pc.if_else(pc.is_in(found, pa.array(NULL_WORDS, found.type)), None, found)
    found = pc.replace_substring(found, "−", "-")
    found = pc.replace_substring_regex(found, f"^[+]|{_THOUSANDS}|[.]$", "")
    is_float = pc.match_substring_regex(found, "[.n]|[0-9]e|^-0$")
    floats = _float_text(pc.if_else(is_float, found, None).cast(pa.float64()))
    is_typed = np.zeros(len(text), bool)
    is_typed[places] = True
    plain = pc.coalesce(floats, found.cast(_BYTES))
    return pc.replace_with_mask(text.cast(_BYTES), pa.array(is_typed), plain)


def _float_text(array: pa.Array) -> pa.Array:
    # Arrow spells 1e15 with an exponent, and the integer of the same value without.
    whole = pc.and_(pc.equal(pc.floor(array), array), pc.less(pc.abs(array), 2.0**63))
    integers = pc.if_else(whole, array, 0.0).cast(pa.int64(), safe=False)
    text = pc.if_else(whole, integers.cast(pa.large_string()), array.cast(pa.large_string()))
    return text.cast(_BYTES)


def _keep_nulls(text: pa.Array, array: pa.Array) -> pa.Array:
    return pc.if_else(null_mask(array), pa.scalar(None, _BYTES), text)


def _join(*parts: pa.Array | pa.Scalar) -> pa.Array:
    return pc.binary_join_element_wise(*parts, pa.scalar(b"", _BYTES))
