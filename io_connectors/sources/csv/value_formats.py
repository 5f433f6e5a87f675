"""The ways in which text can write a boolean, a number or a date, such as with a decimal comma."""

import contextlib
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill import kernels
from shardmill.arrow.conversion import parse_decimals
from shardmill.arrow.types import NULL_WORDS
from shardmill.io_connectors.sources.csv.options import NONE

_SPACES = " \t\xa0"

_SEPARATORS = {",": ",", ".": "\\.", " ": "[ \xa0\u202f\u2009]", "'": "['’]"}
_EXPONENT = "(?:[eE][-+]?[0-9]+)?"
_NOT_FINITE = "[-+]?(?i:nan|inf|infinity)"
_MOST_DECIMALS = 100
_CODE = "[-+−]?0[0-9]+(?:[.,][0-9]+)?|[+][0-9][0-9 ]*"
_SHORTEST = {
    "shortest": "(?:[.][0-9]*[1-9])?",
    "shortest, with .0": "[.](?:0|[0-9]*[1-9])|[eE]-[0-9]+",
}
# Values that cannot be whole numbers with their thousands marked.
_FRACTION = r"[-+]?(?:\d+{0}(?:\d\d?|\d{{4,}})|(?:0|\d{{4,}}){0}\d+|\d+(?:{1}\d{{3}})+{0}\d+)"
_SHOWS_MARK = {
    ".": re.compile(_FRACTION.format(r"\.", ",").encode()),
    ",": re.compile(_FRACTION.format(",", r"\.").encode()),
}

DAY_FIRST = "day first"
MONTH_FIRST = "month first"

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_YEAR = "(?P<year>[12][0-9]{3})"
_MONTH = "(?P<month>0?[1-9]|1[0-2])"
_DAY = "(?P<day>0?[1-9]|[12][0-9]|3[01])"
_MONTH_NAME = (
    "(?P<month>(?i:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?))[.]?"
)
_ORDERS = {
    "year first": f"(?P<year>[0-9]{{4}})[-/.]{_MONTH}[-/.]{_DAY}",
    DAY_FIRST: f"{_DAY}[-/.]{_MONTH}[-/.]{_YEAR}",
    MONTH_FIRST: f"{_MONTH}[-/.]{_DAY}[-/.]{_YEAR}",
    "day and month name": f"{_DAY}[-. ] ?{_MONTH_NAME}[- ]{_YEAR}",
    "month name and day": f"{_MONTH_NAME} {_DAY},? {_YEAR}",
}
_CLOCK = (
    "(?P<hour>[01]?[0-9]|2[0-3]):(?P<minute>[0-5][0-9])"
    "(?::(?P<second>[0-5][0-9](?:[.,][0-9]{{1,{digits}}})?))?(?: ?(?P<half>[AaPp])[Mm])?"
)
_ZONE = " ?(?P<zone>Z|UTC|[-+](?:[01][0-9]|2[0-3])(?::?[0-5][0-9])?)"
_ISO_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}"
_ISO_CLOCK = "[T ][0-9]{2}:[0-9]{2}:[0-9]{2}(?:[.][0-9]{1,6})?"


@dataclass(frozen=True)
class ValueFormat:
    """One way to write the values of one type, such as dates with the day first."""

    name: str
    """Its key in a survey."""
    type: pa.DataType
    pattern: str
    """A regular expression for its values, which must mean the same to Python and to Arrow."""
    note: str | None = None
    """What `check` prints about a column in this format."""

    def may_match(self, value: str) -> bool:
        """A cheap test of one value, which rules out most formats for most columns."""
        return bool(re.fullmatch(self.pattern, value))

    def canonical(self, text: pa.Array) -> pa.Array:
        """Rewrites each value for Arrow's casts, or gives null if it is not in this format."""
        return matching(text, self.pattern)

    def cast_plain(self, text: pa.Array, target: pa.DataType) -> pa.Array | None:
        """A short cut for values that are all canonical already, or else None."""
        return None

    def cast(self, canonical: pa.Array, target: pa.DataType) -> pa.Array:
        """Gives null for the values that the type cannot hold."""
        return each_or_null(lambda some: some.cast(target), canonical, target)


@dataclass(frozen=True)
class NullFormat(ValueFormat):
    """The format of a column that has shown no value yet."""

    def canonical(self, text: pa.Array) -> pa.Array:
        return pa.nulls(len(text), pa.string())

    def cast(self, canonical: pa.Array, target: pa.DataType) -> pa.Array:
        return pa.nulls(len(canonical), target)


@dataclass(frozen=True)
class BooleanFormat(ValueFormat):
    def canonical(self, text: pa.Array) -> pa.Array:
        truth = pc.match_substring_regex(matching(text, self.pattern), "^[tTyY1]")
        return pc.if_else(truth, "true", "false")


EMPTY = NullFormat("empty", pa.null(), "[^\\s\\S]")
# Without a number beside it, NA may as well be Namibia.
ONLY_NULL_WORDS = NullFormat("null words", pa.string(), "[^\\s\\S]")
BOOLEAN = BooleanFormat("bool", pa.bool_(), "(?i:true|false)")
DECLARED_BOOLEAN = BooleanFormat("bool", pa.bool_(), "(?i:true|false|yes|no|[tfyn01])")


def matching(text: pa.Array, pattern: str) -> pa.Array:
    return pc.if_else(pc.match_substring_regex(text, f"^(?:{pattern})$"), text, None)


def without_null_words(text: pa.Array, nan_too: bool = False) -> pa.Array:
    """Drops the spaces around each value, and makes words such as NA null."""
    text = pc.utf8_trim(text, _SPACES)
    words = pa.array(NULL_WORDS + ("nan",) * nan_too)
    return pc.if_else(pc.is_in(pc.ascii_lower(text), words), None, text)


def each_or_null(
    convert: Callable[[pa.Array], pa.Array], values: pa.Array, target: pa.DataType
) -> pa.Array:
    """Applies a kernel that fails as a whole, and gives null where it fails."""

    def by_halves(some: pa.Array) -> list[pa.Array]:
        with contextlib.suppress(pa.ArrowInvalid):
            return [convert(some)]
        if len(some) == 1:
            return [pa.nulls(1, target)]
        return by_halves(some[: len(some) // 2]) + by_halves(some[len(some) // 2 :])

    with contextlib.suppress(pa.ArrowInvalid):
        return convert(values)
    encoded = values.dictionary_encode()
    return pa.concat_arrays(by_halves(encoded.dictionary)).take(encoded.indices)


@dataclass(frozen=True)
class NumberFormat(ValueFormat):
    mark: str = ""
    """The decimal mark that goes with it, or nothing if either does."""
    grouped: bool = False
    lenient: bool = False
    """Whether the column must be numbers, so that long digit strings are not identifiers."""

    @property
    def whole(self) -> bool:
        return pa.types.is_integer(self.type)

    def canonical(self, text: pa.Array) -> pa.Array:
        text = pc.replace_substring(matching(text, self.pattern), "−", "-")
        if self.grouped:
            other_mark = "\\." if self.mark == "," else ","
            separators = "|".join([other_mark, _SEPARATORS[" "], _SEPARATORS["'"]])
            text = pc.replace_substring_regex(text, separators, "")
        if self.mark == ",":
            text = pc.replace_substring(text, ",", ".")
        text = pc.ascii_ltrim(text, "+")
        if self.whole or not self.lenient:
            text = _without_long_integers(text)
        return text if self.whole else _without_overflows(text, pa.float64())

    def cast_plain(self, text: pa.Array, target: pa.DataType) -> pa.Array | None:
        if target == pa.int64() and (values := kernels.numbers.plain_integers(text)) is not None:
            return values
        fractions = target in (pa.float32(), pa.float64()) and self.mark == "." and not self.whole
        if not (fractions or pa.types.is_integer(target)) or not _start_plainly(text):
            return None
        try:
            values = text.cast(target)
        except pa.ArrowInvalid:
            return None
        if fractions and not pc.all(pc.less(pc.abs(values), 2.0**53), min_count=0).as_py():
            return None
        return values

    def cast(self, canonical: pa.Array, target: pa.DataType) -> pa.Array:
        if pa.types.is_floating(target):
            return _to_float(_without_overflows(canonical, target), target)
        if pa.types.is_decimal(target):
            return parse_decimals(canonical, target)
        if pa.types.is_integer(target) and not self.whole:
            canonical = pc.replace_substring_regex(canonical, r"\.0*$", "")
        return super().cast(canonical, target)


@functools.cache
def number_formats(decimal: str | None, thousands: str | None, lenient: bool) -> list[NumberFormat]:
    """The formats of numbers, from the narrowest to the widest.

    Unless `lenient`, digits with a leading zero or plus sign are a code or a telephone number.
    """
    sign, digits = ("[-+−]?", "[0-9]+") if lenient else ("[-−]?", "(?:0|[1-9][0-9]*)")
    number = functools.partial(NumberFormat, lenient=lenient)
    unmarked = f"{sign}{digits}{_EXPONENT}|{_NOT_FINITE}"

    def grouped(separators: str) -> str:
        allowed = [_SEPARATORS[each] for each in separators if thousands in (None, each)]
        # India groups all but the last three digits in pairs.
        pairs = "(?:{0}[0-9]{{2}})*" if thousands else ""
        group = "[1-9][0-9]{{0,2}}" + pairs + "(?:{0}[0-9]{{3}})+"
        return f"(?:{'|'.join([digits, *(group.format(each) for each in allowed)])})"

    def fraction(whole: str, mark: str) -> str:
        marked = f"[-+−]?(?:{whole}[{mark}][0-9]+|[{mark}][0-9]+){_EXPONENT}"
        return f"{marked}|{sign}{whole}{'[.]?' * (mark == '.')}{_EXPONENT}|{_NOT_FINITE}"

    spaced = sign + grouped(" '")
    found = [
        number("integer", pa.int64(), sign + digits),
        number("spaced integer", pa.int64(), spaced, "thousands separators", grouped=True),
        number("number", pa.float64(), unmarked),
    ]
    for mark, other, word in ((".", ",", "point"), (",", ".", "comma")):
        if decimal == other or thousands == mark:
            continue
        name, whole = f"decimal {word}", grouped(other + " '")
        note = name if mark == "," and decimal is None else None
        groups = f"{name} and thousands separators"
        found += [
            number(name, pa.float64(), fraction(digits, mark), note, mark),
            number(
                f"integer, {name}", pa.int64(), sign + whole, f'thousands "{other}"', mark, True
            ),
            number(f"grouped, {name}", pa.float64(), fraction(whole, mark), groups, mark, True),
        ]
    return [
        value_format for value_format in found if not (value_format.grouped and thousands == NONE)
    ]


def decimal_marks(cells: list[bytes]) -> set[str]:
    """The marks that some cell shows to be decimal."""
    return {mark for mark, shows in _SHOWS_MARK.items() if any(map(shows.fullmatch, cells))}


def first_code(text: pa.Array) -> str | None:
    """A value that only a column which must be numbers reads as one, such as `00501`."""
    values = without_null_words(text).drop_null()
    long = matching(values, "-?[0-9]{19,}").drop_null()
    codes = [
        matching(values, _CODE).drop_null(),
        long.filter(_without_long_integers(long).is_null()),
    ]
    return next((each[0].as_py() for each in codes if len(each)), None)


def fraction_styles(canonical: pa.Array) -> list[str]:
    """The styles, such as two fixed decimals, that all values follow.

    In each style, a number has only one text.
    """
    values = matching(canonical.unique(), ".*[0-9].*").drop_null()
    digits = pc.extract_regex(values[:1], r"[.](?P<digits>[0-9]+)").drop_null().to_pylist()
    sizes = [size for each in digits if (size := len(each["digits"])) <= _MOST_DECIMALS]
    fixed = {f"{size} decimals": f"[.][0-9]{{{size}}}" for size in sizes}
    return [
        name
        for name, fraction in (_SHORTEST | fixed).items()
        if not matching(values, f"-?[0-9]*(?:{fraction}){_EXPONENT}").null_count
    ]


def first_rounded_integer(canonical: pa.Array) -> str | None:
    """A whole number that float64 would change, if there is one."""
    long = matching(canonical, "-?[0-9]{16,400}").drop_null().to_pylist()
    return next((digits for digits in long if float(digits) != int(digits)), None)


def _start_plainly(text: pa.Array) -> bool:
    """Whether no value starts as `+1`, `01` or `0x1` does, all of which Arrow would read."""
    _, offset_buffer, data_buffer = text.buffers()
    if data_buffer is None or not data_buffer.size:
        return True
    offsets = np.frombuffer(offset_buffer, np.int32, len(text) + 1, 4 * text.offset)
    data = np.frombuffer(data_buffer, np.uint8)
    first = data.take(offsets[:-1], mode="clip")
    # Both signs come before the digits in ASCII.
    doubtful = np.flatnonzero(first <= ord("0"))
    starts = offsets[doubtful] + (first[doubtful] == ord("-"))
    lead, second = data.take(starts, mode="clip"), data.take(starts + 1, mode="clip")
    padded = (lead == ord("0")) & (second != ord(".")) & (starts + 1 < offsets[doubtful + 1])
    return not (padded | (lead == ord("+"))).any()


def _without_long_integers(text: pa.Array) -> pa.Array:
    if (pc.max(pc.binary_length(text)).as_py() or 0) < 19:
        return text
    digits = pc.ascii_ltrim(text, "-0")
    size = pc.binary_length(digits)
    most = pc.if_else(pc.starts_with(text, "-"), str(2**63), str(2**63 - 1))
    beyond = pc.or_(pc.greater(size, 19), pc.and_(pc.equal(size, 19), pc.greater(digits, most)))
    return pc.if_else(pc.and_(pc.ascii_is_decimal(digits), beyond), None, text)


def _without_overflows(text: pa.Array, target: pa.DataType) -> pa.Array:
    infinite = pc.is_inf(_to_float(text, target).cast(pa.float64()))
    if not infinite.true_count:
        return text
    return pc.if_else(pc.and_not(infinite, pc.match_substring_regex(text, "[iI]")), None, text)


def _to_float(text: pa.Array, target: pa.DataType) -> pa.Array:
    return (text.cast(pa.float64()) if target == pa.float16() else text).cast(target)


@dataclass(frozen=True)
class DateFormat(ValueFormat):
    """A date, a time or both. A year of two digits is read only by a `StrptimeFormat`."""

    order: str = ""

    def canonical(self, text: pa.Array) -> pa.Array:
        found = pc.extract_regex(text, f"^(?:{self.pattern})$")
        parts = dict(zip([field.name for field in found.type], found.flatten(), strict=True))
        if "year" not in parts:
            return _clock(parts)
        month = _month_number(parts["month"]) if "name" in self.order else parts["month"]
        date = _join(parts["year"], _two_digits(month), _two_digits(parts["day"]), "-")
        real = each_or_null(lambda some: some.cast(pa.date32()), date, pa.date32())
        date = pc.if_else(real.is_valid(), date, None)
        if "hour" not in parts:
            return date
        zone = pc.replace_substring(parts["zone"], "UTC", "Z") if "zone" in parts else ""
        return _join(date, "T", _clock(parts), zone, "")

    def cast_plain(self, text: pa.Array, target: pa.DataType) -> pa.Array | None:
        if self.order != "year first" or not _same_kind(self.type, target):
            return None
        clock = _ISO_CLOCK if pa.types.is_timestamp(target) else ""
        zone = "(?:Z|[-+][01][0-9]:[0-5][0-9])" if _zone_of(target) else ""
        if matching(text, _ISO_DATE + clock + zone).null_count > text.null_count:
            return None
        try:
            return text.cast(target)
        except pa.ArrowInvalid:
            return None

    def cast(self, canonical: pa.Array, target: pa.DataType) -> pa.Array:
        # Arrow refuses more digits than the unit has, even if they are zeros.
        text = pc.replace_substring_regex(canonical, r"(?:(\.\d*[1-9])|\.)0*($|[-+Z])", r"\1\2")
        return each_or_null(lambda some: self._cast_all(some, target), text, target)

    def _cast_all(self, text: pa.Array, target: pa.DataType) -> pa.Array:
        if pa.types.is_time(target):
            return _join("1970-01-01T", text, "").cast(pa.timestamp(target.unit)).cast(target)
        if _zone_of(target) and not _zone_of(self.type):
            return pc.assume_timezone(text.cast(pa.timestamp(target.unit)), target.tz)
        return text.cast(target)


@dataclass(frozen=True)
class StrptimeFormat(DateFormat):
    """A format from the recipe. Python reads it, because Arrow takes 30 February for March."""

    def may_match(self, value: str) -> bool:
        return self._iso(value) is not None

    def canonical(self, text: pa.Array) -> pa.Array:
        encoded = text.dictionary_encode()
        distinct = [self._iso(value) for value in encoded.dictionary.to_pylist()]
        return pa.array(distinct, pa.string()).take(encoded.indices)

    def _iso(self, value: str) -> str | None:
        try:
            moment = datetime.strptime(value, self.pattern)
            moment = moment.astimezone(UTC) if moment.tzinfo else moment
        except (ValueError, OverflowError):
            return None
        if pa.types.is_timestamp(self.type):
            return moment.isoformat()
        return (moment.time() if pa.types.is_time(self.type) else moment.date()).isoformat()


TIME_OF_DAY = DateFormat("time", pa.time64("us"), _CLOCK.format(digits=9))


@functools.cache
def date_formats(year_first_only: bool) -> list[DateFormat]:
    found = []
    for order, date in list(_ORDERS.items())[: 1 if year_first_only else None]:
        note = None if order == "year first" else f"dates with the {order}"
        found.append(DateFormat(f"date, {order}", pa.date32(), date, note, order))
        for unit, digits in (("us", 6), ("ns", 9)):
            clock = f"(?:T|,? ){_CLOCK.format(digits=digits)}"
            local, zoned = f"{date}(?:{clock})?", date + clock + _ZONE
            found += [
                DateFormat(f"{unit}, {order}", pa.timestamp(unit), local, note, order),
                DateFormat(f"{unit} zoned, {order}", pa.timestamp(unit, "UTC"), zoned, note, order),
            ]
    return found


def day_order(value_format: ValueFormat | None) -> str | None:
    """The order of day and month, for a format in which they could be confused."""
    order = value_format.order if isinstance(value_format, DateFormat) else None
    return order if order in (DAY_FIRST, MONTH_FIRST) else None


def format_of(value: str, order: str) -> str | None:
    """The `strptime` format of a date that starts with two numbers in a known order."""
    if not (found := re.fullmatch(r"\d+(\D)\d+(\D)\d{4}(.*)", value)):
        return None
    first, second = ("%d", "%m") if order == DAY_FIRST else ("%m", "%d")
    clock = found[3]
    hour = "%I" if re.search("[AaPp][Mm]", clock) else "%H"
    for pattern, directive in (
        (r"(Z|[-+]\d\d(:?\d\d)?)$", "%z"),
        (r"\d+:\d+", f"{hour}:%M"),
        (r":\d+", ":%S"),
        (r"\d+", "%f"),
        ("[AaPp][Mm]", "%p"),
    ):
        clock = re.sub(pattern, directive, clock)
    return f"{first}{found[1]}{second}{found[2]}%Y{clock}"


def strptime_format(pattern: str) -> StrptimeFormat:
    directives = set(re.findall("%(.)", pattern))
    kind = pa.date32()
    if directives & set("HIMSfXcz"):
        dated = directives & set("YyGdjxc")
        kind = (
            pa.timestamp("us", "UTC" if "z" in directives else None) if dated else pa.time64("us")
        )
    return StrptimeFormat(f"format {pattern}", kind, pattern)


def _zone_of(kind: pa.DataType) -> str | None:
    return kind.tz if pa.types.is_timestamp(kind) else None


def _same_kind(a: pa.DataType, b: pa.DataType) -> bool:
    return a.id == b.id and bool(_zone_of(a)) == bool(_zone_of(b))


def _join(*parts_and_separator: pa.Array | str) -> pa.Array:
    return pc.binary_join_element_wise(*parts_and_separator)


def _two_digits(text: pa.Array) -> pa.Array:
    return pc.ascii_lpad(text, 2, "0")


def _month_number(names: pa.Array) -> pa.Array:
    short = pc.ascii_lower(pc.utf8_slice_codeunits(names, 0, 3))
    return pc.add(pc.index_in(short, pa.array(_MONTHS)), 1).cast(pa.string())


def _clock(parts: dict[str, pa.Array]) -> pa.Array:
    """A part that a value leaves out is empty, and so becomes zero."""
    hour, half = _two_digits(parts["hour"]), pc.ascii_lower(parts["half"])
    if pc.not_equal(half, "").true_count:
        number = hour.cast(pa.int64())
        morning = pc.if_else(pc.equal(number, 12), 0, number)
        shifted = pc.add(morning, pc.if_else(pc.equal(half, "p"), 12, 0))
        shifted = pc.if_else(pc.greater(number, 12), None, shifted)
        hour = pc.if_else(pc.equal(half, ""), hour, _two_digits(shifted.cast(pa.string())))
    second = _two_digits(pc.replace_substring(parts["second"], ",", "."))
    return _join(hour, _two_digits(parts["minute"]), second, ":")
