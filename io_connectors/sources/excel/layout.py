"""Finds the table in a sheet: below any titles, and above any footnotes."""

import datetime
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardmill.errors import quote
from shardmill.io_connectors.source import OptionNeeded
from shardmill.io_connectors.sources.csv.footers import FOOTNOTE_START, TOTAL

Cells = Sequence[Any]
"""Empty ones are None."""

_ROWS_MEASURED = 1000
_MOST_TITLES = 20
_MOST_FOOTNOTES = 10


@dataclass(frozen=True)
class Sheet:
    place: str
    rows: Sequence[Cells]
    """From the sheet's first."""

    def filled(self, number: int) -> list[Any]:
        return [cell for cell in self.rows[number] if cell is not None]

    def header_row(self, start: int) -> int:
        """The first from `start` on that is no title."""
        numbers = [
            n for n in range(start, min(len(self.rows), start + _ROWS_MEASURED)) if self.filled(n)
        ]
        width = max(len(self.filled(n)) for n in numbers)
        for number, following in itertools.pairwise(numbers[: _MOST_TITLES + 1]):
            if not self._is_title(number, following, width):
                return number
        return numbers[-1] if len(numbers) <= _MOST_TITLES else numbers[0]

    def _is_title(self, number: int, following: int, width: int) -> bool:
        cells, below = self.filled(number), self.rows[following]
        is_apart = following > number + 1 and all(
            isinstance(each, str) for each in self.filled(following)
        )
        if str(cells[0]).rstrip().endswith(":") and len(cells) <= 2:
            return True
        if len(cells) == width:
            return width == 1 and is_apart
        # pandas leaves the name of its index empty.
        lacking = [
            n for n, cell in enumerate(self.rows[number]) if cell is None and below[n] is not None
        ]
        is_first = lacking and all(cell is None for cell in below[: lacking[0]])
        if len(cells) == width - 1 and is_first and not is_apart:
            return False
        is_mixed = not all(isinstance(each, str) for each in self.filled(following))
        if is_mixed and len(self.filled(following)) * 2 > width and len(cells) > 1:
            return False
        return len(cells) * 2 <= width or (is_apart and len(cells) <= 2)

    def refuse_data_as_header(self, number: int) -> None:
        """Names may be years or months beside text, as in a table with a column for each."""
        others = [cell for cell in self.filled(number) if not isinstance(cell, str)]
        are_periods = all(
            isinstance(each, datetime.date) or each in range(1800, 2200) for each in others
        )
        recurs = any(
            cell is not None
            and sum(row[n] == cell for row in self.rows[number : number + _ROWS_MEASURED]) > 2
            for n, cell in enumerate(self.rows[number])
        )
        if (others and not (are_periods and len(set(others)) == len(others) > 1)) or recurs:
            raise OptionNeeded(
                f"{self.place}: row {number + 1} has "
                f"{quote((others or self.filled(number))[0])}, and looks like data. If "
                "the sheet has no header, set header: false or give names. If this is its header, "
                "set header: true. If that is further down, set skip_rows.",
                {"header": False},
            )

    def footer_start(self, first: int) -> int:
        """A footnote is text in one cell, which announces itself or is prose that stands apart."""
        numbers = [n for n in range(first, len(self.rows)) if self.filled(n)][
            -_MOST_FOOTNOTES - 2 :
        ]
        is_wide, end = (
            len(self.filled(max(first - 1, 0))) > 1,
            numbers[-1] + 1 if numbers else first,
        )
        for number in reversed(numbers[1:] if is_wide else ()):
            text, *others = self.filled(number)
            if others or not isinstance(text, str):
                break
            is_prose_apart = not self.filled(number - 1) and text.strip().count(" ") > 1
            if is_prose_apart or FOOTNOTE_START.match(text.encode()):
                end = number
        if body := [n for n in numbers if n < end]:
            text, *others = self.filled(body[-1])
            if body[1:] and others and re.fullmatch(TOTAL, str(text).encode()):
                count = sum(n >= body[-1] for n in numbers)
                raise OptionNeeded(
                    f"{self.place}: row {body[-1] + 1} starts with {quote(text)}, and looks "
                    "like a sum of the others. "
                    f"Set skip_footer: {count} to leave it out, or skip_footer: {count - 1} "
                    "to keep it.",
                    {"skip_footer": count - 1},
                )
        return end
