"""Parses a long JSON row a piece at a time, since Python's values take 20 times their text."""

import codecs
import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import pack_bytes
from shardmill.io_connectors.sources.json.documents import Brackets
from shardmill.io_connectors.sources.json.fast import FastParser
from shardmill.io_connectors.sources.json.types import (
    DuplicateValues,
    ItemRun,
    LongArray,
    NotARow,
    Projection,
    object_of,
    parse_value,
)
from shardmill.limits import MAX_NESTING

PIECE_BYTES = 1 << 18
BLANK = object()

_SPACE = re.compile(rb"[ \t\r\n]*")
_SCALAR = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[^ \t\r\n,\]}]+')
_CLOSERS = {b"[": b"]", b"{": b"}"}
# It keeps no number and no object.
_CHECKER = json.JSONDecoder(
    object_pairs_hook=bool, parse_float=bool, parse_int=bool, parse_constant=bool
)


def parse_text(text: bytes) -> Any:
    """Gives `BLANK` for white space, and a `LongArray` for an array that is longer than a piece.

    It raises `UnicodeDecodeError` or `NotARow`.
    """
    if is_long := len(text) > PIECE_BYTES:
        with contextlib.suppress(ValueError, RecursionError, NotARow):
            return _Parser(text).whole()
    if not (line := stripped(text)):
        return BLANK
    if is_long:
        # This finds the fault again, and counts its characters from the start of the row.
        parse_value(line, _CHECKER)
    return parse_value(line)


def stripped(text: bytes) -> str:
    # Files that were joined end to end have byte order marks in the middle.
    return text.decode().removeprefix("\ufeff").strip(" \t\r\n")


@dataclass(frozen=True)
class _ShortItems:
    text: memoryview
    """The items, and the commas between them."""

    def values(self) -> list[Any]:
        return parse_value(f"[{str(self.text, 'utf-8')}]")

    def as_arrow(self, kind: pa.DataType, projection: Projection) -> pa.Array | None:
        row = b'{"items":[%b]}\n' % bytes(self.text)
        parser = FastParser(
            pa.struct({"items": pa.list_(kind)}), Projection(paths={"items": projection})
        )
        parsed = parser.parse(pack_bytes(row, np.array([0, len(row)])))
        return parsed[0].field(0).flatten() if parsed and len(parsed[0]) else None


@dataclass(frozen=True)
class _LongItem:
    value: Any

    def values(self) -> list[Any]:
        return [self.value]

    def as_arrow(self, kind: pa.DataType, projection: Projection) -> None:
        return None


class _Parser:
    """Raises `ValueError` for any text that it cannot take apart, without saying why."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0

    def whole(self) -> Any:
        value = self._value(0)
        self._take(b"")
        return value

    def _value(self, depth: int) -> Any:
        opener = self._next()
        if opener not in _CLOSERS:
            if not (scalar := _SCALAR.match(self._data, self._at)):
                raise ValueError
            self._at = scalar.end()
            return parse_value(scalar[0].decode())
        if depth > 2 * MAX_NESTING:
            raise RecursionError
        self._at += 1
        if self._next() == _CLOSERS[opener]:
            self._at += 1
            return [] if opener == b"[" else {}
        if opener == b"[":
            return LongArray(tuple(self._runs(depth)))
        return object_of(list(self._pairs(depth)))

    def _runs(self, depth: int) -> Iterator[ItemRun]:
        for text in self._pieces(b"]"):
            if text is None:
                yield _LongItem(self._value(depth + 1))
            else:
                # An array that no op uses is never parsed again, and must be valid all the same.
                _CHECKER.decode(f"[{str(text, 'utf-8')}]")
                yield _ShortItems(text)

    def _pairs(self, depth: int) -> Iterator[tuple[str, Any]]:
        for text in self._pieces(b"}"):
            if text is None:
                if type(key := self._value(depth + 1)) is not str:
                    raise ValueError
                self._take(b":")
                yield key, self._value(depth + 1)
                continue
            for key, value in parse_value(f"{{{str(text, 'utf-8')}}}").items():
                yield from (
                    (key, v) for v in (value if type(value) is DuplicateValues else [value])
                )

    def _pieces(self, closer: bytes) -> Iterator[memoryview | None]:
        """Whole members of a container. None stands for a long one, which the caller must read."""
        while True:
            self._next()
            start = self._at
            places, marks, _, depths = Brackets().scan(self._data[start : start + PIECE_BYTES])
            ends = places[depths < 0][:1]
            if not len(ends):
                ends = places[(marks == ord(",")) & (depths == 0)][-1:]
            if not len(ends):
                yield None
            elif not ends[0]:
                raise ValueError
            else:
                self._at += int(ends[0])
                yield memoryview(self._data)[start : self._at]
            if self._take(b",", closer) == closer:
                return

    def _next(self) -> bytes:
        """Skips white space, and gives the byte after it."""
        space = _SPACE.match(self._data, self._at)
        assert space is not None
        self._at = space.end()
        return self._data[self._at : self._at + 1]

    def _take(self, *allowed: bytes) -> bytes:
        if (found := self._next()) not in allowed:
            raise ValueError
        self._at += 1
        return found
