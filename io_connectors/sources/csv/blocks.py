"""Reads a range of a file as blocks of whole rows, and guesses where a range's first row starts.

Neighbouring partitions make the same guess, and the earlier one checks it by ending there. The
first partition starts at a true row, so if every check passes then every guess was right.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from shardmill import storage
from shardmill.chunks import Counts
from shardmill.io_connectors.files.lines import HEAD_BYTES, TextBlock, line_start, open_text
from shardmill.io_connectors.sources.csv import footers
from shardmill.io_connectors.sources.csv.dialect import Dialect, RawRow, whole_lines, with_line_end
from shardmill.io_connectors.sources.csv.layout import CsvLayout
from shardmill.limits import batch_bytes
from shardmill.storage import FileInfo

_WINDOWS = (HEAD_BYTES, 16 * HEAD_BYTES, 256 * HEAD_BYTES)
_ROWS_COMPARED = 8


class WrongBoundary(Exception):
    """A partition's guessed start or end lies inside a row."""


class RowBlock(NamedTuple):
    block: TextBlock
    sound: bool
    """False if a row may have broken quotes."""
    passed_over: tuple[Counts, ...] = ()
    """Counts of the title lines above these rows and the footer lines below them."""


def row_blocks(
    layout: CsvLayout, start: int, stop: int | None, first_size: int | None = None
) -> Iterator[RowBlock]:
    """Reads from one row's start to another's, or to the end of the file.

    `first_size` keeps the first block small, for a caller that may want no more.
    """
    head = layout.head_size if start == layout.form.skip else 0
    pending, batch = b"", batch_bytes(len(layout.names))
    passed_over = _counted({"lines above a header": layout.titles if head else 0})
    with open_text(layout.file, layout.form, start, stop) as reader:
        while not reader.ended:
            reader.check_row_size(len(pending))
            pending += (
                reader.read_some(first_size)
                if first_size
                else reader.read_more(len(pending), batch)
            )
            first_size = None
            if head:
                above, pending = pending[:head], pending[head:]
                head -= len(reader.block(above).data)
            if reader.ended:
                break
            limit = whole_lines(pending)
            limit = footers.held_back(pending, limit, layout) if stop is None else limit
            size, sound = layout.dialect.whole_rows(pending, limit)
            if size:
                rows, pending = pending[:size], pending[size:]
                yield RowBlock(reader.block(rows), sound, passed_over)
                passed_over = ()
    pending = with_line_end(pending)
    if stop is None:
        footer = footers.footer_start(pending, layout)
        if layout.options.rows_per_file is None:
            footers.refuse_doubtful_footer(pending, footer, layout)
        end = footers.end_of_table(pending, footer, layout)
        passed_over += _counted(footers.count_lines(pending[end:], layout))
        pending = pending[:end]
    size, sound = layout.dialect.whole_rows(pending, len(pending))
    if stop is not None and size < len(pending):
        raise WrongBoundary
    if stop is None and layout.options.rows_per_file is None:
        footers.refuse_total(pending, layout)
    if pending or passed_over:
        yield RowBlock(reader.block(pending), sound and size == len(pending), passed_over)


def _counted(lines: dict[str, int]) -> tuple[Counts, ...]:
    some = {f"{what} left out": count for what, count in lines.items() if count}
    return (Counts(notes={"csv": some}),) if some else ()


def prove_row_start(layout: CsvLayout, offset: int) -> None:
    """Raises `WrongBoundary` unless a read from the top of the file has a row start here."""
    proven = _proven_starts(layout.file, layout.dialect, layout.head_size)
    start = max((known for known in list(proven) if known <= offset), default=layout.form.skip)
    if start < offset:
        for _ in row_blocks(layout, start, offset):
            pass
        proven.add(offset)


@functools.lru_cache(maxsize=64)
def _proven_starts(file: FileInfo, dialect: Dialect, head_size: int) -> set[int]:
    """The row starts verified so far.

    Caching them limits verification to one more read of a file.
    """
    return set()


def guess_row_start(layout: CsvLayout, offset: int | None) -> int:
    """Guesses where the first row from `offset` on starts. It never splits a header or a footer."""
    file, form = layout.file, layout.form
    if offset is None:
        return file.size
    if offset <= form.skip + layout.head_size:
        return form.skip
    start = line_start(file, offset, form)
    start += _distance_to_row(layout, start)
    return file.size if _may_be_in_footer(layout, start) else start


def _window(layout: CsvLayout, start: int, size: int) -> bytes:
    with storage.open_read(layout.file.path) as stream:
        stream.seek(start)
        text = stream.read(size)
    return with_line_end(text) if len(text) < size else text[: whole_lines(text)]


def _may_be_in_footer(layout: CsvLayout, start: int) -> bool:
    reach, size = footers.footer_reach(layout), HEAD_BYTES
    while footers.count_filled_lines(_window(layout, start, size), layout, reach + 1) <= reach:
        if start + size > layout.file.size:
            return True
        if size >= _WINDOWS[-1]:
            return bool(layout.options.skip_footer)
        size *= 16
    return False


def _distance_to_row(layout: CsvLayout, start: int) -> int:
    """The distance from a line start to a row start, by parsing as inside quotes and as outside."""
    dialect = layout.dialect
    if not dialect.quote:
        return 0
    for size in _WINDOWS:
        text = _window(layout, start, size)
        rest_of_row = next(dialect.records(dialect.quote + text), None)
        if rest_of_row and rest_of_row.fields:
            distance = rest_of_row.next - 1
            return distance if _is_inside_quotes(layout, text, distance) else 0
        if start + size > layout.file.size or (text and not _count_malformed(layout, text)):
            break
    return 0


def _is_inside_quotes(layout: CsvLayout, text: bytes, distance: int) -> bool:
    """Whether the text starts inside a quoted field, whose row would then end at `distance`."""
    records = layout.dialect.records(text)
    if next(record.next for record in records if record.next >= distance) == distance:
        return True
    return _count_malformed(layout, text[distance:]) < _count_malformed(layout, text)


def _count_malformed(layout: CsvLayout, text: bytes) -> int:
    """Counts malformed rows. One that the window cuts short counts alike for both parses."""
    records = (record for record in layout.dialect.records(text) if record.stop > record.start)
    return sum(
        _is_malformed(layout, record) for record in itertools.islice(records, _ROWS_COMPARED)
    )


def _is_malformed(layout: CsvLayout, record: RawRow) -> bool:
    dialect = layout.dialect
    if not 0 <= len(record.fields) - len(layout.names) <= layout.spare:
        return True
    return any(dialect.quote in field and not dialect.is_quoted(field) for field in record.fields)
