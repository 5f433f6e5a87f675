"""Reads a text file's partition as blocks of whole lines, in UTF-8, knowing their line numbers."""

import codecs
import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, BinaryIO, cast

import numpy as np
import pyarrow as pa
from pydantic import AfterValidator

from shardmill import storage
from shardmill.arrow.arrays import Ints, pack_bytes
from shardmill.chunks import Fault, Origin
from shardmill.errors import DataError, quote
from shardmill.io_connectors.files.compression import compression_of, open_decompressed
from shardmill.io_connectors.files.source import FilePartition, FileSource
from shardmill.limits import BATCH_BYTES, MAX_ROW_BYTES
from shardmill.storage import FileInfo
from shardmill.units import format_size

HEAD_BYTES = 1 << 16

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# Stands for bytes that the file's encoding does not have. It is not UTF-8, so its row is rejected.
_UNDECODABLE = "shardmill-undecodable"
codecs.register_error(_UNDECODABLE, lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


def _known_encoding(name: str) -> str:
    try:
        # Codecs that are not for files, such as idna, refuse a handler of errors.
        b"\0\0\xff\xff".decode(name, _UNDECODABLE)
    except (LookupError, ValueError):
        raise ValueError(f"no encoding {quote(name)}. Try utf-8, utf-16 or cp1252") from None
    return codecs.lookup(name).name


Encoding = Annotated[str, AfterValidator(_known_encoding)]


def encoding_of(head: bytes, told: str | None = None) -> tuple[str, int]:
    """The encoding and the size of the byte order mark.

    A mark overrides `told`, then comes UTF-8.
    """
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding, len(mark)
    unmarked = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}
    return unmarked.get(told or "", told or "utf-8"), 0


def has_wide_characters(head: bytes) -> bool:
    """UTF-16 and UTF-32 may be valid UTF-8 too, with a NUL beside each letter and line end."""
    if b"\0" not in head:
        return False
    ends = head.count(b"\n")
    beside_nuls = ends > 1 and ends in (head.count(b"\n\0"), head.count(b"\0\n"))
    return beside_nuls or bool(re.match(rb"\0{0,3}(?:[ -~]\0{1,3}){3}", head))


@dataclass(frozen=True)
class TextForm:
    """One file's encoding and line ends."""

    encoding: str
    newline: bytes
    """CR in a file that has no LF, and otherwise LF, with or without a CR before it."""
    skip: int
    """The size of the byte order mark."""

    @property
    def notes(self) -> list[str]:
        notes = [] if self.encoding == "utf-8" else [f"encoding {self.encoding}"]
        return (
            notes
            + ["byte order mark"] * bool(self.skip)
            + ["CR line ends"] * (self.newline == b"\r")
        )


@dataclass(frozen=True)
class TextBlock:
    """Whole rows of a file. Text that could not be decoded shows as bytes that are not UTF-8."""

    data: bytes
    first_line: Callable[[], int]
    """The number of its first line in the file. Counting may read all that lies before it."""


class LineSource(FileSource):
    """A source of text files whose rows end with a line."""

    encoding: Encoding | None = None
    """Any of Python's. A byte order mark overrides it. By default UTF-8."""

    def cut(self, file: FileInfo) -> Iterator[FilePartition]:
        if self.partition_count(file.size) > 1 and self.can_start_anywhere(file):
            yield from self.byte_ranges(file)
        else:
            yield FilePartition(file, file.size)

    def can_start_anywhere(self, file: FileInfo) -> bool:
        if compression_of(file.path):
            return False
        encoding = self.form_of(file).encoding
        return encoding in ("utf-8", "ascii") or encoding.startswith(("cp125", "iso8859"))

    def form_of(self, file: FileInfo) -> TextForm:
        with open_decompressed(file.path) as stream:
            head = stream.read(HEAD_BYTES)
            encoding, skip = encoding_of(head, self.encoding)
            if not (skip or self.encoding) and has_wide_characters(head):
                raise DataError(
                    f"{storage.shown(file.path)}:1: {quote(head.splitlines()[0])} is not utf-8 "
                    "text. Set encoding to the file's, such as utf-16-le."
                )
            # A first line may be longer than the head.
            while b"\n" not in head and b"\r" not in head[:-4] and len(head) < MAX_ROW_BYTES:
                if not (more := stream.read(len(head))):
                    break
                head += more
        text = head[skip:].decode(encoding, "replace")
        return TextForm(encoding, b"\r" if "\r" in text and "\n" not in text else b"\n", skip)


def line_blocks(partition: FilePartition, form: TextForm) -> Iterator[TextBlock]:
    """The lines that start within a partition."""
    start = line_start(partition.file, partition.start, form)
    stop = None if partition.stop is None else line_start(partition.file, partition.stop, form)
    return read_blocks(partition.file, form, start, stop, lambda data: data.rfind(form.newline) + 1)


def line_start(file: FileInfo, offset: int, form: TextForm) -> int:
    """The offset of the first line that starts at `offset` or later, or the file's size."""
    if offset <= form.skip:
        return form.skip
    with storage.open_read(file.path) as stream:
        position = stream.seek(offset - 1)
        while window := stream.read(HEAD_BYTES):
            if (found := window.find(form.newline)) >= 0:
                return position + found + 1
            position += len(window)
            if position - offset > MAX_ROW_BYTES:
                raise _too_long(file, _lines_before(file, offset, form.newline) + 1)
    return position


def read_blocks(
    file: FileInfo, form: TextForm, start: int, stop: int | None, whole_rows: Callable[[bytes], int]
) -> Iterator[TextBlock]:
    """Reads from one row's start to another's. The last block holds whatever is left.

    `whole_rows` is given text that begins with a row, and returns how many of its bytes are
    whole rows.
    """
    pending = b""
    with open_text(file, form, start, stop) as reader:
        while more := reader.read_more(len(pending)):
            pending += more
            if size := whole_rows(pending):
                rows, pending = pending[:size], pending[size:]
                yield reader.block(rows)
            reader.check_row_size(len(pending))
        if pending:
            yield reader.block(pending)


class TextReader:
    """Reads a range of a file as UTF-8, and numbers the lines of the blocks made of it."""

    def __init__(
        self, file: FileInfo, form: TextForm, stream: BinaryIO, start: int, stop: int | None
    ) -> None:
        self.ended = False
        self._file = file
        self._newline = form.newline
        self._stream = stream
        self._left = None if stop is None else stop - start
        utf8 = form.encoding == "utf-8"
        self._decoder = None if utf8 else codecs.getincrementaldecoder(form.encoding)(_UNDECODABLE)
        # Lines are counted as they pass only where going back for them would cost more.
        self._revisits = utf8 and stream.seekable() and file.size > BATCH_BYTES
        self._offset = start if self._revisits or start > form.skip else 0
        self._lines_after_offset = 0

    def read_some(self, size: int) -> bytes:
        data = self._stream.read(size if self._left is None else min(size, self._left))
        self.ended = len(data) < size
        if self._left is not None:
            self._left -= len(data)
        if self._decoder is None:
            return data
        return self._decoder.decode(data, final=self.ended).encode("utf-8", "surrogateescape")

    def read_more(self, pending: int, batch: int = BATCH_BYTES) -> bytes:
        """Reads a batch, or as much again as is pending, to keep the work on a long row linear."""
        size = max(batch, min(pending, MAX_ROW_BYTES // 4, MAX_ROW_BYTES + 1 - pending))
        return self.read_some(self._back_to_line_end(size) if self._revisits else size)

    def block(self, data: bytes) -> TextBlock:
        """Wraps the next rows as a block.

        Pass all the text that was read, in order, to count lines.
        """
        block = TextBlock(data, functools.cache(self._next_line()))
        if self._revisits:
            self._offset += len(data)
        else:
            self._lines_after_offset += _count_in(data, self._newline)
        return block

    def check_row_size(self, size: int) -> None:
        """Refuses the row that follows the blocks so far, if it has outgrown the limit."""
        if size > MAX_ROW_BYTES:
            raise _too_long(self._file, self._next_line()())

    def _next_line(self) -> Callable[[], int]:
        file, newline, offset = self._file, self._newline, self._offset
        counted = self._lines_after_offset
        return lambda: _lines_before(file, offset, newline) + counted + 1

    def _back_to_line_end(self, size: int) -> int:
        """A read that ends with a line is usually a whole block, which then needs no copy."""
        here, window = self._stream.tell(), min(HEAD_BYTES, size // 2)
        self._stream.seek(here + size - window)
        tail = self._stream.read(window)
        self._stream.seek(here)
        found = tail.rfind(self._newline)
        return size if found < 0 or len(tail) < window else size - window + found + 1


@contextlib.contextmanager
def open_text(file: FileInfo, form: TextForm, start: int, stop: int | None) -> Iterator[TextReader]:
    with open_decompressed(file.path) as raw:
        if raw.seekable():
            raw.seek(start)
        else:
            raw.read(start)
        yield TextReader(file, form, raw, start, stop)


def _count_in(data: bytes, newline: bytes) -> int:
    # Several times as fast as `bytes.count`, and other threads run meanwhile.
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == newline[0]))


def _lines_before(file: FileInfo, offset: int, newline: bytes) -> int:
    return sum(
        _count(file, start, min(BATCH_BYTES, offset - start), newline)
        for start in range(0, offset, BATCH_BYTES)
    )


@functools.lru_cache(maxsize=1 << 18)
def _count(file: FileInfo, start: int, size: int, newline: bytes) -> int:
    """Cached, so that bad rows all through a file cost one more read of it and not one each."""
    with storage.open_read(file.path) as stream:
        stream.seek(start)
        return _count_in(stream.read(size), newline)


def _too_long(file: FileInfo, line: int) -> DataError:
    return DataError(
        f"{storage.shown(file.path)}:{line}: this row is longer than the limit of "
        f"{format_size(MAX_ROW_BYTES)}. Look for a quote that is never closed, and check that the "
        "file is in this source's format."
    )


@dataclass(frozen=True)
class TextRows:
    texts: pa.LargeBinaryArray
    """Each row with the white space that follows it, so that together they are the block."""
    locate: Callable[[int], Origin]


def line_offsets(data: bytes, newline: bytes) -> Ints:
    """Where each line starts, and where the last one ends."""
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == newline[0]) + 1
    unended = [] if data.endswith(newline) else [len(data)]
    return np.concatenate([[0], ends, np.array(unended, np.int64)])


def lines_of(block: TextBlock, newline: bytes, path: str) -> TextRows:
    texts = pack_bytes(block.data, line_offsets(block.data, newline))

    def locate(row: int) -> Origin:
        text = texts[row].as_py().removesuffix(b"\n").removesuffix(b"\r")
        return Origin(path, line=block.first_line() + row, text=text)

    return TextRows(texts, locate)


def undecodable(value: bytes, encoding: str, column: str | None = None) -> Fault:
    advice = "Set encoding to the file's, such as cp1252 or cp1250"
    return Fault(f"{quote(value)} is not {encoding} text", column, advice)
