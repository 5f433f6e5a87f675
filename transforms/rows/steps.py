"""The steps under `rows`, which choose rows or add columns to them."""

import abc
import decimal
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, PlainSerializer, PlainValidator, model_validator

from shardmill.arrow.arrays import Ints, Mask, null_mask, offsets_of
from shardmill.arrow.conversion import as_mask, convert
from shardmill.arrow.hashing import derive, digest, hash_rows, mix, seed_from, unit_interval
from shardmill.arrow.types import is_bytes, is_number, is_sequence, is_text, type_name
from shardmill.chunks import Chunk, Example
from shardmill.errors import RecipeError, quote, under
from shardmill.limits import BATCH_BYTES
from shardmill.options import Count, OneOrMore, PlainValue, Plugin, Registry
from shardmill.transforms.regex import Pattern, for_re2
from shardmill.transforms.rows.expression import Evaluated, Sql, parsed
from shardmill.transforms.rows.lookup import Lookup
from shardmill.transforms.values import as_scalar

_COMPARISONS = {"min": "greater_equal", "max": "less_equal", "above": "greater", "below": "less"}


Seed = Annotated[int, Field(strict=True, ge=0, lt=1 << 64)]


POSITION = "\0position"
"""A column with a hash of each row's place, which rows carry if a step `goes_by_place`."""


class Piece(NamedTuple):
    """Some of the rows that a step gives."""

    chunk: Chunk
    added: int = 0
    """How many of them are beyond one for each row that came in."""
    matched: tuple[int, int] | None = None
    """How many of the rows that came in have found a match, and how many have not."""
    rules: dict[str, int] | None = None
    """How many of those each rule has dropped."""
    examples: Sequence[Example] = ()
    found: pa.RecordBatch | None = None
    """Of a step that `is_costly`, what its lookup should have in later passes."""


class RowStep(Plugin):
    """Runs before the split and the features. Several threads may call it at once.

    It is first tried on a batch with no rows, where it can raise `RecipeError` for a wrong type.
    """

    replaces: ClassVar[bool] = False
    """Whether a column that it adds may take the place of one that is there."""

    @abc.abstractmethod
    def columns(self) -> tuple[str, ...] | None:
        """The columns that it looks at. None means all."""

    def adds(self) -> tuple[str, ...]:
        """The names of the columns that `derive` makes."""
        return ()

    def derive(self, batch: pa.RecordBatch) -> Sequence[pa.Array]:
        """A column for each name in `adds`. Its type must not depend on the values."""
        return ()

    def keeps(self, batch: pa.RecordBatch) -> Mask:
        """True for each row that stays. The batch has the columns that this step adds."""
        return np.ones(len(batch), bool)

    def apply(self, chunk: Chunk, lookup: Lookup) -> Iterator[Piece] | None:
        """In place of `derive` and `keeps`, for a step that can refuse or repeat rows.

        It gives at least one piece, and the first has the rejects that it was given. `lookup` is
        empty unless the step `is_keyed`, or `is_costly` and has run before.
        """
        return None

    @property
    def repeats(self) -> bool:
        """Whether it may give several rows for one."""
        return False

    @property
    def is_keyed(self) -> bool:
        """Whether a row's result depends on the other rows of its key. See `KeyedStep`."""
        return False

    @property
    def is_costly(self) -> bool:
        """Whether a keyed step's pass should keep its results for the passes that follow."""
        return False

    @property
    def takes_text(self) -> bool:
        """Tells a source such as CSV how to read the step's columns, as does `takes_numbers`."""
        return False

    @property
    def takes_numbers(self) -> bool:
        return False

    @property
    def goes_by_place(self) -> bool:
        """Whether it needs a partition's rows in the same order in each pass."""
        return self.is_keyed


def with_column(batch: pa.RecordBatch, name: str, column: pa.Array) -> pa.RecordBatch:
    place = batch.schema.get_field_index(name)
    return batch.append_column(name, column) if place < 0 else batch.set_column(place, name, column)


def repeated(chunk: Chunk, counts: Ints, values: pa.RecordBatch, first: Ints) -> Iterator[Piece]:
    """Gives each row `counts` times, with the columns of as many `values` from its `first` on.

    In pieces, since the row's other columns may be long.
    """
    offsets, batch = offsets_of(counts), chunk.batch
    row_bytes = batch.nbytes / max(len(batch), 1) + values.nbytes / max(len(values), 1)
    step = max(int(BATCH_BYTES / max(row_bytes, 1)), 1)
    for start in range(0, max(offsets[-1], 1), step):
        places = np.arange(start, min(start + step, offsets[-1]))
        piece = chunk.take(rows := np.searchsorted(offsets, places, "right") - 1)
        batch, places = piece.batch, places - offsets[rows]
        taken = values.take(pa.array(first[rows] + places, mask=first[rows] < 0))
        for name, column in zip(taken.schema.names, taken.columns, strict=True):
            batch = with_column(batch, name, column)
        if POSITION in batch.schema.names:
            positions = derive(batch[POSITION].to_numpy(), places)
            batch = with_column(batch, POSITION, pa.array(positions))
        piece = replace(piece, batch=batch, rejects=() if start else piece.rejects)
        yield Piece(piece, added=int(np.count_nonzero(places)))


class Filter(RowStep):
    """Keeps the rows that meet every condition. A null meets only `is_null` and the `not_` ones."""

    name = "filter"

    where: Sql | None = None
    """A condition in SQL, in place of `column`. It keeps the rows for which that is true."""
    column: str | None = None
    """The one that the following conditions are about."""

    equals: PlainValue | None = None
    """A value that it must have."""

    not_equals: PlainValue | None = None
    """A value that it must not have."""

    min: PlainValue | None = None
    """The least value. Dates are written `2024-01-31`."""

    max: PlainValue | None = None
    """The greatest value."""

    above: PlainValue | None = None
    """A lower bound that is itself excluded."""

    below: PlainValue | None = None
    """An upper bound that is itself excluded."""

    in_: tuple[PlainValue, ...] | None = Field(None, alias="in")
    """Values of which it must have one."""

    not_in: tuple[PlainValue, ...] | None = None
    """Values of which it must have none."""

    is_null: bool | None = None
    """Keeps only the nulls, or only the others."""

    min_length: Count | None = None
    """The least length, in characters of text, bytes of bytes, or items of a list."""
    max_length: Count | None = None
    """The greatest length."""

    matches: Pattern | None = None
    """A regular expression in RE2's syntax, which may match anywhere in the text."""
    not_matches: Pattern | None = None
    """A regular expression that must match nowhere."""

    @model_validator(mode="after")
    def _has_a_condition(self) -> Self:
        if self.where is not None:
            if len(self.options()) > 1:
                raise ValueError("where stands alone. Put the other conditions into it")
        elif self.column is None:
            raise ValueError("a filter needs where, or a column and a condition")
        elif len(self.options()) == 1:
            raise ValueError("a filter needs a condition, such as equals, min, in or is_null")
        return self

    def columns(self) -> tuple[str, ...]:
        return (str(self.column),) if self.where is None else parsed(self.where).columns

    @property
    def takes_text(self) -> bool:
        return self.matches is not None or self.not_matches is not None

    @property
    def takes_numbers(self) -> bool:
        return any(type(getattr(self, name)) in (int, float) for name in _COMPARISONS)

    def keeps(self, batch: pa.RecordBatch) -> Mask:
        if self.where is not None:
            return as_mask(self.evaluate(batch).values)
        return np.all(list(self._conditions(batch[self.column])), 0)

    def apply(self, chunk: Chunk, lookup: Lookup) -> Iterator[Piece] | None:
        if self.where is None:
            return None
        found = self.evaluate(chunk.batch)
        kept = np.delete(as_mask(found.values), list(found.faults))
        return iter([Piece(chunk.reject(found.faults).keep(kept))])

    def evaluate(self, batch: pa.RecordBatch) -> Evaluated:
        assert self.where is not None
        with under("where"):
            found = parsed(self.where).evaluate(batch)
            if not pa.types.is_boolean(found.values.type):
                raise RecipeError(
                    f"{quote(self.where)} gives {type_name(found.values.type)}, and a condition is "
                    "true or false. Compare it with something."
                )
        return found

    def _conditions(self, column: pa.Array) -> Iterator[Mask]:
        for key, value in self._given.items():
            if key == "is_null":
                yield null_mask(column) == value
            elif key != "column":
                with under(key):
                    found = _meets(column, key.removeprefix("not_"), value)
                met = found.fill_null(False).to_numpy(zero_copy_only=False)
                yield ~met if key.startswith("not_") else met

    @functools.cached_property
    def _given(self) -> dict[str, Any]:
        """Kept, since a long list must not be converted again for each batch."""
        given = self.options()
        for key in given.keys() & {"in", "not_in", "equals", "not_equals"}:
            given[key] = _ValueSet(given[key] if key.endswith("in") else [given[key]])
        return given


class _ValueSet:
    def __init__(self, values: Sequence[Any]) -> None:
        self._values = values
        self._by_type: dict[pa.DataType, pa.Array] = {}

    def holds(self, column: pa.Array) -> pa.Array:
        if (kind := column.type) not in self._by_type:
            self._by_type[kind] = _comparable(_as_array(self._values, kind))
        return pc.is_in(_comparable(column), self._by_type[kind])


def _meets(column: pa.Array, condition: str, value: Any) -> pa.Array:
    kind = column.type
    if pa.types.is_null(kind):
        return pa.nulls(len(column), pa.bool_())
    if condition == "matches":
        if not is_text(kind):
            raise _unsuitable("a pattern", kind)
        return pc.match_substring_regex(column, for_re2(value))
    if condition.endswith("_length"):
        return pc.call_function(_COMPARISONS[condition[:3]], [_lengths(column), value])
    if condition in _COMPARISONS:
        pair = [column, _bound(value, kind, condition)]
        return pc.call_function(_COMPARISONS[condition], list(map(_comparable, pair)))
    return value.holds(column)


def _comparable(values: Any) -> Any:
    """Arrow compares no float16, and its sets tell -0.0 from 0.0."""
    if not pa.types.is_floating(values.type):
        return values
    return pc.add(values.cast(pa.float64()), 0.0)


def _lengths(column: pa.Array) -> pa.Array:
    if is_text(column.type):
        return pc.utf8_length(column)
    if is_bytes(column.type):
        return pc.binary_length(column)
    if is_sequence(column.type):
        return pc.list_value_length(column)
    raise _unsuitable("a length", column.type)


def _bound(value: Any, kind: pa.DataType, condition: str) -> pa.Scalar:
    if (exact := _as_scalar(value, kind)) is not None:
        return exact
    if pa.types.is_integer(kind) and np.isfinite(float(value)):
        # Rounding the bound the right way keeps large integers from being compared as floats.
        rounding = decimal.ROUND_CEILING if condition in ("min", "below") else decimal.ROUND_FLOOR
        return pa.scalar(decimal.Decimal(value).to_integral(rounding))
    return pa.scalar(float(value))


def _as_scalar(value: Any, kind: pa.DataType) -> pa.Scalar | None:
    """None for a number that the type cannot hold."""
    scalar = as_scalar(value, kind)
    if scalar is None and not (is_number(kind) and type(value) in (int, float)):
        raise _unsuitable(quote(value), kind)
    return scalar


def _as_array(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """`_as_scalar` for many values at once, without the numbers that the type cannot hold."""
    suiting = (int, float) if is_number(kind) else (bool,) if pa.types.is_boolean(kind) else (str,)
    for value in values:
        if type(value) not in suiting:
            raise _unsuitable(quote(value), kind)
    if not values:
        return pa.array([], kind)
    converted, lost = convert(pa.array(list(map(str, values)) if is_number(kind) else values), kind)
    left = [values[place] for place in np.flatnonzero(lost).tolist()]
    if left and not is_number(kind):
        raise _unsuitable(quote(left[0]), kind)
    whole = [int(value) for value in left if type(value) is float and value.is_integer()]
    return pa.concat_arrays([converted.filter(~lost), _as_array(whole, kind)])


def _unsuitable(what: str, kind: pa.DataType) -> RecipeError:
    has_zone = pa.types.is_timestamp(kind) and kind.tz
    dates = "times with a zone, as 2024-01-31T00:00:00Z" if has_zone else "dates as 2024-01-31"
    return RecipeError(
        f"{what} does not suit a column of type {type_name(kind)}. Write text in quotes, numbers "
        f"without, and {dates}, or declare the column's type under columns."
    )


class Sample(RowStep):
    """Keeps each row with a chance of `fraction`, the same rows in every run."""

    name = "sample"

    fraction: Annotated[float, Field(gt=0, le=1)]
    """The share of the rows to keep."""

    seed: Seed = 0
    """Another one picks other rows."""

    by: OneOrMore | None = None
    """Rows that agree in these columns are kept or left together. By default a row goes by its file
    and position, so the choice holds until that file changes.
    """

    def columns(self) -> tuple[str, ...]:
        return self.by or ()

    @property
    def goes_by_place(self) -> bool:
        return self.by is None

    def keeps(self, batch: pa.RecordBatch) -> Mask:
        by = self.by and batch.select(self.by).columns
        hashes = hash_rows(by, 0) if by else batch[POSITION].to_numpy()
        # Mixed again, so that a sample is independent of a split by the same columns.
        return unit_interval(mix(hashes ^ seed_from("sample", self.seed))) < self.fraction


ROW_STEPS: Registry[RowStep] = Registry("row step", RowStep, "shardmill.transforms.rows")

RowSteps = tuple[
    Annotated[RowStep, PlainValidator(ROW_STEPS.parse), PlainSerializer(Plugin.as_entry)], ...
]


Steps = tuple[RowStep, ...]


def key_of(steps: Sequence[RowStep]) -> str:
    """The same for steps that choose the same rows, and empty for no steps."""
    return digest([step.as_entry() for step in steps]) if steps else ""
