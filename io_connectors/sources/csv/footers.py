"""Finds the lines at the end of a file that are not rows of its table."""

import itertools
import re
from collections.abc import Iterator

from shardmill.io_connectors.source import OptionNeeded
from shardmill.io_connectors.sources.csv.dialect import LINE, line_start_before
from shardmill.io_connectors.sources.csv.layout import FIGURE, CsvLayout, cells, plural

_MOST_FOOTNOTES = 10
_LONGEST_FOOTNOTE = 2000
_FEWEST_ROWS_FOR_A_PATTERN = 20
FOOTNOTE_START = re.compile(rb'"?(?i:notes?|sources?) ?:|```|\(\d+ rows?( affected)?\)|\x1a')
_WORDS = re.compile(rb"[A-Za-z:] +\S")
TOTAL = rb'"?(?:(?:Grand |GRAND )?(?:Totals?|TOTALS?)|Grand total|Summe|Gesamt):?"? *'


def footer_reach(layout: CsvLayout) -> int:
    """How many filled lines, counted from the end, a footer could take."""
    told = layout.options.skip_footer
    return _MOST_FOOTNOTES if told is None else told


def held_back(text: bytes, limit: int, layout: CsvLayout) -> int:
    """Where the lines start that would decide on a footer, if the file ended at `limit`."""
    if layout.options.skip_footer is not None:
        return _start_of_last(layout.options.skip_footer, text, limit, layout)
    lines = _filled_lines(text, limit, layout)
    for count, (start, stop) in enumerate(lines):
        if stop - start > _LONGEST_FOOTNOTE:
            return _after_line(text, stop)
        if count == _MOST_FOOTNOTES or not _is_lone_cell(text[start:stop], layout):
            return start
    return 0


def footer_start(text: bytes, layout: CsvLayout) -> int:
    """Where the footer starts in the last rows of a file, or else their size.

    A footnote has only its first cell filled. So may a row of data, or one that was cut off. It
    must therefore announce itself, or else be prose that follows a blank row.
    """
    if layout.options.skip_footer is not None:
        return _start_of_last(layout.options.skip_footer, text, len(text), layout)
    found = len(text)
    for start, _, set_apart in _lone_lines(text, layout):
        if set_apart or FOOTNOTE_START.match(text, start):
            is_row_start = layout.dialect.whole_rows(text, start).size == start
            found = start if is_row_start else found
    return found


def end_of_table(text: bytes, footer: int, layout: CsvLayout) -> int:
    """Where the table ends, above the empty rows that spreadsheets save for formatted cells."""
    if layout.options.keep_empty_rows:
        return footer
    last = next(_filled_lines(text, footer, layout), None)
    end = _after_line(text, last[1]) if last else 0
    return end if layout.dialect.whole_rows(text, end).size == end else footer


def count_lines(below: bytes, layout: CsvLayout) -> dict[str, int]:
    """What lies below a table, apart from blank lines and what the recipe skips itself."""
    filled = count_filled_lines(below, layout, len(below))
    blank = layout.dialect.delimiter + b" \t"
    empty = sum(bool(line.strip(b" ")) and not line.strip(blank) for line in below.splitlines())
    told = layout.options.skip_footer is not None
    return {"lines of footnotes": 0 if told else filled, "empty rows below a table": empty}


def footer_notes(text: bytes, layout: CsvLayout) -> list[str]:
    """What `check` says of the last lines of a file, when the recipe says nothing of them."""
    count = count_filled_lines(text[footer_start(text, layout) :], layout, _MOST_FOOTNOTES)
    return [f"{plural(count, 'line')} of footnotes"] if count else []


def _lone_lines(text: bytes, layout: CsvLayout) -> Iterator[tuple[int, int, bool]]:
    """The last lines that hold one cell, and whether each is prose that follows a blank row."""
    lines = list(itertools.islice(_filled_lines(text, len(text), layout), _MOST_FOOTNOTES + 1))
    for (start, stop), above in zip(lines[:_MOST_FOOTNOTES], [*lines[1:], None], strict=False):
        if stop - start > _LONGEST_FOOTNOTE or not _is_lone_cell(text[start:stop], layout):
            return
        after_blank = start > (_after_line(text, above[1]) if above else 0)
        yield start, stop, after_blank and bool(_WORDS.search(text, start, stop))


def count_filled_lines(text: bytes, layout: CsvLayout, most: int) -> int:
    return sum(1 for _ in itertools.islice(_filled_lines(text, len(text), layout), most))


def refuse_total(text: bytes, layout: CsvLayout) -> None:
    """Asks for `skip_footer` if the last row looks like a total, since `Total` may be a name."""
    if layout.options.skip_footer is not None:
        return
    delimiter = re.escape(layout.dialect.delimiter)
    for start, stop in itertools.islice(_filled_lines(text, len(text), layout), 1):
        sums = re.compile(TOTAL + delimiter + rb"[^A-Za-z\d]*\d[^A-Za-z]*")
        if not sums.fullmatch(text, start, stop):
            return
        in_sample = re.findall(rb"[\r\n]" + TOTAL + delimiter, layout.sample.text)
        if len(in_sample) <= layout.sample.complete:
            raise OptionNeeded(
                f"{layout.sample.path}: the last row looks like a total. Set skip_footer: 1 to "
                "leave it out, or skip_footer: 0 if it is data.",
                {"skip_footer": 0},
            )


def refuse_doubtful_footer(text: bytes, start: int, layout: CsvLayout) -> None:
    """Asks for `skip_footer` if a line such as `Source: a friend,` may be a row or a footnote."""
    if layout.options.skip_footer is not None or start == len(text):
        return
    is_set_apart = any(apart for at, _, apart in _lone_lines(text, layout) if at == start)
    first = next(layout.dialect.records(text[start:]))
    if len(first.fields) < len(layout.names) or (
        is_set_apart and FOOTNOTE_START.match(text, start)
    ):
        return
    rows = [cells(row, layout.dialect) for row in layout.sample.rows(layout.dialect, None)]
    shapes = "".join("w" if any(row[1:]) else "l" for row in rows)
    has_lone_rows = "wlw" in re.sub("l+", "l", shapes)
    if is_set_apart and len(layout.names) > 2 and not has_lone_rows:
        return
    column = [row[0] for row in rows if any(row[1:]) and row[0]][bool(layout.header) :]
    if not _is_unlike(cells(first, layout.dialect)[0], column):
        count = count_filled_lines(text[start:], layout, _MOST_FOOTNOTES)
        raise OptionNeeded(
            f"{layout.sample.path}: the last {plural(count, 'line')} may be footnotes or data. Set "
            f"skip_footer: {count} for footnotes, or skip_footer: 0 for data.",
            {"skip_footer": 0},
        )


def _is_unlike(prose: bytes, column: list[bytes]) -> bool:
    """Whether a column holds figures, single words or short names, and so no such text."""
    if column and all(map(FIGURE.fullmatch, column)):
        return True
    if len(column) < _FEWEST_ROWS_FOR_A_PATTERN:
        return False
    return not any(b" " in cell for cell in column) or len(prose) > 3 * max(map(len, column))


def _is_lone_cell(line: bytes, layout: CsvLayout) -> bool:
    if len(layout.names) < 2:
        return False
    return len(next(layout.dialect.records(line + b"\n")).fields) == 1


def _start_of_last(count: int, text: bytes, limit: int, layout: CsvLayout) -> int:
    lines = itertools.islice(_filled_lines(text, limit, layout), count)
    return min((start for start, _ in lines), default=limit)


def _after_line(text: bytes, position: int) -> int:
    line = LINE.match(text, position)
    return line.end() if line else len(text)


def _filled_lines(text: bytes, stop: int, layout: CsvLayout) -> Iterator[tuple[int, int]]:
    """The lines that are not blank, last first, each without the empty fields at its end."""
    blank = layout.dialect.delimiter + b" \t\r\n"
    while stop:
        window = text[max(stop - 1024, 0) : stop]
        kept = len(window.rstrip(blank))
        stop -= len(window) - kept
        if kept:
            start = line_start_before(text, stop)
            yield start, stop
            stop = start
