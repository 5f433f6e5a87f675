"""The step that adds the columns of another source's matching rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from shardmill.arrow.conversion import convert
from shardmill.chunks import Chunk
from shardmill.errors import RecipeError, under
from shardmill.options import OneOrMore
from shardmill.transforms.rows.database import scratch
from shardmill.transforms.rows.expression import readable
from shardmill.transforms.rows.join_table import TIME, Comparison, JoinTable
from shardmill.transforms.rows.keyed import Exchanged, KeyedStep, with_times
from shardmill.transforms.rows.lookup import ID, Lookup, Matches, places_of
from shardmill.transforms.rows.sourced import SourcedStep
from shardmill.transforms.rows.steps import Piece, repeated, with_column

_MATCHES = """
    select rows.id, rows.item, others.id as rank, others.* exclude (id, key, rest{})
    from rows {} on rows.key = others.key and rows.rest = others.rest {}
"""
_BY_KEY = _MATCHES.format("", "join others", "")
_AS_OF = _MATCHES.format(
    ", time",
    """asof join (
        from others qualify row_number() over (partition by key, rest, time order by id desc) = 1
    ) as others""",
    "and rows.time >= others.time",
)
_FIRST_REPEAT = """
    select first, min(id) as second from others join (
        select key, rest, min(id) as first from others group by key, rest having count(*) > 1
    ) using (key, rest)
    where id > first group by first order by second limit 1
"""


class RepeatedKey(Exception):
    """Has the ids of two rows of the joined source."""


class Join(SourcedStep, KeyedStep):
    """Adds the columns of the row of another source that has the same key.

    Null and NaN match nothing. Integer keys match floats and text that are spelt the same, so 5
    matches 5.0 and "5", but not "05". The recipe's `columns` also declares the types of the joined
    columns, and of the key on both sides. A build counts the rows with and without a match.

    It is an error to use a name that both sides have, so give the join a `prefix` or list its
    `columns`. A bad row in the joined source fails the build whatever `bad_rows` says, because it
    could belong to many rows.

    A source whose needed columns take at most 256 MiB in memory is broadcast to all workers, and
    costs no further pass. When it changes, the next build reads all rows again. A larger one costs
    a pass, as a window does. An unbounded source takes only a broadcast join, which is read each
    time that the stream starts.
    """

    name = "join"

    by: OneOrMore
    """The key. The source may have each only once, unless there is `as_of` or `many`."""
    source_by: OneOrMore | None = None
    """The source's names for the key, if they differ."""
    how: Literal["left", "inner"] = "left"
    """A row with no match gets nulls, or with `inner` is left out."""
    columns_: OneOrMore | None = Field(None, alias="columns")
    """The source's columns to add. By default those that the recipe uses."""
    prefix: str = ""
    """Goes before the names of those columns."""
    as_of: str | None = None
    """A column of times. The match is the source's last row at or before the row's time, and of
    equal times the one that comes last in the source.
    """
    source_as_of: str | None = None
    """The source's name for that column, if it differs. With this or a `prefix`, the match's own
    time is a column too.
    """
    many: bool = False
    """Gives a row for each match, in the source's order."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if len(self.source_keys) != len(self.by):
            raise RecipeError("this needs as many names as by has.", ("source_by",))
        if self.as_of is not None and self.many:
            raise RecipeError("as_of gives one match for a row. Leave one out.", ("many",))
        if self.as_of is None and self.source_as_of is not None:
            raise RecipeError("this needs as_of, the rows' own time.", ("source_as_of",))
        return self

    @property
    def source_keys(self) -> tuple[str, ...]:
        return self.source_by or self.by

    @property
    def source_time(self) -> str | None:
        return self.source_as_of or self.as_of

    @property
    def has_unique_keys(self) -> bool:
        return self.as_of is None and not self.many

    @property
    def keeps_every_row(self) -> bool:
        """With `as_of`, a row whose time is unreadable is bad."""
        return self.has_unique_keys and self.how == "left"

    @property
    def source_columns(self) -> dict[str, str]:
        return {self.prefix + name: name for name in self.columns_ or ()}

    def named_in_source(self) -> dict[str, Sequence[str]]:
        return {
            "source_by" if self.source_by else "by": self.source_keys,
            "source_as_of" if self.source_as_of else "as_of": [*filter(None, [self.source_time])],
            "columns": self.columns_ or (),
        }

    def columns(self) -> tuple[str, ...]:
        return (*self.by, *filter(None, [self.as_of]))

    def adds(self) -> tuple[str, ...]:
        return tuple(self.source_columns)

    @property
    def repeats(self) -> bool:
        return self.many

    @property
    def is_keyed(self) -> bool:
        return self._table is not None and not self._table.is_whole

    def comparison(self, rows: pa.Schema) -> Comparison:
        timed = with_time(Chunk.of(pa.RecordBatch.from_pylist([], rows)), self.as_of)
        return Comparison.of(timed.batch.schema, self.by, self.table.rows.schema)

    def exchanged(self, chunk: Chunk) -> pa.RecordBatch:
        batch = with_time(chunk, self.as_of).batch
        comparison = Comparison.of(batch.schema, self.by, self.table.rows.schema)
        found = comparison.comparable([batch[name] for name in self.by], batch)
        can_match = found.pop("can_match")
        return pa.record_batch(places_of(batch) | found).filter(can_match)

    def exchanged_other(self, rows: pa.RecordBatch, comparison: Comparison) -> pa.RecordBatch:
        """Of the source's own rows, which have the table's columns and ids."""
        found = comparison.comparable(self.table.keys_in(rows), rows)
        can_match = found.pop("can_match")
        added = {f"a{number}": readable(rows[name]) for number, name in enumerate(self.adds())}
        return pa.record_batch({"id": rows[ID]} | added | found).filter(can_match)

    def resolve(self, rows: Exchanged, others: Exchanged) -> Iterator[pa.RecordBatch]:
        if next(others.batches(), None) is None:
            return
        with scratch(self.name) as database:
            database.load("others", others.batches())
            if self.has_unique_keys:
                for repeat in next(database.read(_FIRST_REPEAT)).to_pylist():
                    raise RepeatedKey(repeat["first"], repeat["second"])
            if next(rows.batches(), None) is None:
                return
            database.load("rows", rows.batches())
            for batch in database.read(_BY_KEY if self.as_of is None else _AS_OF):
                found = {name: batch[name] for name in ("id", "item", "rank")}
                for number, name in enumerate(self.adds()):
                    values, kind = batch[f"a{number}"], self.table.rows[name].type
                    is_empty = values.null_count == len(values)
                    found[f"a{number}"] = (
                        pa.nulls(len(values), kind) if is_empty else convert(values, kind)[0]
                    )
                yield pa.record_batch(found)

    def apply(self, chunk: Chunk, lookup: Lookup) -> Iterator[Piece]:
        for piece, matches in self._matches(chunk, lookup):
            is_matched = matches.counts > 0
            counted = int(is_matched.sum()), int((~is_matched).sum())
            if self.many:
                counts = np.maximum(matches.counts, int(self.how == "left"))
                first = np.where(is_matched, matches.first, -1)
                for each in repeated(piece, counts, matches.found.select(self.adds()), first):
                    yield each._replace(matched=counted)
                    counted = 0, 0
            else:
                piece = with_matches(piece, matches, self.adds())
                yield Piece(piece.keep(is_matched) if self.how == "inner" else piece, 0, counted)

    def _matches(self, chunk: Chunk, lookup: Lookup) -> Iterator[tuple[Chunk, Matches]]:
        if not (self.is_keyed and len(chunk.batch)):
            yield matched(chunk, self.table, self.by, self.as_of)
            return
        timed, own = with_time(chunk, self.as_of), chunk.batch.schema.names
        names = {f"a{number}": name for number, name in enumerate(self.adds())}
        nothing = self.table.rows.select(self.adds()).slice(0, 0).rename_columns(list(names))
        for piece, matches in lookup.pieces(replace(timed, batch=timed.batch.select(own)), nothing):
            found = matches.found.select(list(names)).rename_columns(self.adds())
            yield piece, matches._replace(found=found)


def with_time(chunk: Chunk, name: str | None) -> Chunk:
    with under("as_of"):
        return chunk if name is None else with_times(chunk, name, TIME)


def matched(
    chunk: Chunk, table: JoinTable, by: Sequence[str], as_of: str | None
) -> tuple[Chunk, Matches]:
    timed = with_time(chunk, as_of)
    own = timed.batch.select(chunk.batch.schema.names)
    return replace(timed, batch=own), table.match(timed.batch, by)


def with_matches(chunk: Chunk, matches: Matches, names: Sequence[str]) -> Chunk:
    batch = chunk.batch
    for name, column in zip(names, matches.take(names), strict=True):
        batch = with_column(batch, name, column)
    return replace(chunk, batch=batch)
