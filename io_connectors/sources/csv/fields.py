"""Splits a block of rows into columns of text, and sets aside the rows that have no such shape.

A kernel takes the blocks in which every row is plain. The others are split by the grammar in
`dialect`, which can say what is wrong with a row.
"""

import codecs
import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import kernels
from shardmill.arrow.conversion import convert
from shardmill.chunks import Chunk, Counts, Fault, Origin, Reject
from shardmill.errors import DataError, quote
from shardmill.io_connectors.files.lines import TextBlock, undecodable
from shardmill.io_connectors.sources.csv.blocks import RowBlock, row_blocks
from shardmill.io_connectors.sources.csv.dialect import RawRow, swallows_rows
from shardmill.io_connectors.sources.csv.layout import CsvLayout, plural
from shardmill.limits import MAX_COLUMNS

# Bounds the Python objects that are alive at once.
_FIELDS_AT_A_TIME = 1 << 18
_BLANK_LINES = (b"\n\n", b"\n\r", b"\r\r")
_QUOTE_ADVICE = "Set quote: none if quotes are ordinary text"


def split_fields(rows: RowBlock, layout: CsvLayout, names: Sequence[str]) -> Iterator[Chunk]:
    """Gives the named columns as binary. With no names it gives the first, to count rows by."""
    positions = {name: position for position, name in enumerate(layout.names)}
    wanted = {name: positions[name] for name in names or layout.names[:1]}
    block = rows.block
    if rows.sound and (batch := _split_by_kernel(block.data, layout, wanted)) is not None:
        yield Chunk(batch, _Locator(block, layout), (), rows.passed_over)
        return
    empty: list[RawRow] = []
    records = _numbered_records(block, layout, empty.append)
    step = max(_FIELDS_AT_A_TIME // (len(layout.names) + 4), 1)
    passed_over = rows.passed_over
    while (some := list(itertools.islice(records, step))) or empty or passed_over:
        if empty:
            passed_over += (Counts(read=len(empty), filtered={"empty": len(empty)}),)
        yield replace(_split_exactly(block, some, layout, wanted), passed_over=passed_over)
        passed_over = ()
        empty.clear()


def first_rows(rows: RowBlock, layout: CsvLayout, most: int) -> tuple[RowBlock, int]:
    """Cuts a block after at most so many rows, good or bad, and says how many it kept."""
    count = size = 0
    for _, record in itertools.islice(_numbered_records(rows.block, layout), most):
        count, size = count + 1, record.next
    return rows._replace(block=replace(rows.block, data=rows.block.data[:size])), count


def _split_by_kernel(
    data: bytes, layout: CsvLayout, wanted: dict[str, int]
) -> pa.RecordBatch | None:
    dialect, width = layout.dialect, len(layout.names)
    if not _suits_kernel(data, layout):
        return None
    spare = range(width, width + layout.spare)
    marks, positions = (dialect.delimiter, dialect.quote), [*wanted.values(), *spare]
    if (columns := kernels.delimited.split(data, *marks, spare.stop, positions)) is None:
        return None
    if dialect.trim:
        columns = [_trimmed(column, dialect.spaces) for column in columns]
    batch = pa.record_batch(columns[: len(wanted)], list(wanted))
    suspect = (
        any(column.null_count < len(column) for column in columns[len(wanted) :])
        or _may_hold_empty_row(data, layout, batch)
        or (width == 1 and _may_hold_blank_line(data, layout, batch))
        or _may_repeat_header(layout, batch, next(iter(wanted.values())))
        or _may_swallow_rows(data, layout, batch)
    )
    return None if suspect else batch


def _suits_kernel(data: bytes, layout: CsvLayout) -> bool:
    dialect = layout.dialect
    return not (
        dialect.has_escape(data)
        # The kernel does not say which values were quoted, and those keep their spaces.
        or (dialect.trim and dialect.has_quote(data))
        or (layout.options.keep_empty_rows and len(layout.names) == 1)
    )


def _trimmed(column: pa.Array, spaces: bytes) -> pa.Array:
    trimmed = pc.ascii_trim(column.view(pa.string()), spaces.decode()).view(pa.binary())
    return pc.if_else(pc.equal(trimmed, b""), None, trimmed)


def _may_hold_empty_row(data: bytes, layout: CsvLayout, batch: pa.RecordBatch) -> bool:
    if layout.options.keep_empty_rows or not all(column.null_count for column in batch.columns):
        return False
    if not functools.reduce(pc.and_, map(pc.is_null, batch.columns)).true_count:
        return False
    blank = rb"[%b \t]+[\r\n]" % re.escape(layout.dialect.delimiter)
    starts = [newline for newline in (b"\n", b"\r") if newline in data]
    return bool(re.match(blank, data)) or any(re.search(start + blank, data) for start in starts)


def _may_hold_blank_line(data: bytes, layout: CsvLayout, batch: pa.RecordBatch) -> bool:
    lines = np.count_nonzero(np.frombuffer(data, np.uint8) == layout.form.newline[0])
    if lines == batch.num_rows:
        return False
    return data.startswith((b"\n", b"\r")) or any(gap in data for gap in _BLANK_LINES)


def _may_repeat_header(layout: CsvLayout, batch: pa.RecordBatch, position: int) -> bool:
    if not _watches_for_header(layout):
        return False
    name = layout.header[position]
    column = batch.column(0)
    if not name:
        return bool(column.null_count)
    texts = [name] if position or not layout.form.skip else [name, codecs.BOM_UTF8 + name]
    return any(pc.equal(column, each).true_count for each in texts)


def _watches_for_header(layout: CsvLayout) -> bool:
    return layout.options.header is None and len(layout.header) >= len(layout.names) > 1


def _may_swallow_rows(data: bytes, layout: CsvLayout, batch: pa.RecordBatch) -> bool:
    if not (layout.doubts_quotes and layout.dialect.has_quote(data)):
        return False
    tabs = np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\t"))
    return bool(tabs != batch.num_rows * (len(layout.names) + layout.spare - 1))


def _numbered_records(
    block: TextBlock, layout: CsvLayout, on_empty_row: Callable[[RawRow], None] | None = None
) -> Iterator[tuple[int, RawRow]]:
    """The rows that count, each with the number of lines above it in the block."""
    data, newline = block.data, layout.form.newline
    lines = counted = 0
    for record in layout.dialect.records(data):
        fields = record.fields
        if fields and not fields[0].strip() and _is_passed_over(fields, layout):
            # A blank line is a row only where one field makes a row.
            if on_empty_row and (len(fields) > 1 or len(layout.names) == 1):
                on_empty_row(record)
            continue
        lines += data.count(newline, counted, record.start)
        counted = record.start
        yield lines, record


def _is_passed_over(fields: list[bytes], layout: CsvLayout) -> bool:
    dialect = layout.dialect
    if not _has_width(fields, layout):
        return not any(field.strip(dialect.spaces) for field in fields)
    return not layout.options.keep_empty_rows and all(dialect.value(f) is None for f in fields)


def _has_width(fields: list[bytes], layout: CsvLayout) -> bool:
    return 0 <= len(fields) - len(layout.names) <= layout.spare


def _split_exactly(
    block: TextBlock, records: list[tuple[int, RawRow]], layout: CsvLayout, wanted: dict[str, int]
) -> Chunk:
    good, rejects, places = [], [], []
    suspect = _may_be_bad(layout)
    for lines, record in records:
        if suspect(record.fields) and (fault := _fault_of(block.data, record, layout)):
            rejects.append(Reject(_origin(block, layout, lines, record.start, record.stop), fault))
        else:
            good.append(record.fields)
            places.append((lines, record.start, record.stop))
    columns = [_values([row[at] for row in good], layout) for at in wanted.values()]
    table = np.array(places, np.int64)
    return Chunk(
        pa.record_batch(columns, list(wanted)),
        lambda row: _origin(block, layout, *table[row].tolist()),
        rejects,
    )


def _may_be_bad(layout: CsvLayout) -> Callable[[list[bytes]], bool]:
    """A quick filter that flags every bad row and few good ones."""
    width, tabs = len(layout.names), layout.doubts_quotes
    last_name = layout.header[width - 1] if _watches_for_header(layout) else None
    return lambda fields: (
        len(fields) != width or tabs or (last_name is not None and last_name in fields[-1])
    )


def _values(fields: list[bytes], layout: CsvLayout) -> pa.Array:
    dialect, joined = layout.dialect, b"".join(fields)
    if dialect.has_quote(joined) or dialect.has_escape(joined):
        return pa.array(list(map(dialect.value, fields)), pa.binary())
    return _trimmed(pa.array(fields, pa.binary()), dialect.spaces if dialect.trim else b"")


def _fault_of(data: bytes, record: RawRow, layout: CsvLayout) -> Fault | None:
    fields, width = record.fields, len(layout.names)
    if not fields:
        escaped = b"\\" + layout.dialect.quote in data[record.start : record.stop]
        advice = "Set escape: '\\' if backslashes escape quotes" if escaped else _QUOTE_ADVICE
        return Fault("a quote opens a field and does not close at its end", advice=advice)
    if len(fields) != width and (
        not _has_width(fields, layout) or b"".join(fields[width:]).strip()
    ):
        found = plural(len(fields), "field") if len(fields) <= MAX_COLUMNS else "too many fields"
        reason = f"the row has {found}, and the file has {plural(width, 'column')}"
        return Fault(reason, advice=_width_advice(data[record.start : record.stop], layout))
    if layout.doubts_quotes and swallows_rows(data, record):
        return Fault("quotes join lines that each look like a row", advice=_QUOTE_ADVICE)
    if _watches_for_header(layout) and _repeats_header(record, layout):
        return Fault("the row repeats the header", advice="Set header: true if it is data")
    return None


def _repeats_header(record: RawRow, layout: CsvLayout) -> bool:
    width = len(layout.names)
    if layout.header[width - 1] not in record.fields[width - 1]:
        return False
    values = [layout.dialect.value(field) or b"" for field in record.fields[:width]]
    # Files that were joined end to end have a byte order mark before each header.
    values[0] = values[0].removeprefix(codecs.BOM_UTF8)
    return values == list(layout.header[:width])


def _width_advice(row: bytes, layout: CsvLayout) -> str:
    delimiter = layout.dialect.delimiter
    if b"\\" + delimiter in row and not layout.dialect.escape:
        return "Set escape: '\\' if backslashes escape delimiters"
    if delimiter + b' "' in row and not layout.dialect.trim:
        return "Set trim: true if spaces come before quotes"
    if delimiter not in row:
        return "Set skip_rows or skip_footer if it is a title or a footnote"
    return (
        "Check delimiter and names" if layout.options.names else "Check its delimiters and quotes"
    )


def _origin(block: TextBlock, layout: CsvLayout, lines: int, start: int, stop: int) -> Origin:
    return Origin(layout.file.path, block.first_line() + lines, text=block.data[start:stop])


class _Locator:
    """Finds the rows of a block that the kernel split, by splitting it again when first asked."""

    def __init__(self, block: TextBlock, layout: CsvLayout) -> None:
        self._block = block
        self._layout = layout

    @functools.cached_property
    def _places(self) -> list[tuple[int, int, int]]:
        records = _numbered_records(self._block, self._layout)
        return [(lines, record.start, record.stop) for lines, record in records]

    def __call__(self, row: int) -> Origin:
        return _origin(self._block, self._layout, *self._places[row])


def text_chunks(
    layout: CsvLayout,
    names: Sequence[str],
    span: tuple[int, int | None] | None = None,
    undecoded: frozenset[str] = frozenset(),
    first_size: int | None = None,
) -> Iterator[Chunk]:
    """Reads the named columns of a span of bytes, or of the whole file."""
    blocks = row_blocks(layout, *(span or (layout.form.skip, None)), first_size)
    if layout.options.rows_per_file is not None:
        blocks = _limited(blocks, layout, layout.options.rows_per_file)
    for rows in blocks:
        for chunk in split_fields(rows, layout, names) if layout.names else ():
            yield decoded(chunk, layout, undecoded if names else frozenset(layout.names))


def refuse_repeated_names(layout: CsvLayout, used: Sequence[str]) -> None:
    counts = Counter(layout.names)
    if repeated := [name for name in used if counts[name] > 1]:
        raise DataError(
            f"{layout.sample.path}: the header has {counts[repeated[0]]} columns called "
            f"{quote(repeated[0])}. Give each a name under names, and set header: true."
        )


def _limited(blocks: Iterator[RowBlock], layout: CsvLayout, wanted: int) -> Iterator[RowBlock]:
    left = wanted
    for rows in blocks:
        rows, count = first_rows(rows, layout, left)
        if count:
            yield rows
        if not (left := left - count):
            return
    raise DataError(
        f"{layout.sample.path}: the file has {plural(wanted - left, 'row')}, and rows_per_file "
        f"is {wanted:,}. Lower it, or leave this file out."
    )


def decoded(chunk: Chunk, layout: CsvLayout, undecoded: frozenset[str]) -> Chunk:
    faults: dict[int, Fault] = {}
    names, columns = chunk.batch.schema.names, []
    for name, column in zip(names, chunk.batch.columns, strict=True):
        if name not in undecoded:
            column = _as_text(name, column, layout, faults)
        if layout.options.null_values:
            texts = pa.array(layout.options.null_values, column.type)
            column = pc.if_else(pc.is_in(column, texts), None, column)
        columns.append(column)
    return replace(chunk, batch=pa.record_batch(columns, names)).reject(faults)


def _as_text(name: str, column: pa.Array, layout: CsvLayout, faults: dict[int, Fault]) -> pa.Array:
    data = column.buffers()[2]
    # One pass over the buffer is much faster than a check of each short value.
    if data is None or np.frombuffer(data, np.uint8).max(initial=0) < 0x80:
        return column.view(pa.string())
    text, lost = convert(column, pa.string())
    for row in np.flatnonzero(lost).tolist():
        faults.setdefault(row, undecodable(column[row].as_py(), layout.form.encoding, name))
    return text
