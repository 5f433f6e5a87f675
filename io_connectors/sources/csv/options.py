"""What a recipe may tell the `csv` source. Whatever it leaves out is detected."""

from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, model_validator

from shardmill.errors import quote
from shardmill.io_connectors.columns import distinct_names
from shardmill.io_connectors.files.lines import LineSource
from shardmill.limits import MAX_COLUMNS
from shardmill.options import Count, OneOrMore, PositiveCount

NONE = "none"
"""Turns off an option that names a character."""


def _character(text: str) -> str:
    text = "\t" if text in ("tab", "\\t") else text
    if len(text) != 1 or not text.isascii() or text.isalnum() or text in "\0\r\n":
        raise ValueError(f'expected one ASCII sign, such as ";", and found {quote(text)}')
    return text


def _character_or_none(text: str) -> str:
    return text if text == NONE else _character(text)


def as_strings(value: object) -> object:
    """Makes a list of texts.

    YAML reads an unquoted -999 as a number, which converts back exactly.
    """
    items = value if isinstance(value, list | tuple) else [value]
    return [str(item) if type(item) is int else item for item in items]


def _date_formats(formats: tuple[str, ...]) -> tuple[str, ...]:
    for pattern in formats:
        try:
            datetime.strptime(datetime(2024, 1, 31, tzinfo=UTC).strftime(pattern), pattern)
            usable = "%" in pattern
        except Exception:  # A repeated directive surfaces as an error of the regex module.
            usable = False
        if not usable:
            raise ValueError(f'{quote(pattern)} is not a strptime format such as "%d/%m/%Y"')
    return formats


class CsvOptions(LineSource):
    names: (
        Annotated[OneOrMore, Field(max_length=MAX_COLUMNS), AfterValidator(distinct_names)] | None
    ) = None
    """The names of the columns, for files that have no header."""

    header: StrictBool | None = None
    """Whether the first row is a header. With `names`, `true` replaces it. By default it is one,
    but with `names` only if it equals them.
    """

    delimiter: Annotated[str, AfterValidator(_character)] | None = None
    """One ASCII character, or `tab`. By default a comma, tab, semicolon or bar is detected, and
    Excel's `sep=` line is obeyed.
    """

    quote: Annotated[str, AfterValidator(_character_or_none)] | None = None
    """The character around fields, or `none`. By default it is `"`, or none in a TSV whose quotes
    never start a field.
    """

    escape: Annotated[str, AfterValidator(_character_or_none)] | None = None
    """Makes a delimiter, a quote, a line end or itself ordinary. It may be `none`. By default it is
    a backslash, if that mends broken rows.
    """

    trim: StrictBool | None = None
    """Drops spaces around fields, outside quotes. By default it does if nine rows in ten have them,
    or if the columns are lined up.
    """

    skip_rows: Count | None = None
    """How many lines to pass over at the top of each file. By default titles and `#` comments above
    a header are detected.
    """

    skip_footer: Count | None = None
    """How many lines to leave off the end, blank ones aside. By default footnotes are detected."""

    keep_empty_rows: StrictBool = False
    """Reads `,,`, or a blank line in a file of one column, as a row of nulls. Otherwise it is only
    counted.
    """

    null_values: Annotated[
        tuple[str, ...],
        BeforeValidator(as_strings, json_schema_input_type=str | int | list[str | int]),
    ] = ()
    """More spellings of null, for every column, text included."""

    decimal: Literal[".", ","] | None = None
    """The decimal mark. By default it is detected for each column."""

    thousands: Literal[",", ".", " ", "'", "none"] | None = None
    """The separator of thousands, or `none`. By default it is detected for each column."""

    date_format: Annotated[OneOrMore, AfterValidator(_date_formats)] | None = None
    """One or more `strptime` formats. Dates that start with the year need none. By default it is
    detected for each column, and each file must show its order of day and month.
    """

    rows_per_file: PositiveCount | None = None
    """Reads only the first N rows of each file, bad rows included. A file with fewer is an error.
    """

    allow_missing_columns: StrictBool = False
    """Gives nulls for a used column that a file lacks. Otherwise that is an error."""

    @model_validator(mode="after")
    def _marks_differ(self) -> Self:
        marks = [self.delimiter, self.quote or '"', self.escape]
        marks = [mark for mark in marks if mark not in (None, NONE)]
        if len(set(marks)) < len(marks):
            raise ValueError(
                "delimiter, quote and escape must differ. A doubled quote always works"
            )
        if self.decimal and self.decimal == self.thousands:
            raise ValueError("decimal and thousands must differ")
        return self
