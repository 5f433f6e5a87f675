"""Steps whose result for a row depends on the other rows of its key.

Such a step takes one more pass, in which rows are exchanged by key. What `resolve` finds goes back
to the rows' tasks. Later passes read the sources again, and `apply` looks each row up. So rows keep
their order and their origin, and only the columns that the step needs are moved.
"""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Array, Ints, Mask, null_mask
from shardmill.arrow.hashing import Hashes, fingerprint_rows, mix
from shardmill.arrow.types import is_number, is_text, type_name
from shardmill.chunks import Chunk
from shardmill.errors import RecipeError, quote
from shardmill.transforms.rows.expression import Expression, parsed
from shardmill.transforms.rows.steps import RowStep


class Exchanged(Protocol):
    """The rows of a bucket."""

    def batches(self) -> Iterator[pa.RecordBatch]: ...

    def by_key(self) -> Iterator[tuple[pa.RecordBatch, Hashes]]: ...


class KeyedStep(RowStep):
    @property
    def is_keyed(self) -> bool:
        return True

    @abc.abstractmethod
    def exchanged(self, chunk: Chunk) -> pa.RecordBatch:
        """The rows to exchange, with the columns of `places_of` and those of `keys_of`."""

    @abc.abstractmethod
    def resolve(self, rows: Exchanged, others: Exchanged) -> Iterator[pa.RecordBatch]:
        """What it finds in a bucket, with the columns of `places_of`. `others` are a join's."""


def keys_of(columns: Sequence[pa.Array], rows: int) -> dict[str, Hashes]:
    """128 bits that stand for each row's key: `key`, which chooses its bucket, and `rest`."""
    if not columns:
        return {"key": np.zeros(rows, np.uint64), "rest": np.zeros(rows, np.uint64)}
    if len(columns) == 1 and pa.types.is_integer((column := columns[0]).type):
        values = column.fill_null(0).to_numpy().astype(np.uint64)
        return {"key": mix(values), "rest": null_mask(column).astype(np.uint64)}
    return dict(zip(("key", "rest"), fingerprint_rows(list(columns)).T, strict=True))


def has_values(columns: Sequence[pa.Array], rows: int) -> Mask:
    """False for a row with a null or NaN in any of them."""
    found = np.ones(rows, bool)
    for column in columns:
        found &= ~column.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    return found


def with_times(chunk: Chunk, name: str, under: str) -> Chunk:
    """Adds a column of times under another name. Text that spells no time makes a bad row."""
    column, faults = chunk.batch[name], {}
    if is_text(column.type):
        found = _as_timestamp(name).evaluate(chunk.batch)
        column, faults = found.values, found.faults
    elif not (is_number(column.type) or is_moment(column.type) or pa.types.is_null(column.type)):
        raise RecipeError(
            f"{quote(name)} must have dates, timestamps or numbers, and has "
            f"{type_name(column.type)}."
        )
    advice = "Declare the column as timestamp, or as a number"
    faults = {row: replace(fault, advice=advice) for row, fault in faults.items()}
    return replace(chunk, batch=chunk.batch.append_column(under, column)).reject(faults)


def _as_timestamp(name: str) -> Expression:
    return parsed('"{}"::timestamptz'.format(name.replace('"', '""')))


def is_moment(kind: pa.DataType) -> bool:
    return pa.types.is_timestamp(kind) or pa.types.is_date(kind)


def time_unit(*kinds: pa.DataType) -> pa.DataType:
    """A type that orders the values of all, and that NumPy has as plain numbers."""
    if any(map(is_moment, kinds)):
        return pa.timestamp("ns" if "ns" in (getattr(k, "unit", "") for k in kinds) else "us")
    are_whole = all(pa.types.is_integer(each) or pa.types.is_null(each) for each in kinds)
    return pa.int64() if are_whole and pa.uint64() not in kinds else pa.float64()


def as_numbers(times: pa.Array, unit: pa.DataType) -> Array:
    """A time with a zone counts in UTC, and a null as 0."""
    times = times.cast(unit, safe=False)
    return (times.view(pa.int64()) if is_moment(unit) else times).fill_null(0).to_numpy()


def bisect(values: Array, wanted: Array, low: Ints, high: Ints, side: str) -> Ints:
    """As `np.searchsorted`, for each wanted value within its own range of sorted values."""
    low, high = low.copy(), high.copy()
    rows = np.flatnonzero(low < high)
    while len(rows):
        middle = (low[rows] + high[rows]) >> 1
        is_after = (np.less if side == "left" else np.less_equal)(values[middle], wanted[rows])
        low[rows[is_after]], high[rows[~is_after]] = middle[is_after] + 1, middle[~is_after]
        rows = rows[low[rows] < high[rows]]
    return low
