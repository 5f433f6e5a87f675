"""The `excel` source: a table in a sheet of a workbook."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import pyarrow as pa
from pydantic import AfterValidator, StrictBool

from shardmill.arrow.types import NULL_WORDS, is_text
from shardmill.chunks import Chunk, Counts, Fault, Origin
from shardmill.errors import DataError, did_you_mean, list_names, printable, quote
from shardmill.io_connectors.arrow_columns import logical_types, used_names
from shardmill.io_connectors.columns import ColumnSource, conform, distinct_names, survey_of
from shardmill.io_connectors.files.source import FilePartition, sample_files
from shardmill.io_connectors.source import OptionNeeded, Reading, Request, Survey
from shardmill.io_connectors.sources.excel.layout import Sheet
from shardmill.io_connectors.sources.excel.workbook import Workbook, column_of, is_error, spelt
from shardmill.options import Count, OneOrMore
from shardmill.storage import FileInfo
from shardmill.units import count_of

_ROWS_AT_A_TIME = 1 << 15


@dataclass(frozen=True)
class _Table:
    sheet: str
    place: str
    batch: pa.RecordBatch
    numbers: Sequence[int]
    """Of its rows in the sheet, from 1."""
    errors: dict[str, dict[int, str]]
    """By column and row, such as `#DIV/0!`."""
    mixed: Sequence[str]
    """The columns that have cells of several kinds."""
    uncomputed: Sequence[str]
    """Those that have formulas with no stored result."""
    passed_over: Counts
    notes: Sequence[str]

    def types(self, request: Request) -> dict[str, pa.DataType]:
        """As in CSV, a stray word among the numbers that an op takes is a bad row."""
        for name in used_names(self.uncomputed, request.columns):
            raise DataError(
                f"{self.place}: column {quote(name)} has formulas whose results were not "
                "saved. Open the workbook in a spreadsheet, and save it again."
            )
        types = logical_types(self.batch.schema, self.place, request)
        types |= {
            name: pa.float64() for name in self.mixed if name in request.numeric - request.kept
        }
        return types | {name: pa.string() for name in request.textual & types.keys()}


class Excel(ColumnSource):
    """Workbooks of Excel or LibreOffice. Titles above the header and footnotes are detected.

    Cells keep their types, so text such as `00501` stays text, and dates are dates. A column with
    cells of several kinds is text. If an op needs numbers from it, each stray word is a bad row. A
    merged cell gives its value to each of its rows, except in `.ods`. Empty rows and footnotes
    count as filtered. `#N/A` is null, and any other error of a formula is a bad row.

    The run stops at a last row that looks like a total, a header that looks like data, a second
    header or a row of units, and formulas that were saved with no result. The message says what to
    do. A workbook is read into memory, and a sheet may have 50 million cells.
    """

    name: ClassVar[str] = "excel"
    suffixes: ClassVar[tuple[str, ...]] = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
    requires: ClassVar[tuple[str, ...]] = ("python-calamine",)

    sheet: OneOrMore | None = None
    """The name of one sheet, or of several with the same columns. It is needed if more than one
    visible sheet is filled.
    """
    header: StrictBool | None = None
    """Whether the table's first row has its names. By default it does, unless `names` is given."""
    names: Annotated[OneOrMore, AfterValidator(distinct_names)] | None = None
    """The names of the columns, for a sheet that has no header."""
    skip_rows: Count | None = None
    """How many rows to pass over at the top. By default titles are detected."""
    skip_footer: Count | None = None
    """How many rows to leave off the end, empty ones aside. By default footnotes are detected."""

    @classmethod
    def endings(cls) -> tuple[str, ...]:
        return cls.suffixes

    @property
    def part_of_file(self) -> str | None:
        return ",".join(self.sheet) if self.sheet else None

    def survey_files(self, partitions: Sequence[FilePartition], request: Request) -> Survey:
        files = sample_files(partitions) or [partitions[0].file]
        found = [(file, table) for file in files for table in _tables(self, file)]
        survey = survey_of(((file, table.types(request)) for file, table in found), request)
        return replace(
            survey, notes=tuple(dict.fromkeys(note for _, table in found for note in table.notes))
        )

    def read_file(self, partition: FilePartition, reading: Reading) -> Iterator[Chunk]:
        for table in _tables(self, file := partition.file):
            self.admit(file, table.types(reading.request), reading)
            names = used_names(table.batch.schema.names, reading.schema.names)
            columns = {name: table.batch[name] for name in names}
            for name in (
                n for n in names if n in table.mixed and not is_text(reading.schema.field(n).type)
            ):
                columns[name] = pa.array(
                    [
                        None if str(e).strip().lower() in NULL_WORDS else e
                        for e in columns[name].to_pylist()
                    ],
                    pa.string(),
                )
            faults = {
                row: Fault(f"the formula gives {error}", name, "Mend the formula")
                for name in names
                for row, error in table.errors.get(name, {}).items()
            }

            def locate(row: int, table: _Table = table) -> Origin:
                return Origin(file.path, member=table.sheet, row=table.numbers[row])

            chunk = conform(columns, len(table.numbers), reading, locate, faults=faults)
            yield from replace(chunk, passed_over=[table.passed_over]).pieces(_ROWS_AT_A_TIME)

    def sheets_in(self, book: Workbook) -> Sequence[str]:
        for name in (name for name in self.sheet or () if name not in book.names):
            raise DataError(
                f"{book.place}: no sheet {quote(name)}. It has: "
                f"{list_names(book.names)}.{did_you_mean(name, book.names)}"
            )
        if self.sheet or len(book.visible) == 1:
            return self.sheet or book.visible
        sizes = {name: size for name in book.visible if (size := book.size_of(name))}
        if len(sizes) > 1:
            raise OptionNeeded(
                f"{book.place} has several sheets: {list_names(sizes)}. Name one as sheet, "
                "or a list of them.",
                {"sheet": max(sizes, key=sizes.__getitem__)},
            )
        return list(sizes)

    def table_in(self, book: Workbook, name: str) -> _Table | None:
        rows, merged = book.cells(name)
        sheet, start = Sheet(f"{book.place}: {printable(name)}", rows), self.skip_rows or 0
        if not (filled := [n for n in range(start, len(rows)) if sheet.filled(n)]):
            return None
        has_header = self.names is None if self.header is None else self.header
        top = sheet.header_row(start) if has_header and self.skip_rows is None else filled[0]
        if has_header and self.header is None:
            sheet.refuse_data_as_header(top)
        first = top + has_header
        footer = [n for n in filled if n >= first][-self.skip_footer :] if self.skip_footer else []
        end = sheet.footer_start(first) if self.skip_footer is None else [*footer, len(rows)][0]
        numbers = [n for n in filled if first <= n < end]
        if has_header and self.header is None:
            sheet.refuse_second_header(numbers)
        for (upper, left), (lower, right) in (each for each in merged if first <= each[0][0] < end):
            for number in range(upper, min(lower + 1, end)):
                rows[number][left : right + 1] = [rows[upper][left]] * len(
                    rows[number][left : right + 1]
                )
        cells = [[rows[n][place] for n in numbers] for place in range(len(rows[top]))]
        header = rows[top] if has_header else [None] * len(cells)
        places = [
            n for n, own in enumerate(cells) if header[n] is not None or own.count(None) < len(own)
        ]
        names = self._names(sheet, [header[n] for n in places])
        columns = [column_of(cells[n]) for n in places]
        uncomputed = [
            own
            for own, n in zip(names, places, strict=True)
            if None in cells[n] and n in book.uncomputed_columns
        ]
        errors = {
            own: {
                row: cell.value
                for row, cell in enumerate(cells[n])
                if is_error(cell) and cell.value != "#N/A"
            }
            for own, n in zip(names, places, strict=True)
        }
        mixed = [own for own, (_, is_mixed) in zip(names, columns, strict=True) if is_mixed]
        gaps = {
            "empty": (numbers[-1] + 1 - first - len(numbers)) if numbers else 0,
            "footer": sum(n >= end for n in filled),
        }
        counts = Counts(read=sum(gaps.values()), filtered={key: n for key, n in gaps.items() if n})
        notes = [f"{count_of(top, 'row')} above the header"] * (
            top > filled[0] and self.skip_rows is None
        )
        notes += [f"column {quote(own)} has cells of several kinds" for own in mixed]
        batch = pa.record_batch([column for column, _ in columns], names)
        return _Table(
            name,
            sheet.place,
            batch,
            [n + 1 for n in numbers],
            errors,
            mixed,
            uncomputed,
            counts,
            notes,
        )

    def _names(self, sheet: Sheet, header: Sequence[Any]) -> list[str]:
        if self.names and len(self.names) != len(header):
            raise DataError(
                f"{sheet.place} has {count_of(len(header), 'column')}, and names has "
                f"{len(self.names):,}. Give one for each."
            )
        own = (
            f"column_{n}" if cell is None else " ".join(spelt(cell).split())
            for n, cell in enumerate(header, 1)
        )
        return list(self.names or own)


@functools.lru_cache(2)
def _tables(source: Excel, file: FileInfo) -> list[_Table]:
    book = Workbook(file)
    return list(filter(None, (source.table_in(book, name) for name in source.sheets_in(book))))
