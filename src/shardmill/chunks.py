"""Rows on their way from a source, together with where each one came from."""

import bisect
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import Field

from shardmill.arrow.arrays import Ints, Mask, offsets_of
from shardmill.errors import printable, quote
from shardmill.limits import BATCH_BYTES, batch_bytes
from shardmill.options import Record
from shardmill.storage import shown

EXAMPLES_A_RULE = 4
_LONGEST_EXAMPLE = 600
_MOST_BYTES_HELD = 32 << 20


@dataclass(frozen=True)
class Origin:
    """A row's place in its source. Lines and rows count from 1."""

    path: str
    line: int | None = None
    row: int | None = None
    """For formats that have no lines."""
    member: str | None = None
    """For archives."""
    text: bytes | None = None
    """The row as the source spells it, where that is text."""

    def __str__(self) -> str:
        place = shown(self.path) + (f":{self.line}" if self.line is not None else "")
        if self.member is not None:
            place += f": {printable(self.member)}"
        return place + (f": row {self.row}" if self.row is not None else "")


@dataclass(frozen=True)
class Fault:
    """What is wrong with a row."""

    reason: str
    """Names the value and has no full stop, such as `"abc" is not a float64`."""
    column: str | None = None
    advice: str | None = None
    """A way out besides `bad_rows.max`, with no full stop, such as `Add it to null_values`."""
    found: pa.DataType | None = None
    """The value's own type, where the fault is that it does not fit its column's."""

    @classmethod
    def of(cls, value: str, why: str, column: str) -> "Fault":
        """`why` reads on from the value, and a second line of it is advice."""
        reason, _, advice = why.partition("\n")
        return cls(f"{value} {reason}", column, advice or None)


@dataclass(frozen=True)
class Reject:
    """A bad row that was set aside."""

    origin: Origin
    fault: Fault

    def __str__(self) -> str:
        column = "" if self.fault.column is None else f"column {quote(self.fault.column)}: "
        return f"{self.origin}: {column}{self.fault.reason}."

    def as_json(self, base: str, with_text: bool) -> dict[str, str | int]:
        """The text has all of the row's columns, so it is only for a caller that keeps all."""
        origin, text = self.origin, self.origin.text if with_text else None
        fields = {
            "file": origin.path.removeprefix(os.path.join(base, "")),
            "member": origin.member,
            "line": origin.line,
            "row": origin.row,
            "column": self.fault.column,
            "reason": self.fault.reason,
            "text": None if text is None else text.decode("utf-8", "backslashreplace"),
        }
        return {name: value for name, value in fields.items() if value is not None}


class Example(Record):
    """The start of a text that a row step has dropped, or of the one that it was like."""

    rule: str
    text: str | None
    step: str = ""
    is_dropped: bool = True
    pair: int | None = None
    """The same for two texts that are alike."""
    similarity: float | None = None

    @classmethod
    def of(cls, rule: str, text: pa.Scalar, **more: Any) -> "Example":
        whole = text.as_py()
        start = whole and whole[:_LONGEST_EXAMPLE] + "\u2026" * (len(whole) > _LONGEST_EXAMPLE)
        return cls(rule=rule, text=start, **more)


def first_examples(examples: Iterable[Example]) -> tuple[Example, ...]:
    by_rule: dict[object, list[Example]] = {}
    for each in examples:
        by_rule.setdefault((each.step, each.rule, each.is_dropped), []).append(each)
    return tuple(each for own in by_rule.values() for each in own[:EXAMPLES_A_RULE])


class Counts(Record):
    """Accounts for every row: read + added = written + filtered + rejected."""

    read: int = 0
    written: int = 0
    filtered: dict[str, int] = Field({})
    """By the step of `rows` that left them out, such as `0.filter`, or under `empty`."""
    rejected: int = 0
    added: dict[str, int] | None = None
    """By step, such as `0.explode`, the rows that it gave beyond one for each that came in."""
    steps: dict[str, tuple[int, int]] | None = None
    """For each step of `rows`, how many rows came in and how many went out."""
    joins: dict[str, tuple[int, int]] | None = None
    """For each `join`, how many rows had a match and how many had none."""
    rules: dict[str, dict[str, int]] | None = None
    """For each step that has rules, how many of its `filtered` rows each one dropped."""
    packed: int | None = None
    """With `output.pack`, the rows that the shards have. They hold the `written` ones."""
    notes: dict[str, dict[str, int]] = Field({})
    """By feature, how many values its ops replaced or cut, and why."""
    examples: tuple[Example, ...] = Field((), exclude=True)
    """They are not stored with a dataset, which must not hold what its recipe leaves out."""

    @classmethod
    def total(cls, parts: Iterable["Counts"]) -> "Counts":
        parts = list(parts)
        packed = [part.packed for part in parts if part.packed is not None]
        return cls(
            read=sum(part.read for part in parts),
            written=sum(part.written for part in parts),
            filtered=_add_up(part.filtered for part in parts),
            rejected=sum(part.rejected for part in parts),
            added=_add_up(part.added or {} for part in parts) or None,
            steps=_add_up_pairs([part.steps for part in parts if part.steps]) or None,
            joins=_add_up_pairs([part.joins for part in parts if part.joins]) or None,
            rules=_add_up_each([part.rules for part in parts if part.rules]) or None,
            packed=sum(packed) if packed else None,
            notes=_add_up_each([part.notes for part in parts if part.notes]),
            examples=first_examples(each for part in parts for each in part.examples),
        )

    @property
    def rows_added(self) -> int:
        return sum((self.added or {}).values())


def how_filtered(key: str) -> str:
    """Words a key of `Counts.filtered`."""
    return f"by rows.{key}" if key[0].isdigit() else f"as {key}"


def how_joined(step: str, matched: int, unmatched: int) -> str:
    """Words an entry of `Counts.joins`."""
    return f"rows.{step}: {matched:,} matched, {unmatched:,} unmatched"


def how_ruled(step: str, rules: Mapping[str, int]) -> str:
    """Words an entry of `Counts.rules`."""
    commonest = sorted(rules, key=lambda rule: -rules[rule])
    return f"rows.{step} dropped: {', '.join(f'{rule} {rules[rule]:,}' for rule in commonest)}"


def _add_up(tallies: Iterable[dict[str, int]]) -> dict[str, int]:
    total: dict[str, int] = {}
    for tally in tallies:
        for key, count in tally.items():
            total[key] = total.get(key, 0) + count
    return total


def _add_up_each(tallies: Sequence[dict[str, dict[str, int]]]) -> dict[str, dict[str, int]]:
    names = dict.fromkeys(name for tally in tallies for name in tally)
    return {name: _add_up(tally.get(name, {}) for tally in tallies) for name in names}


def _add_up_pairs(tallies: Sequence[dict[str, tuple[int, int]]]) -> dict[str, tuple[int, int]]:
    first, second = (_add_up({k: v[n] for k, v in own.items()} for own in tallies) for n in (0, 1))
    return {key: (first[key], second[key]) for key in first}


@dataclass(frozen=True)
class Chunk:
    """A batch of good rows, and the bad rows that lay among them, in source order."""

    batch: pa.RecordBatch
    locate: Callable[[int], Origin]
    """Finds a row of `batch`. It runs only for bad rows, so it may be slow the first time."""
    rejects: Sequence[Reject] = ()
    passed_over: Sequence[Counts] = ()
    """What else lay among the rows, such as empty rows and footnotes."""

    @classmethod
    def of(cls, batch: pa.RecordBatch) -> "Chunk":
        """For rows that come from no source. Each is known by its number, from 0."""
        return cls(batch, lambda row: Origin("", row=row))

    def keep(self, mask: Mask) -> "Chunk":
        if mask.all():
            return self
        # Arrow filters faster than it takes.
        locate, batch = self.locate, self.batch
        batch = batch.filter(mask) if batch.num_columns else batch.slice(0, int(mask.sum()))
        rows = np.flatnonzero(mask)
        return replace(self, batch=batch, locate=lambda row: locate(int(rows[row])))

    def take(self, rows: Ints) -> "Chunk":
        locate = self.locate
        batch = self.batch.take(rows) if self.batch.num_columns else self.batch.slice(0, len(rows))
        return replace(self, batch=batch, locate=lambda row: locate(int(rows[row])))

    def pieces(self, rows: int) -> Iterator["Chunk"]:
        """Cuts it into chunks of at most so many rows. The first has the rejects."""
        for start in range(0, max(len(self.batch), 1), rows):
            yield self.slice(start, rows)

    def slice(self, start: int, rows: int) -> "Chunk":
        """One from the first row on has the rejects."""
        locate = functools.partial(_locate_from, self.locate, start)
        batch = self.batch.slice(start, rows)
        return Chunk(batch, locate) if start else replace(self, batch=batch, locate=locate)

    def reject(self, faults: Mapping[int, Fault]) -> "Chunk":
        """Moves the given rows of the batch to the rejects."""
        if not faults:
            return self
        rejects = [Reject(self.locate(row), faults[row]) for row in sorted(faults)]
        rejects = sorted(
            [*self.rejects, *rejects],
            key=lambda reject: reject.origin.line or reject.origin.row or 0,
        )
        mask = np.ones(self.batch.num_rows, bool)
        mask[list(faults)] = False
        return replace(self, rejects=rejects).keep(mask)


def _locate_from(locate: Callable[[int], Origin], start: int, row: int) -> Origin:
    return locate(start + row)


def coalesce(chunks: Iterable[Chunk], largest_partition: int) -> Iterator[Chunk]:
    """Joins small chunks, as small files give, so that each later step runs once for many."""
    # A chunk's `locate` may hold on to the whole block that a few narrow columns came from.
    most = _MOST_BYTES_HELD // max(min(largest_partition, BATCH_BYTES), 1)
    waiting: list[Chunk] = []
    size = 0
    for chunk in chunks:
        waiting.append(chunk)
        # Each array and reject costs memory of its own, however few bytes of data it holds.
        size += chunk.batch.nbytes + 256 * (chunk.batch.num_columns + len(chunk.rejects))
        if size >= batch_bytes(chunk.batch.num_columns) // 2 or len(waiting) >= most:
            yield join_chunks(waiting)
            waiting, size = [], 0
    if waiting:
        yield join_chunks(waiting)


def join_chunks(chunks: list[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    starts = offsets_of(np.array([chunk.batch.num_rows for chunk in chunks])).tolist()
    locators = [chunk.locate for chunk in chunks]

    def locate(row: int) -> Origin:
        index = bisect.bisect_right(starts, row) - 1
        return locators[index](row - starts[index])

    batch = pa.concat_batches([chunk.batch for chunk in chunks])
    rejects = [reject for chunk in chunks for reject in chunk.rejects]
    return Chunk(batch, locate, rejects, [each for chunk in chunks for each in chunk.passed_over])
