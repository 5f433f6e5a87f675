"""Finds the table in a sheet: below any titles, and above any footnotes."""

import datetime
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardmill.arrow.types import NULL_WORDS
from shardmill.errors import quote
from shardmill.io_connectors.source import OptionNeeded
from shardmill.io_connectors.sources.csv.footers import FOOTNOTE_START, TOTAL

Cells = Sequence[Any]
"""Empty ones are None."""

_ROWS_MEASURED = 1000
_MOST_TITLES = 20
_MOST_FOOTNOTES = 10


def _is_word(cell: Any) -> bool:
    """Text that stands for neither null nor a number."""
    return isinstance(cell, str) and not (
        cell.strip().lower() in NULL_WORDS or re.fullmatch(r"[-+\d\s.,/:]+", cell)
    )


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
        # A note beside the table fills a column only once.
        counts = Counter(at for n in numbers for at, e in enumerate(self.rows[n]) if e is not None)
        widest = max(len(self.filled(n)) for n in numbers)
        width = sum(count > 1 for count in counts.values()) if numbers[2:] else 0
        width = min(width, widest) or widest
        for above, number in itertools.pairwise(numbers[: _MOST_TITLES + 1]):
            is_narrow = all(len(self.filled(n)) < width for n in numbers if n < number)
            if (
                is_narrow
                and number > above + 1
                and len(self.filled(number)) >= width
                and self._is_text(number)
            ):
                return number
        for number, following in itertools.pairwise(numbers[: _MOST_TITLES + 1]):
            if not self._is_title(number, following, width):
                return number
        return numbers[-1] if len(numbers) <= _MOST_TITLES else numbers[0]

    def _is_text(self, number: int) -> bool:
        return all(isinstance(each, str) for each in self.filled(number))

    def _is_title(self, number: int, following: int, width: int) -> bool:
        cells, below = self.filled(number), self.rows[following]
        is_apart = following > number + 1 and self._is_text(following)
        labels = [str(each).rstrip().endswith(":") for each in cells]
        if labels == [True, False] or (labels == [True] and width > 1):
            return True
        if len(cells) == width == 1 and is_apart:
            raise OptionNeeded(
                f"{self.place}: {quote(cells[0])} in row {number + 1} may be a title or the "
                "header. "
                f"Set skip_rows: {following} if it is a title, or else skip_rows: {number}.",
                {"skip_rows": number},
            )
        if len(cells) >= width:
            return False
        # pandas leaves the name of its index empty.
        lacking = [
            n for n, cell in enumerate(self.rows[number]) if cell is None and below[n] is not None
        ]
        is_first = lacking and all(cell is None for cell in below[: lacking[0]])
        if len(cells) == width - 1 and is_first and not is_apart:
            return False
        is_mixed = not self._is_text(following)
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

    def refuse_second_header(self, numbers: Sequence[int]) -> None:
        """Among the table's rows: words alone, where columns of numbers or dates start."""
        worded = [n for n in numbers if self._is_text(n)]
        if not (others := sorted(set(numbers) - set(worded))[:_ROWS_MEASURED]):
            return
        columns = enumerate(zip(*(self.rows[n] for n in others), strict=True))
        counted = [
            at for at, own in columns if own.count(None) < len(own) and not any(map(_is_word, own))
        ]
        for number in worded:
            is_start = number < others[0] or (
                not self.filled(number - 1) and self.filled(number)[1:]
            )
            words = [self.rows[number][at] for at in counted if _is_word(self.rows[number][at])]
            if is_start and words:
                raise OptionNeeded(
                    f"{self.place}: row {number + 1} has {quote(words[0])} among numbers or dates, "
                    f"and looks like a header or like units. If it is the header, set skip_rows: "
                    f"{number}. To leave it out, set skip_rows: {number + 1} and give names. If it "
                    "is data, set header: true.",
                    {"header": True},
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
        if body := [n for n in numbers if n < end and self.filled(n)[1:]]:
            text = self.filled(body[-1])[0]
            if body[1:] and re.fullmatch(TOTAL, str(text).encode()):
                count = sum(n >= body[-1] for n in numbers)
                raise OptionNeeded(
                    f"{self.place}: row {body[-1] + 1} starts with {quote(text)}, and looks "
                    "like a sum of the others. "
                    f"Set skip_footer: {count} to leave it out, or skip_footer: {count - 1} "
                    "to keep it.",
                    {"skip_footer": count - 1},
                )
        return end
