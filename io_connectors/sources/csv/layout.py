"""Detects one file's layout: its encoding, its dialect, its titles, its header and its columns."""

import codecs
import contextlib
import functools
import re
from collections import Counter
from dataclasses import dataclass, replace

from shardmill import storage
from shardmill.arrow.types import NULL_WORDS
from shardmill.errors import DataError, quote
from shardmill.io_connectors.files.lines import HEAD_BYTES, TextForm, open_text
from shardmill.io_connectors.source import OptionNeeded
from shardmill.io_connectors.sources.csv.dialect import (
    LINE,
    Dialect,
    RawRow,
    TextSample,
    detect_dialect,
    usual_width,
    whole_lines,
    with_line_end,
)
from shardmill.io_connectors.sources.csv.options import CsvOptions
from shardmill.limits import BATCH_BYTES, MAX_COLUMNS
from shardmill.storage import FileInfo

_ROWS_WANTED = 8
_EXCEL_DELIMITER_LINE = re.compile(rb'"?sep=([,;|\t:^~ ])"?[,;\t]*(?:\r\n|\n|\r)')
_OTHER_FORMATS = {
    rb"PK\x03\x04": "a zip file or an Excel workbook. Unpack it, or use the excel source",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Use the excel source",
    rb"PAR1[\x00-\x1f]": "Parquet. Use the parquet source",
    rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:': "JSON. Use the json or jsonl source",
    rb"(?i)\s*<(!doctype html|html|\?xml)": "a web page or XML. Check where it came from",
}

_MOST_TITLES = 50
_ROWS_BELOW_HEADER = 20
_ROWS_SEARCHED = 1000
_SENTENCE = re.compile(rb" (?:[^ ]++ ++){3}[^ ]| [^ ]*[.!?]$")
FIGURE = re.compile(rb"[-+]?\.?\d[\d.,:/ T-]*(?:[eE][-+]?\d+)?Z?")
_YEAR_OR_DATE = re.compile(rb"(1[89]|2[01])\d\d([-/.]\d\d?){0,2}|\d\d?[-/.]\d\d?[-/.]\d{2,4}")


@dataclass(frozen=True)
class CsvLayout:
    file: FileInfo
    options: CsvOptions
    form: TextForm
    dialect: Dialect
    sample: TextSample
    names: tuple[str, ...] = ()
    """Empty for a file that has no rows and no header."""
    spare: int = 0
    """How many empty fields may follow the named ones."""
    header: tuple[bytes, ...] = ()
    head_size: int = 0
    """The bytes of UTF-8 that lie above the first row of data."""
    titles: int = 0
    """The lines above the header that were skipped without being told."""

    @property
    def doubts_quotes(self) -> bool:
        return self.options.quote is None and self.dialect.delimiter == b"\t"

    @property
    def notes(self) -> list[str]:
        options, dialect = self.options, self.dialect
        found = {
            f"delimiter {quote(dialect.delimiter)}": options.delimiter is None,
            "quotes are ordinary text": options.quote is None and not dialect.quote,
            "backslash escapes": options.escape is None and dialect.escape,
            "spaces around fields": options.trim is None and dialect.trim,
            f"{plural(self.titles, 'line')} above the header": self.titles,
            "a header that repeats names": options.names and self.header and not options.header,
            "trailing delimiter": self.spare,
        }
        return self.form.notes + [note for note, applies in found.items() if applies]


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@functools.lru_cache(maxsize=8)
def shared_layout(file: FileInfo, options: CsvOptions) -> CsvLayout:
    """`detect_layout`, cached for the partitions of a large file."""
    return detect_layout(file, options)


def detect_layout(file: FileInfo, options: CsvOptions) -> CsvLayout:
    form = options.form_of(file)
    sample, skipped = _read_sample(file, form, options.skip_rows or 0)
    _refuse_other_formats(sample)
    delimiter = options.delimiter
    if line := _EXCEL_DELIMITER_LINE.match(sample.text):
        delimiter, skipped = delimiter or line[1].decode(), skipped + line.end()
        sample = replace(sample, text=sample.text[line.end() :], lines_above=sample.lines_above + 1)
    dialect = detect_dialect(sample, options, delimiter)
    layout = CsvLayout(file, options, form, dialect, sample, options.names or (), head_size=skipped)
    rows = sample.rows(dialect)
    if not (rows or sample.complete or layout.names):
        raise DataError(f"{sample.path}: no header among the first lines. Set skip_rows.")
    if not rows:
        return layout
    if _has_header(layout, rows[0]):
        layout, rows = _take_header(layout, rows)
    elif options.header is None:
        refuse_header_as_data(sample, rows, dialect, options.null_values)
    return _name_columns(layout, rows)


def _read_sample(file: FileInfo, form: TextForm, skip_rows: int) -> tuple[TextSample, int]:
    """Reads the first lines. Also returns the size of those that `skip_rows` skipped."""
    text, skipped, to_skip = b"", 0, skip_rows
    with open_text(file, form, form.skip, None) as reader:
        while not reader.ended and (to_skip or not _is_enough(text)):
            reader.check_row_size(len(text))
            long = len(text) >= BATCH_BYTES
            text += (
                reader.read_more(len(text)) if long else reader.read_some(HEAD_BYTES + len(text))
            )
            text = with_line_end(text) if reader.ended else text
            start, limit = 0, len(text) if reader.ended else whole_lines(text)
            while to_skip and (line := LINE.match(text, start, limit)):
                start, to_skip = line.end(), to_skip - 1
            if not to_skip and not text[start:limit].strip() and limit - start > HEAD_BYTES:
                start = limit
            reader.block(text[:start])
            text, skipped = text[start:], skipped + start
    text = text if reader.ended else text[: whole_lines(text)]
    return TextSample(storage.shown(file.path), text, skip_rows, reader.ended), skipped


def _is_enough(text: bytes) -> bool:
    if len(text) >= BATCH_BYTES:
        return whole_lines(text) > 0
    outside_quotes = b"x".join(text.split(b'"')[::2])
    return sum(map(bool, outside_quotes.splitlines())) > _ROWS_WANTED


def _refuse_other_formats(sample: TextSample) -> None:
    for signature, description in _OTHER_FORMATS.items():
        if re.match(signature, sample.text[:1024]):
            raise DataError(f"{sample.path}: this is not CSV, and looks like {description}.")


def _has_header(layout: CsvLayout, first: RawRow) -> bool:
    options = layout.options
    if options.header is not None or options.names is None:
        return options.header is not False
    return cells(first, layout.dialect) == [name.encode() for name in options.names]


def _take_header(layout: CsvLayout, rows: list[RawRow]) -> tuple[CsvLayout, list[RawRow]]:
    """Adds the header to the layout. Also returns the rows below it."""
    sample, dialect, options = layout.sample, layout.dialect, layout.options
    if options.skip_rows is None and (count := count_titles(sample, rows, dialect)):
        rows = rows[count:]
        layout = replace(layout, titles=sample.lines_before(rows[0]))
    if not rows[0].fields:
        raise DataError(
            f"{sample.place(rows[0])}: a quote in the header does not close at the end of its "
            "field. Set quote: none if quotes are ordinary text, or check delimiter."
        )
    _check_width(sample, rows[0])
    if options.header is None and options.names is None:
        refuse_data_as_header(sample, rows, dialect)
        refuse_second_header(sample, rows, dialect, options.null_values)
    header = tuple(cells(rows[0], dialect))
    return replace(layout, header=header, head_size=layout.head_size + rows[0].next), rows[1:]


def _check_width(sample: TextSample, row: RawRow) -> None:
    if len(row.fields) > MAX_COLUMNS:
        raise DataError(
            f"{sample.place(row)}: this row has more than the limit of {MAX_COLUMNS:,} columns. "
            "Check delimiter, or keep such wide data in tensor files."
        )


def _name_columns(layout: CsvLayout, rows: list[RawRow]) -> CsvLayout:
    widths = Counter(len(row.fields) for row in rows if row.fields)
    usual = widths.most_common(1)[0][0] if widths else len(layout.header)
    typical = [row for row in rows if len(row.fields) == usual]
    names = layout.names or tuple(_decoded_name(cell, layout) for cell in layout.header)
    if not names and typical:
        _check_width(layout.sample, typical[0])
    names = names or ("",) * max(usual, 1)
    width = len(names)
    while width > 1 and not names[width - 1] and _empty_from(width - 1, typical):
        width -= 1
    # One row with a delimiter too many is a bad row, and not the file's usual width.
    is_usual = usual > width and len(typical) > len(rows) / 2 and _empty_from(width, typical)
    spare = (usual if is_usual else len(names)) - width
    names = tuple(name or f"column_{index + 1}" for index, name in enumerate(names[:width]))
    return replace(layout, names=names, spare=spare)


def _empty_from(index: int, rows: list[RawRow]) -> bool:
    return not any(field.strip() for row in rows for field in row.fields[index:])


def _decoded_name(cell: bytes, layout: CsvLayout) -> str:
    with contextlib.suppress(UnicodeDecodeError):
        if "\0" not in (name := cell.decode()):
            return name.lstrip("\ufeff").strip()
    line = (layout.titles or layout.sample.lines_above) + 1
    raise DataError(
        f"{layout.sample.path}:{line}: the header holds {quote(cell)}, which is not "
        f"{layout.form.encoding} text. Set encoding, or check that this is a CSV file."
    )


def cells(record: RawRow, dialect: Dialect) -> list[bytes]:
    return [(dialect.value(field) or b"").strip() for field in record.fields]


def count_titles(sample: TextSample, rows: list[RawRow], dialect: Dialect) -> int:
    """How many of the rows lie above the header: comments, and rows that are half empty."""
    width = usual_width(rows)
    table = [cells(row, dialect) for row in rows[:1]]
    if width == 1 or (len(table[0]) == width and all(table[0])):
        return 0
    table = [cells(row, dialect) for row in rows[: _MOST_TITLES + _ROWS_BELOW_HEADER]]
    fullest = max((_filled(row) for row in table if len(row) == width), default=0)
    count = next((at for at, row in enumerate(table) if not _is_title(row, width, fullest)), 0)
    if not count or count > _MOST_TITLES or len(table[count]) != width:
        return 0
    header, body = table[count], table[count + 1 :]
    if _names_figures(header, body):
        return count
    if _is_series(header) or not any(FIGURE.fullmatch(cell) for cell in header):
        gap = sample.text[rows[count - 1].next : rows[count].start]
        if LINE.match(gap) or b"".join(table[count - 1]).startswith((b"#", b"```")):
            return count
        if len(table[0]) == width and _filled(table[0]) == 1 and table[0][0] and all(header):
            return count
    if len(table[0]) < width and body and all(len(row) == width for row in body):
        raise OptionNeeded(
            f"{sample.place(rows[0])}: this line has fewer fields than those below it. If it is a "
            f"title, set skip_rows: {sample.lines_before(rows[count])}. If it is the header, set "
            "delimiter to a character that the values do not hold.",
            {"skip_rows": sample.lines_before(rows[count])},
        )
    return 0


def refuse_data_as_header(sample: TextSample, rows: list[RawRow], dialect: Dialect) -> None:
    """Asks for an option if the first row looks like data, which as a header would be lost."""
    header = cells(rows[0], dialect)
    figure = next((cell for cell in header if FIGURE.fullmatch(cell)), None)
    value = figure or _recurring(sample, rows[0], dialect) or _sentence(rows, dialect)
    if not value or _is_series(header):
        return
    if not _names_figures(header, [cells(row, dialect) for row in rows[1:_ROWS_BELOW_HEADER]]):
        raise OptionNeeded(
            f"{sample.place(rows[0])}: the first row holds {quote(value)} and looks like "
            "data. Give the columns' names under names, or set header: true if it is the header.",
            {"header": False},
        )


def refuse_header_as_data(
    sample: TextSample, rows: list[RawRow], dialect: Dialect, null_values: tuple[str, ...]
) -> None:
    """Asks for an option if the first row looks like a header, which would make numbers text."""
    first = cells(rows[0], dialect)
    if len(rows) <= 3 or not all(first) or any(map(FIGURE.fullmatch, first)):
        return
    words = _words_above_figures(first, rows[1:], dialect)
    if not all(_is_null(word) or word in null_values for word in words):
        raise OptionNeeded(
            f"{sample.place(rows[0])}: this row has words above columns of numbers, like a header. "
            "Set header: true to replace it by names, or header: false if it is data.",
            {"header": True},
        )


def _words_above_figures(row: list[bytes], below: list[RawRow], dialect: Dialect) -> list[str]:
    body = [cells(each, dialect) for each in below[:_ROWS_BELOW_HEADER]]
    return [
        cell.decode(errors="replace")
        for cell, *column in zip(row, *body, strict=False)
        if cell and all(map(FIGURE.fullmatch, column))
    ]


def _recurring(sample: TextSample, first: RawRow, dialect: Dialect) -> bytes | None:
    """A value of the first row that its column holds again, outside repeats of the whole row."""
    header = cells(first, dialect)
    # Cutting at every mark is much faster than parsing, and clears nearly every header.
    marks = dialect.delimiter + dialect.quote + b"\r" + dialect.spaces * dialect.trim
    cuts = bytes.maketrans(marks, b"\n" * len(marks))
    pieces = set(sample.text[first.next :].translate(cuts).split(b"\n"))
    if not any(name and pieces.issuperset(name.translate(cuts).split(b"\n")) for name in header):
        return None
    below = (row for row in sample.rows(dialect, _ROWS_SEARCHED) if row.start > first.start)
    marked = [codecs.BOM_UTF8 + header[0], *header[1:]]
    body = [row for row in (cells(row, dialect) for row in below) if row not in (header, marked)]
    found = None
    for name, *column in zip(
        header, *(row for row in body if len(row) >= len(header)), strict=False
    ):
        counts = Counter(column)
        if name and name in counts:
            found = found or name
        elif name and len(column) >= _ROWS_BELOW_HEADER and min(counts.values()) > 1:
            # A row of data would hold one of these few classes, so `word` above words is chance.
            return None
    return found


def _sentence(rows: list[RawRow], dialect: Dialect) -> bytes | None:
    """The first of a row of sentences, such as a question and its answer, above more of them."""
    prose = (all(map(_SENTENCE.search, cells(row, dialect))) for row in rows)
    return cells(rows[0], dialect)[0] if next(prose) and sum(prose) >= len(rows) / 2 else None


def refuse_second_header(
    sample: TextSample, rows: list[RawRow], dialect: Dialect, null_values: tuple[str, ...]
) -> None:
    """Asks for an option if the second row holds units or names, which would make numbers text."""
    second = cells(rows[1], dialect) if len(rows) > 3 else []
    if not second or any(FIGURE.fullmatch(cell) for cell in second):
        return
    words = _words_above_figures(second, rows[2:], dialect)
    # One word may be a stray value, unless the row holds nothing else.
    is_all_words = len(words) == _filled(second) < len(second)
    if (len(words) > 1 or is_all_words) and not all(
        _is_null(word) or word in null_values for word in words
    ):
        raise OptionNeeded(
            f"{sample.place(rows[1])}: this row has words above columns of numbers, like a second "
            "header. If so, give names and set skip_rows to pass both. If it is data, set "
            "header: true.",
            {"header": True},
        )


def _is_null(word: str) -> bool:
    return word.lower() in (*NULL_WORDS, "nan")


def _filled(row: list[bytes]) -> int:
    return sum(map(bool, row))


def _is_title(row: list[bytes], width: int, fullest: int) -> bool:
    comment = len(row) != width and b"".join(row).startswith(b"#")
    return comment or _filled(row) <= fullest / 2


def _names_figures(header: list[bytes], body: list[list[bytes]]) -> bool:
    """Whether a word stands above a column of numbers or dates, as only a header's would."""
    body = [row for row in body if len(row) >= len(header)]
    for index, name in enumerate(header):
        values = [row[index] for row in body if row[index]]
        figures = sum(bool(FIGURE.fullmatch(value)) for value in values)
        is_word = not (_is_null(name.decode(errors="replace")) or FIGURE.fullmatch(name))
        if is_word and figures > len(values) / 2:
            return True
    return False


def _is_series(header: list[bytes]) -> bool:
    """Whether the figures in a row are such as name columns: 0, 1, 2, or years, or dates."""
    figures = [cell for cell in header if FIGURE.fullmatch(cell)]
    if len(figures) < 2 or len(set(figures)) < len(figures):
        return False
    counted = figures == [b"%d" % number for number in range(len(figures))]
    return counted or all(_YEAR_OR_DATE.fullmatch(cell) for cell in figures)
