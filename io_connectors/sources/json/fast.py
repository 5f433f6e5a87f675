"""Parses JSON rows with Arrow, and leaves out every row on which Arrow could be wrong."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrow.arrays import Ints, Mask, unpack_bytes, unpack_lists
from shardmill.arrow.conversion import as_mask, convert, rows_with_any
from shardmill.arrow.types import is_list
from shardmill.io_connectors.columns import field_count, types_of
from shardmill.io_connectors.sources.json.types import Projection, used_part, uses_whole_objects

_FEWEST_BYTES = 2048
_BYTES_PER_FIELD = 64
# Arrow needs ten times a row's text, so a longer row is parsed in pieces.
_LONGEST_ROW = 4 << 20
_SPACE = np.isin(np.arange(256), list(b" \t\r\n"))
_MAY_UNDERFLOW = r"[0-9][eE]-0*[1-9][0-9][0-9]|\.0{200}"


class FastParser:
    def __init__(self, row: pa.StructType, projection: Projection) -> None:
        from pyarrow import json

        self._used = used_part(row, projection)
        # Arrow can skip unknown keys or refuse them, but only at all depths alike.
        strict = uses_whole_objects(row, projection)
        # Without a schema, Arrow moves values between the lists of [null, [1, 2]].
        schema = pa.schema(list(_to_parse(row if strict else self._used, projection)))
        self._options = json.ParseOptions(schema, False, "error" if strict else "ignore")
        self._has_floats = "double" in str(self._used)
        # Each parse has a fixed cost, which grows with the schema and which few rows do not repay.
        self._fewest_bytes = _FEWEST_BYTES + _BYTES_PER_FIELD * field_count(pa.struct(schema))

    def parse(self, texts: pa.Array) -> tuple[pa.StructArray, Ints] | None:
        """Parses what it safely can, and says which rows those were."""
        if texts.nbytes < self._fewest_bytes:
            return None
        is_short = np.diff(unpack_bytes(texts)[1]) <= _LONGEST_ROW
        rows = np.flatnonzero(_look_like_objects(texts) & is_short)
        texts = texts if len(rows) == len(texts) else texts.take(rows)
        if not (runs := list(self._good_runs(texts, 0, len(texts)))):
            return None
        rows = np.concatenate([rows[start : start + len(run)] for start, run in runs])
        parsed = runs[0][1] if len(runs) == 1 else pa.concat_arrays([run for _, run in runs])
        if not self._has_floats:
            return parsed, rows
        if len(parsed) < len(texts):
            texts = pa.concat_arrays([texts.slice(start, len(run)) for start, run in runs])
        doubtful = _doubtful_floats(parsed, texts)
        return (parsed.filter(~doubtful), rows[~doubtful]) if doubtful.any() else (parsed, rows)

    def _good_runs(
        self, texts: pa.Array, start: int, stop: int
    ) -> Iterator[tuple[int, pa.StructArray]]:
        """The stretches between the rows that Arrow refuses, each with its first row."""
        fewest = max(self._fewest_bytes * len(texts) // max(texts.nbytes, 1), 1)
        size = stop - start
        while stop - start >= fewest:
            part = texts.slice(start, min(size, stop - start))
            try:
                yield start, self._parse_all(part)
                start, size = start + len(part), size * 2
            except _ArrowError as refusal:
                if refusal.row is None and len(part) >= 4 * fewest:
                    size = len(part) // 4
                    continue
                bad = len(part) - 1 if refusal.row is None else min(refusal.row, len(part) - 1)
                if refusal.row is not None:
                    yield from self._good_runs(texts, start, start + bad)
                start, size = start + max(bad + 1, fewest), 2 * max(bad, fewest)

    def _parse_all(self, texts: pa.Array) -> pa.StructArray:
        from pyarrow import json

        data = unpack_bytes(texts)[0]
        if data[-1] != ord("\n"):
            # Arrow would parse what follows the last line end apart from the rest.
            data = np.append(data, np.uint8(ord("\n")))
        reading = json.ReadOptions(use_threads=False, block_size=len(data) + 1)
        try:
            # Arrow does not check that text is UTF-8.
            texts.cast(pa.large_string())
            table = json.read_json(pa.BufferReader(pa.py_buffer(data)), reading, self._options)
        except (pa.ArrowException, UnicodeDecodeError) as error:
            named = re.search(r" in row (\d+)$", str(error))
            raise _ArrowError(int(named[1]) if named else None) from None
        if table.num_rows != len(texts):
            raise _ArrowError(None)
        if not self._used.num_fields:
            return pa.repeat(pa.scalar({}, self._used), len(texts))
        (batch,) = table.combine_chunks().to_batches()
        return _from_parsed(batch.to_struct_array(), self._used)


class _ArrowError(Exception):
    def __init__(self, row: int | None) -> None:
        self.row = row
        """The row that Arrow blames. It only guides the search, so it may be wrong."""


def _look_like_objects(texts: pa.Array) -> Mask:
    """Marks the rows that start with `{` and end with `}`.

    Only those are safe for Arrow, which reads across line ends and crashes on a leading `null`.
    No value can run from one such row into the next.
    """
    data, offsets = unpack_bytes(texts)
    first, last = offsets[:-1], offsets[1:] - 1
    for _ in b"\r\n":
        last = last - (_SPACE[data[last]] & (last > first))
    objects = (data[first] == ord("{")) & (data[last] == ord("}"))
    if not objects.all():
        trimmed = pc.ascii_trim(texts.view(pa.large_string()), " \t\r\n")
        objects = as_mask(pc.and_(pc.starts_with(trimmed, "{"), pc.ends_with(trimmed, "}")))
    return objects


def _to_parse(kind: pa.DataType, projection: Projection | None) -> pa.DataType:
    """Adds the wanted keys that have not been seen, so that a value there fails the parse."""
    if is_list(kind):
        # Arrow builds a broken array for a list of the null type.
        inner = kind.value_type
        return pa.list_(pa.bool_() if pa.types.is_null(inner) else _to_parse(inner, projection))
    if not pa.types.is_struct(kind):
        return kind
    types = types_of(kind)
    types |= {key: pa.null() for key in (projection.keys if projection else ()) if key not in types}
    return pa.struct(
        {key: _to_parse(own, projection and projection.key(key)) for key, own in types.items()}
    )


def _from_parsed(parsed: pa.StructArray, used: pa.StructType) -> pa.StructArray:
    """Drops what was parsed only as a check, unless a check found a value."""
    if parsed.type == used:
        return parsed
    if _fills_a_null(parsed, used):
        raise _ArrowError(None)
    return convert(parsed, used)[0]


def _fills_a_null(array: pa.Array, kind: pa.DataType) -> bool:
    if is_list(kind):
        return _fills_a_null(array.flatten(), kind.value_type)
    if pa.types.is_struct(kind):
        return any(_fills_a_null(array.field(field.name), field.type) for field in kind)
    return pa.types.is_null(kind) and array.null_count < len(array)


def _doubtful_floats(array: pa.Array, texts: pa.Array) -> Mask:
    """Rows with a float that may have been a long integer, or may have been out of range."""
    large, zero = _extreme_floats(array)
    if zero.any():
        zero[zero] = as_mask(pc.match_substring_regex(texts.filter(zero), _MAY_UNDERFLOW))
    return large | zero


def _extreme_floats(array: pa.Array) -> tuple[Mask, Mask]:
    if is_list(array.type):
        values, offsets = unpack_lists(array)
        large, zero = _extreme_floats(values)
        return rows_with_any(large, offsets), rows_with_any(zero, offsets)
    if pa.types.is_floating(array.type):
        floats = array.to_numpy(zero_copy_only=False)
        return np.abs(floats) >= 2.0**53, floats == 0
    large, zero = np.zeros((2, len(array)), bool)
    for child in array.flatten() if pa.types.is_struct(array.type) else ():
        if pa.types.is_nested(child.type) or pa.types.is_floating(child.type):
            inner_large, inner_zero = _extreme_floats(child)
            large, zero = large | inner_large, zero | inner_zero
    return large, zero
