"""Assigns each row to a split by its own values, so that new data moves no old row."""

import datetime
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BeforeValidator, Field, model_validator

from shardmill.arrow.arrays import Ints, null_mask
from shardmill.arrow.hashing import hash_rows, unit_interval
from shardmill.arrow.types import is_number, is_text, type_name
from shardmill.chunks import Fault
from shardmill.errors import DataError, RecipeError, quote, under
from shardmill.io_connectors.source import TRAIN
from shardmill.options import OneOrMore, Options, PlainValue, SplitName, is_split_name
from shardmill.transforms.rows.steps import Seed
from shardmill.transforms.values import as_scalar

MAX_SPLITS = 100

_LEFT_OUT = -1
_FORMS = {"fractions": {"by", "seed"}, "column": {"names"}, "time": {"before", "rest"}}
"""The key that chooses a way to split, and the keys that go with it."""


def _keys_as_text(names: object) -> object:
    if not isinstance(names, Mapping):
        return names
    return {str(key).lower() if isinstance(key, bool) else str(key): v for key, v in names.items()}


def _as_text(bound: object) -> object:
    return bound.isoformat() if isinstance(bound, datetime.date) else bound


class Assignment(NamedTuple):
    splits: Sequence[str]
    owners: Ints
    """For each row the position of its split, or -1 if it has none."""
    faults: Mapping[int, Fault] = {}


class Split(Options):
    """Divides the rows by a hash with `fractions`, by a `column`, or by `time`."""

    by: OneOrMore | None = None
    """Rows that agree in these columns share a split. By default all columns of the sources."""
    fractions: dict[SplitName, Annotated[float, Field(gt=0, le=1)]] | None = None
    """Each split's share of the rows. They must add up to 1."""
    seed: Seed = 0
    """Another one divides the rows differently."""

    column: str | None = None
    """Its value is the name of the row's split. There may be 100 splits. A null is a bad row, and
    so is a value that cannot name a folder.
    """
    names: Annotated[dict[str, SplitName], BeforeValidator(_keys_as_text)] | None = None
    """The split of each value of `column`. A row with any other value is bad. An unbounded source
    needs this.
    """
    time: str | None = None
    """A column of dates, timestamps or numbers. A row with no time is bad."""
    before: dict[SplitName, Annotated[PlainValue, BeforeValidator(_as_text)]] | None = None
    """For each split, the time at which it ends. A row at that time belongs to the next one. A time
    with no zone is in the column's.
    """
    rest: SplitName | None = None
    """The split of the rows from the last of those times on. By default they are left out and
    counted.
    """

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        given = self.options()
        if len(forms := given.keys() & _FORMS.keys()) != 1:
            raise RecipeError("a split has one of the keys fractions, column and time.")
        (form,) = forms
        for key in given.keys() - {form} - _FORMS[form]:
            raise RecipeError(f"a split with {form} does not take this key.", (key,))
        if form == "time" and not self.before:
            raise RecipeError("say when each split ends, as in before: {train: 2024-06-01}.")
        if self.names == {}:
            raise RecipeError("this cannot be empty.", ("names",))
        total = sum((self.fractions or {}).values())
        if form == "fractions" and not math.isclose(total, 1, abs_tol=1e-6):
            raise RecipeError(
                f"the fractions add up to {total:g} and must add up to 1. To leave rows out, "
                "use sample under rows.",
                at=("fractions",),
            )
        return self

    @property
    def is_hashed(self) -> bool:
        return self.fractions is not None

    @property
    def is_open(self) -> bool:
        """Whether only the data tells which splits there are."""
        return self.column is not None and self.names is None

    @property
    def columns(self) -> tuple[str, ...] | None:
        """Those that it looks at. None means all."""
        return self.by if self.is_hashed else (getattr(self, self.key_of_columns),)

    @property
    def key_of_columns(self) -> str:
        return "by" if self.is_hashed else "time" if self.column is None else "column"

    @property
    def declared(self) -> list[str]:
        """The splits that the recipe names."""
        named = (
            *(self.fractions or ()),
            *(self.names or {}).values(),
            *(self.before or ()),
            self.rest,
        )
        return list(dict.fromkeys(filter(None, named)))

    def assign(self, columns: Sequence[pa.Array]) -> Assignment:
        """Raises `RecipeError` for a column of the wrong type, even if it has no rows."""
        if self.fractions is not None:
            return self._by_hash(self.fractions, columns)
        return self._by_time(columns[0]) if self.column is None else self._by_value(columns[0])

    def _by_hash(self, fractions: Mapping[str, float], columns: Sequence[pa.Array]) -> Assignment:
        """With train last, a change to its share moves no row between the others."""
        splits = sorted(fractions, key=lambda name: (name == TRAIN, name))
        ends = np.cumsum([fractions[name] for name in splits])
        hashes = hash_rows(list(columns), self.seed, loosely=self.by is None)
        return Assignment(splits, np.searchsorted(ends[:-1], unit_interval(hashes), "right"))

    def _by_value(self, column: pa.Array) -> Assignment:
        kind = column.type
        if not any(
            is_a(kind) for is_a in (is_text, is_number, pa.types.is_boolean, pa.types.is_null)
        ):
            problem = (
                f"a column that names splits has text or numbers, and this has {type_name(kind)}."
            )
            raise RecipeError(f"{problem} For dates, split by time.", ("column",))
        encoded = column.cast(pa.string()).dictionary_encode("encode")
        values = encoded.dictionary.to_pylist()
        own = [self._split_named(value) for value in values]
        splits = sorted(set(filter(None, own)))
        refuse_too_many(splits)
        positions = np.array([splits.index(name) if name else _LEFT_OUT for name in own], np.int64)
        owners, faults = positions[indices := encoded.indices.to_numpy()], {}
        for row in np.flatnonzero(owners == _LEFT_OUT).tolist():
            shown = "null" if (value := values[indices[row]]) is None else quote(value)
            advice = (
                "Leave such rows out with a filter" if value is None else "Add it to split.names"
            )
            faults[row] = Fault(f"{shown} names no split", self.column, advice)
        return Assignment(splits, owners, faults)

    def _split_named(self, value: str | None) -> str | None:
        if self.names is None:
            return value if value and is_split_name(value) else None
        return None if value is None else self.names.get(value)

    def _by_time(self, column: pa.Array) -> Assignment:
        assert self.before is not None
        missing = null_mask(column) | _is_nan(column)
        fault = Fault("a row needs a time to have a split", self.time, "Leave it out with a filter")
        faults = dict.fromkeys(np.flatnonzero(missing).tolist(), fault)
        if pa.types.is_null(column.type):
            return Assignment([], np.full(len(column), _LEFT_OUT), faults)
        # A bound may then have a time of day.
        column = column.cast(pa.timestamp("ms")) if pa.types.is_date(column.type) else column
        bounds = {name: _bound(name, value, column.type) for name, value in self.before.items()}
        splits = sorted(bounds, key=lambda name: bounds[name].as_py())
        if len(set(bounds.values())) < len(bounds):
            raise RecipeError(
                "two splits end at the same time, so one would be empty.", ("before",)
            )
        passed = (pc.greater_equal(column, bound).fill_null(False) for bound in bounds.values())
        owners: Ints = np.stack([each.to_numpy(zero_copy_only=False) for each in passed]).sum(0)
        is_later = owners == len(splits)
        if self.rest not in splits:
            splits += filter(None, [self.rest])
        owners[is_later] = splits.index(self.rest) if self.rest else _LEFT_OUT
        return Assignment(splits, np.where(missing, _LEFT_OUT, owners), faults)


def refuse_too_many(splits: Sequence[str]) -> None:
    if len(splits) > MAX_SPLITS:
        raise DataError(
            f"split.column has more than the limit of {MAX_SPLITS} values, and each is a split. To "
            "keep the rows of one key together, use by and fractions."
        )


def _is_nan(column: pa.Array) -> Any:
    is_float = pa.types.is_floating(column.type)
    return is_float and np.isnan(column.to_numpy(zero_copy_only=False))


def _bound(split: str, value: Any, kind: pa.DataType) -> pa.Scalar:
    """A time with no zone is taken in the column's."""
    is_time = pa.types.is_timestamp(kind)
    if not (is_time or is_number(kind)):
        raise RecipeError(
            f"this takes dates, timestamps or numbers, and the column is {type_name(kind)}. "
            "Declare it as date or timestamp under columns.",
            ("time",),
        )
    if (bound := as_scalar(value, kind)) is not None:
        return bound
    if is_time and kind.tz and (local := as_scalar(value, pa.timestamp(kind.unit))) is not None:
        return pc.assume_timezone(local, kind.tz, ambiguous="earliest", nonexistent="latest")
    advice = "Write it as 2024-01-31 or 2024-01-31T12:00:00."
    if not is_time:
        advice = "Write such a number, or derive a timestamp with to_timestamp or epoch_ms."
    with under("before", split):
        raise RecipeError(f"{quote(value)} does not suit a column of {type_name(kind)}. {advice}")
