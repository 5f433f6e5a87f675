"""Opens a workbook with calamine, and turns cells into columns."""

import contextlib
import datetime
import functools
import io
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from shardmill import storage
from shardmill.arrow.types import NULL_WORDS
from shardmill.errors import DataError, printable
from shardmill.installation import import_extra
from shardmill.io_connectors.files.archives import check_member_size
from shardmill.storage import FileInfo

MAX_CELLS = 50_000_000
_DIMENSION = re.compile(rb'<dimension ref="[A-Z]+\d+:([A-Z]+)(\d+)"')
_UNCOMPUTED = re.compile(rb'<c r="([A-Z]+)(?![^>]*t="str")[^>]*><f[^<]*</f>(?:<v ?/>|<v></v>|</c>)')


class Workbook:
    def __init__(self, file: FileInfo) -> None:
        self._library = import_extra(
            "python_calamine", "excel", "The excel source", "python-calamine"
        )
        self.place = storage.shown(file.path)
        check_member_size(file.size, file.path)
        self._data = storage.read_bytes(file.path)
        # The library refuses to look for merged cells in these.
        self._is_ods = b"opendocument.spreadsheet" in self._data[:256]
        with self._reporting():
            for archive, member in self._sheet_files():
                check_member_size(member.file_size, file.path, member.filename)
                with archive.open(member) as xml:
                    self._check_size(_DIMENSION.search(xml.read(4096)))
            self._book = self._library.CalamineWorkbook.from_filelike(io.BytesIO(self._data))
        sheets = [
            each
            for each in self._book.sheets_metadata
            if each.typ == self._library.SheetTypeEnum.WorkSheet
        ]
        self.names = [each.name for each in sheets]
        self.visible = [
            each.name for each in sheets if each.visible == self._library.SheetVisibleEnum.Visible
        ]

    def _sheet_files(self) -> Iterator[tuple[zipfile.ZipFile, zipfile.ZipInfo]]:
        if self._data.startswith(b"PK"):
            archive = zipfile.ZipFile(io.BytesIO(self._data))
            yield from (
                (archive, each)
                for each in archive.infolist()
                if "worksheets/sheet" in each.filename
            )

    def _check_size(self, dimension: re.Match[bytes] | None) -> None:
        """The library makes room for every cell up to the last, however few are filled."""
        if dimension and _column_number(dimension[1]) * int(dimension[2]) > MAX_CELLS:
            raise DataError(
                f"{self.place}: a sheet reaches to the cell "
                f"{dimension[1].decode()}{int(dimension[2])}, and the limit is "
                f"{MAX_CELLS:,} cells. Delete what lies beyond its table, or save it as CSV."
            )

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (
            self._library.CalamineError,
            zipfile.BadZipFile,
            zlib.error,
            OSError,
            ValueError,
        ) as error:
            advice = (
                "Save it without a password"
                if "password" in str(error).lower()
                else "Open it, and save it again as .xlsx"
            )
            raise DataError(
                f"{self.place}: not a workbook, or locked, cut off or damaged "
                f"({printable(str(error)[:200])}). {advice}."
            ) from None

    def size_of(self, name: str) -> int:
        with self._reporting():
            sheet = self._book.get_sheet_by_name(name, load_merged_cells=False)
            return sheet.height * sheet.width

    def cells(self, name: str) -> tuple[list[list[Any]], Sequence[Any]]:
        """The rows from A1 on with None for an empty cell, and the corners of the merged ranges."""
        with self._reporting():
            sheet = self._book.get_sheet_by_name(name, load_merged_cells=not self._is_ods)
            rows = (
                sheet.to_python(False, preserve_errors=True, empty_as_none=True)
                if sheet.height
                else []
            )
        return [
            [None if cell == "" else cell for cell in row] for row in rows
        ], sheet.merged_cell_ranges or ()

    @functools.cached_property
    def uncomputed_columns(self) -> set[int]:
        """Those, from 0, that have a formula with no result in any sheet, as programs write it."""
        with self._reporting():
            sheets = (archive.read(member) for archive, member in self._sheet_files())
            return {
                _column_number(each) - 1
                for xml in sheets
                if b"</f>" in xml
                for each in set(_UNCOMPUTED.findall(xml))
            }


def _column_number(letters: bytes) -> int:
    return sum((letter - 64) * 26**n for n, letter in enumerate(letters[::-1]))


def is_error(cell: Any) -> bool:
    return type(cell).__name__ == "CellError"


def spelt(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    return (
        str(int(cell))
        if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15
        else str(cell.value if is_error(cell) else cell)
    )


def column_of(cells: Sequence[Any]) -> tuple[pa.Array, bool]:
    """Text stays text. Among numbers or dates, such as `n/a` is null.

    Also returns whether the cells are of several kinds, which then all become text.
    """
    cells = [None if is_error(each) else each for each in cells]
    if {type(each) for each in cells} <= {str, type(None)}:
        return pa.array(cells), False
    values = [
        None if isinstance(each, str) and each.strip().lower() in NULL_WORDS else each
        for each in cells
    ]
    kinds = {type(each) for each in values} - {type(None)}
    if kinds <= {int, float}:
        is_whole = all(
            each is None or (float(each).is_integer() and abs(each) < 2**53) for each in values
        )
        return pa.array(values, pa.float64()).cast(pa.int64() if is_whole else pa.float64()), False
    if kinds == {datetime.date, datetime.datetime}:
        # A time of midnight reads as a date.
        values = [
            datetime.datetime.combine(e, datetime.time()) if type(e) is datetime.date else e
            for e in values
        ]
    elif len(kinds) > 1:
        return pa.array(
            [None if each is None else spelt(each) for each in cells], pa.string()
        ), True
    return pa.array(values), False
