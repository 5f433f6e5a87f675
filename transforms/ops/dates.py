"""Takes dates and times apart."""

import bisect
import datetime
import functools
from typing import Literal

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Ints
from shardmill.arrow.types import is_number
from shardmill.frameworks import Tensor, tf
from shardmill.transforms.op import Given, GraphOp, ValueType
from shardmill.transforms.tensorflow.columns import Column
from shardmill.transforms.tensorflow.context import Context
from shardmill.transforms.values import NULL_INTEGER

_IDS = {"quarter": 5, "month": 13, "day": 32, "day_of_year": 367, "weekday": 7}
_IDS |= {"hour": 24, "minute": 60, "second": 60}
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_SECONDS_PER_DAY = 86_400
_THURSDAY = 3
_ZONED_DAYS = np.arange("1900", "2200", dtype="datetime64[D]").astype(np.int64)
# The calendar repeats every 400 years.
_CYCLE = (
    np.arange("1970-01", "2370-02", dtype="datetime64[M]").astype("datetime64[D]").astype(np.int64)
)


class DatePart(GraphOp):
    """Gives one part of a date or timestamp as int64. Null stays null.

    A time with a zone is taken in that zone, by its rules from 1900 to 2200.
    """

    name = "date_part"
    version = 1

    part: Literal[
        "year", "quarter", "month", "day", "day_of_year", "weekday", "hour", "minute", "second"
    ]
    """`weekday` is 0 on Monday. `quarter`, `month`, `day` and `day_of_year` count from 1."""

    def result(self, given: Given) -> ValueType:
        element = given.type.element
        if not any(
            is_a(element) for is_a in (pa.types.is_timestamp, pa.types.is_date, pa.types.is_null)
        ):
            advice = "Declare the column as date or timestamp under columns."
            if is_number(element):
                advice = "For a time since 1970, derive a timestamp with to_timestamp or epoch_ms."
            raise self.refusal("dates or timestamps", given, advice)
        return given.type.holding(pa.int64(), _IDS.get(self.part))

    def apply(self, column: Column, context: Context) -> Column:
        element, null = context.given.type.element, np.int64(NULL_INTEGER)
        if pa.types.is_null(element):
            return column.holding(tf.fill(tf.shape(column.values), null))
        ticks = tf.where(column.nulls(), np.int64(0), column.values)
        if pa.types.is_date32(element):
            seconds = ticks * _SECONDS_PER_DAY
        else:
            seconds = ticks // _TICKS_PER_SECOND[getattr(element, "unit", "ms")]
        if zone := getattr(element, "tz", None):
            changes, offsets = _utc_offsets(zone)
            seconds += tf.gather(offsets, _places(changes, seconds))
        return column.holding(tf.where(column.nulls(), null, self._of(seconds)))

    def _of(self, seconds: Tensor) -> Tensor:
        if self.part in ("hour", "minute", "second"):
            return seconds // {"hour": 3600, "minute": 60, "second": 1}[self.part] % _IDS[self.part]
        days = seconds // _SECONDS_PER_DAY
        if self.part == "weekday":
            return (days + _THURSDAY) % 7
        cycles, day = days // _CYCLE[-1], days % _CYCLE[-1]
        month = _places(_CYCLE, day) - 1
        if self.part == "year":
            return 1970 + 400 * cycles + month // 12
        if self.part in ("day", "day_of_year"):
            return day - tf.gather(_CYCLE, month if self.part == "day" else month // 12 * 12) + 1
        return month % 12 // (3 if self.part == "quarter" else 1) + 1


def _places(starts: Ints, values: Tensor) -> Tensor:
    """For each value, how many of the sorted `starts` it has reached."""
    found = tf.searchsorted(starts, tf.reshape(values, [-1]), "right", tf.int64)
    return tf.ensure_shape(tf.reshape(found, tf.shape(values)), values.shape)


@functools.cache
def _utc_offsets(name: str) -> tuple[Ints, Ints]:
    """The seconds at which a zone's offset changes, and the offset before and after each.

    They are stored in the graph, so serving needs no database of zones.
    """
    zone = pa.lib.string_to_tzinfo(name)

    def offset(second: int) -> int:
        found = datetime.datetime.fromtimestamp(second, zone).utcoffset()
        return int(found.total_seconds()) if found else 0

    def change_after(start: int) -> int:
        day, before = range(start, start + _SECONDS_PER_DAY + 1), offset(start)
        return day[bisect.bisect_left(day, True, key=lambda second: offset(second) != before)]

    days = (_ZONED_DAYS[:1] if name == "UTC" else _ZONED_DAYS) * _SECONDS_PER_DAY
    changing = days[np.flatnonzero(np.diff(list(map(offset, days.tolist()))))]
    changes = [int(days[0]), *map(change_after, changing.tolist())]
    return np.array(changes), np.array(list(map(offset, [changes[0], *changes])))
