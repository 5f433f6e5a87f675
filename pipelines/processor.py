"""Turns a chunk of source rows into rows of features, rejects and counts.

`build`, streams, `stream()`, `preview`, serving and the PTransforms all do that here. The work has
two halves: `select` runs the row steps, and `apply` runs the transform. A pass for statistics
needs only the first, and serving only the second.
"""

import functools
import itertools
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Mask
from shardmill.arrow.conversion import convert
from shardmill.arrow.hashing import digest, mix, seed_from
from shardmill.arrow.types import type_name
from shardmill.chunks import Chunk, Counts, Reject
from shardmill.errors import RecipeError, list_names, quote
from shardmill.io_connectors.source import TRAIN
from shardmill.transforms.op import FOLD
from shardmill.transforms.rows.dedup import Dedup, Deduplication
from shardmill.transforms.rows.group import Group
from shardmill.transforms.rows.join import Join
from shardmill.transforms.rows.keyed import KeyedStep
from shardmill.transforms.rows.lookup import ID, ITEM, Lookup
from shardmill.transforms.rows.sourced import SourcedStep
from shardmill.transforms.rows.split import Assignment, Split
from shardmill.transforms.rows.steps import (
    POSITION,
    Filter,
    Piece,
    RowStep,
    Steps,
    key_of,
    with_column,
)
from shardmill.transforms.rows.window import Window
from shardmill.transforms.transform import FittedTransform
from shardmill.transforms.variants import SharedCopy
from shardmill.units import count_of

Lookups = Mapping[str, Lookup]
"""What each keyed step has found, by the key of the steps up to it."""
NO_SPLIT = "later than every split"
NO_LOOKUPS: Lookups = types.MappingProxyType({})


_NOTHING = Lookup()


@dataclass(frozen=True)
class Processed:
    inputs: Chunk
    """The source rows that are left, and the rejects."""
    counts: Counts
    rows: pa.RecordBatch | None = None
    """What the transform has made of each input."""
    found: Sequence[tuple[str, pa.RecordBatch]] = ()
    """What costly steps have found, each with the key of its lookup."""

    @property
    def rejects(self) -> Sequence[Reject]:
        return self.inputs.rejects


@dataclass(frozen=True)
class Processor:
    """It keeps no state, so several threads may use it."""

    schema: pa.Schema
    """Of the sources' own columns."""
    steps: Steps = ()
    """The row steps that all variants share."""
    selections: Mapping[str, Steps] = field(default_factory=dict)
    """By variant, its further row steps."""
    split: Split | None = None
    source_splits: Sequence[str | None] = (None,)
    """For each source, the split that it is all in, if there is one."""
    kept_as_text: frozenset[str] = frozenset()
    """Columns of numbers that are read as text, for the sake of codes such as `00501`."""
    step_schemas: Sequence[pa.Schema] = ()
    """The columns after each shared step, as the plan has found them."""
    further_steps: Sequence[Steps] = ()
    """Each distinct list of steps that a variant or its statistics have after the shared ones."""
    folded_split: str | None = None
    """The split whose rows get a value in the column `FOLD`, if an op takes that."""
    skipped: frozenset[int] = frozenset()
    """The numbers of steps that it does not run."""
    transform: FittedTransform | SharedCopy | None = None
    features: Sequence[str] | None = None
    """The ones to make, if not all."""

    @classmethod
    def of(cls, transform: FittedTransform, features: Sequence[str] | None = None) -> "Processor":
        """For rows that have been chosen already."""
        return cls(transform.input_schema, transform=transform, features=features)

    @classmethod
    def serving(
        cls,
        transform: FittedTransform,
        features: Sequence[str] | None = None,
        given: Collection[str] = (),
    ) -> "Processor":
        """For raw rows, of the columns in its `schema`. It derives and joins the others.

        Joined columns that are `given` come with the rows.
        """
        names = transform.chains if features is None else features
        columns = dict.fromkeys(
            column for name in names for column in transform.chains[name].columns
        )
        steps: Steps = ()
        if derivations := transform.archive.description.derivations:
            steps, schema = derivations.way_to(columns, transform.archive.joined_table, given)
        else:
            schema = pa.schema(map(transform.input_schema.field, columns))
        return cls(schema, steps, transform=transform, features=list(names))

    @property
    def tables_key(self) -> str:
        """Changes with the rows of the steps' sources, unless keyed. Empty if there are none."""
        keys = [step.table.key for step in self.steps if isinstance(step, SourcedStep)]
        return digest(keys) if any(keys) else ""

    def up_to(self, steps: Steps) -> "Processor":
        """For a pass that runs only some steps, and so may lack the columns that follow them."""
        return replace(self, steps=steps, split=None, further_steps=(), folded_split=None)

    def before(self, steps: Steps) -> "Processor":
        """For the pass of the last of `steps`, which leaves out the joins that it does not need."""
        needed, skipped = set((self.split and self.split.columns) or ()), set()
        for number, step in reversed(list(enumerate(steps))):
            is_idle = isinstance(step, Join) and step.keeps_every_row and step is not steps[-1]
            if is_idle and needed.isdisjoint(step.adds()):
                skipped.add(number)
            else:
                needed.update(step.columns() or (name for own in steps for name in own.adds()))
        return replace(self.up_to(steps[:-1]), skipped=frozenset(skipped))

    def process(
        self,
        chunk: Chunk,
        lookups: Lookups = NO_LOOKUPS,
        source: int | None = None,
        recall: Callable[[Chunk], Iterable[Chunk]] | None = None,
    ) -> Iterator[Processed]:
        """Both halves, in pieces whose features fit in memory. There is at least one.

        `recall` gives the selected rows with what an earlier pass has decoded of them.
        """
        transform = self.transform
        assert transform is not None
        for selected in self.select(chunk, lookups, source):
            inputs, own = selected.inputs, range(selected.inputs.batch.num_columns)
            parts = recall(inputs) if recall else [inputs]
            cut = functools.partial(transform.decoder.pieces, most_rows=transform.rows_at_a_time)
            for number, piece in enumerate(itertools.chain.from_iterable(map(cut, parts))):
                done = self.apply(piece, lookups)
                counts = done.counts if number else Counts.total([selected.counts, done.counts])
                if piece.batch.num_columns > len(own):
                    done = replace(
                        done, inputs=replace(done.inputs, batch=done.inputs.batch.select(own))
                    )
                yield replace(done, counts=counts)

    def select(
        self, chunk: Chunk, lookups: Lookups = NO_LOOKUPS, source: int | None = None
    ) -> Iterator[Processed]:
        """Counts the chunk's rows and its rejects, and runs the shared row steps.

        If it gives several results, only their counts' total adds up. With
        the number of the chunk's `source`, it also takes out the rows that have no split.
        """
        counts = [Counts(read=len(chunk.batch) + len(chunk.rejects)), *chunk.passed_over]
        log = _Log(counts)
        for piece in self._after_steps(0, replace(chunk, passed_over=()), lookups, log):
            piece = self._with_a_split(source, piece, counts)
            piece = self._with_folds(source, self._without_failing_conditions(piece, lookups))
            total = Counts.total([*counts, Counts(rejected=len(piece.rejects))])
            yield Processed(piece, total, found=log.found)
            log.found = []
            counts.clear()

    def _after_steps(
        self, number: int, chunk: Chunk, lookups: Lookups, log: "_Log"
    ) -> Iterator[Chunk]:
        """Runs the steps from one on."""
        while number in self.skipped:
            number += 1
        if number == len(self.steps):
            yield chunk
            return
        step, steps = self.steps[number], self.steps[: number + 1]
        key, rows = f"{number}.{step.name}", len(chunk.batch)
        has_lookup = step.is_keyed or (step.is_costly and lookups)
        lookup = lookups.get(key_of(steps), _NOTHING) if has_lookup else _NOTHING
        if (pieces := step.apply(chunk, lookup)) is None:
            chunk = replace(chunk, batch=self._with_added_columns(number, chunk.batch))
            pieces = iter([Piece(chunk.keep(self._keeps(steps, chunk.batch, lookups)))])
        unaccounted, piece = rows + len(chunk.rejects), next(pieces)
        log.counts.append(Counts(steps={key: (rows, 0)}))
        for following in itertools.chain(pieces, [None]):
            given, added = piece.chunk, piece.added
            unaccounted -= len(given.batch) + len(given.rejects) - added
            own = Counts(
                filtered={key: unaccounted} if following is None else {},
                added={key: added} if added else None,
                steps={key: (0, len(given.batch))},
                joins=piece.matched and {key: piece.matched},
                rules={key: piece.rules} if piece.rules else None,
                examples=tuple(each.model_copy(update={"step": key}) for each in piece.examples),
            )
            log.counts.append(own)
            if piece.found:
                log.found.append((key_of(steps), piece.found))
            given = log.numbered(number, given) if step.repeats else given
            yield from self._after_steps(number + 1, given, lookups, log)
            piece = following or piece

    def exchanged(self, step: KeyedStep, source: int, chunk: Chunk) -> pa.RecordBatch:
        """What a keyed step exchanges of rows that have been through the steps before it."""
        if isinstance(step, Dedup) and step.by is None:
            names = (name for name in chunk.batch.schema.names if name not in (ID, ITEM, POSITION))
            step = step.model_copy(update={"by": tuple(sorted(names))})
        if isinstance(step, Window) and step.per_split:
            splits, owners, _ = self.assign(source, chunk.batch)
            parts = [
                _apart(step.exchanged(chunk.keep(owners == number)), split)
                for number, split in enumerate([None, *splits], -1)
            ]
            return pa.concat_batches(parts)
        rows = step.exchanged(chunk)
        # A held-out row must not become part of a training row.
        return _apart(rows, self._own_split(source)) if isinstance(step, Group) else rows

    def _own_split(self, source: int) -> str | None:
        return self.source_splits[source] or (None if self.split else TRAIN)

    def _with_folds(self, source: int | None, chunk: Chunk) -> Chunk:
        """By place, since a hash of the values would put the rows of one target into one fold."""
        if self.folded_split is None:
            return chunk
        batch, folds = chunk.batch, pa.nulls(len(chunk.batch), pa.int64())
        # The rows of an unbounded source have no places, and no fit has seen them.
        if source is not None and POSITION in batch.schema.names:
            hashes = mix(batch[POSITION].to_numpy() ^ seed_from("fold")) >> np.uint64(1)
            folds = pa.array(
                hashes.view(np.int64), mask=~self.in_split(self.folded_split, source, batch)
            )
        return replace(chunk, batch=batch.append_column(FOLD, folds))

    def _without_failing_conditions(self, chunk: Chunk, lookups: Lookups) -> Chunk:
        """A row on which a further `where` fails is bad for all variants and for the statistics."""
        for steps in self.further_steps:
            for end, step in enumerate(steps):
                if isinstance(step, Filter) and step.where is not None:
                    rows = np.flatnonzero(self.mask(steps[:end], chunk.batch, lookups))
                    faults = step.evaluate(chunk.take(rows).batch).faults
                    chunk = chunk.reject({int(rows[row]): fault for row, fault in faults.items()})
        return chunk

    def apply(self, chunk: Chunk, lookups: Lookups = NO_LOOKUPS) -> Processed:
        """Transforms selected rows. It keeps their rejects, and counts only the new ones."""
        transform, filtered, members = self.transform, {}, {}
        assert transform is not None
        if self.selections:
            distinct = {key_of(steps): steps for steps in self.selections.values()}
            masks = {key: self.mask(own, chunk.batch, lookups) for key, own in distinct.items()}
            wanted = np.any(list(masks.values()), 0)
            filtered = {"variants": int((~wanted).sum())} if any(distinct) else {}
            members = {name: masks[key_of(own)][wanted] for name, own in self.selections.items()}
            chunk = chunk.keep(wanted)
        if isinstance(transform, SharedCopy):
            applied = transform.apply(chunk.batch, members)
        else:
            applied = transform.apply(chunk.batch, self.features)
        left = replace(chunk, rejects=()).reject(applied.faults)
        counts = Counts(
            written=len(applied.batch),
            filtered=filtered,
            rejected=len(applied.faults),
            notes=applied.notes,
        )
        left = replace(left, rejects=[*chunk.rejects, *left.rejects])
        return Processed(left, counts, applied.batch)

    def mask(self, further: Steps, batch: pa.RecordBatch, lookups: Lookups = NO_LOOKUPS) -> Mask:
        """Which of the rows that `select` has left pass some further steps too."""
        kept = np.ones(batch.num_rows, bool)
        for end in range(1, len(further) + 1):
            kept &= self._keeps((*self.steps, *further[:end]), batch, lookups)
        return kept

    def filter(
        self, further: Steps, batch: pa.RecordBatch, lookups: Lookups = NO_LOOKUPS
    ) -> pa.RecordBatch:
        return batch.filter(self.mask(further, batch, lookups)) if further else batch

    def may_have(self, split: str, source: int) -> bool:
        """Whether any of a source's rows can be in a split."""
        if rule := self._rule_for(source):
            return rule.is_open or split in rule.declared
        return split == (self.source_splits[source] or TRAIN)

    def assign(self, source: int, batch: pa.RecordBatch) -> Assignment:
        if (rule := self._rule_for(source)) is None:
            return Assignment([self.source_splits[source] or TRAIN], np.zeros(len(batch), np.int64))
        return rule.assign(self.columns(batch, rule.columns))

    def in_split(self, split: str, source: int, batch: pa.RecordBatch) -> Mask:
        splits, owners, _ = self.assign(source, batch)
        return owners == splits.index(split) if split in splits else np.zeros(len(batch), bool)

    def by_split(self, source: int, done: Processed) -> dict[str, pa.RecordBatch]:
        assert done.rows is not None
        splits, owners, _ = self.assign(source, done.inputs.batch)
        if len(splits) == 1:
            return {splits[0]: done.rows}
        return {split: done.rows.filter(owners == n) for n, split in enumerate(splits)}

    def _rule_for(self, source: int) -> Split | None:
        return None if self.source_splits[source] else self.split

    def _with_a_split(self, source: int | None, chunk: Chunk, counts: list[Counts]) -> Chunk:
        """Takes out the rows that have none. A hash gives every row one."""
        if source is None or (rule := self._rule_for(source)) is None or rule.is_hashed:
            return chunk
        _, owners, faults = self.assign(source, chunk.batch)
        kept = np.delete(owners >= 0, list(faults))
        if not kept.all():
            counts.append(Counts(filtered={NO_SPLIT: int((~kept).sum())}))
        return chunk.reject(faults).keep(kept)

    def columns(self, batch: pa.RecordBatch, names: Iterable[str] | None) -> list[pa.Array]:
        """Without names, all of the sources', in an order that does not depend on the files."""
        present = set(batch.schema.names)
        # An output may go on hashing a column that has since left the sources.
        return [
            batch[name] if name in present else pa.nulls(len(batch))
            for name in names or sorted(self.schema.names)
        ]

    def _with_added_columns(self, number: int, batch: pa.RecordBatch) -> pa.RecordBatch:
        if names := (step := self.steps[number]).adds():
            columns = step.derive(self._as_taken(step, batch))
            lengths = [len(each) if isinstance(each, pa.Array) else None for each in columns]
            if lengths != [len(batch)] * len(names):
                raise RecipeError(
                    f"{type(step).__name__}.derive must return a list with an Arrow array for each "
                    f"of {list_names(names)}, with a value for each row."
                )
            for name, column in zip(names, columns, strict=True):
                schemas = self.step_schemas
                planned = schemas[number].field(name).type if schemas else column.type
                if column.type != planned or pa.types.is_null(planned):
                    raise RecipeError(
                        f"{type(step).__name__}.derive must return the same type for {quote(name)} "
                        f"whatever the rows, but gave {type_name(column.type)} for "
                        f"{count_of(len(batch), 'row')}. Give pa.array the type."
                    )
                batch = batch.append_column(name, column)
        return batch

    def _keeps(self, steps: Steps, batch: pa.RecordBatch, lookups: Lookups) -> Mask:
        """Goes by the last of the steps."""
        if not isinstance(step := steps[-1], Deduplication):
            kept = np.asarray(step.keeps(self._as_taken(step, batch)))
            if kept.shape != (len(batch),) or (kept.size and kept.dtype != bool):
                raise RecipeError(
                    f"{type(step).__name__}.keeps must return true or false for each row, but gave "
                    f"{kept.dtype} of the shape {kept.shape} for {count_of(len(batch), 'row')}."
                )
            return kept.astype(bool, copy=False)
        return step.is_first(batch, lookups.get(key_of(steps), _NOTHING))

    def _as_taken(self, step: RowStep, batch: pa.RecordBatch) -> pa.RecordBatch:
        for name in self.kept_as_text & set(step.columns() or ()) if step.takes_numbers else ():
            numbers = convert(batch[name], pa.float64())[0]
            batch = batch.set_column(batch.schema.get_field_index(name), name, numbers)
        return batch


class _Log:
    """What the steps have done, through all pieces of one chunk."""

    def __init__(self, counts: list[Counts]) -> None:
        self.counts = counts
        self.found: list[tuple[str, pa.RecordBatch]] = []
        self._last: dict[int, tuple[int, int]] = {}
        """By step, the id of the last row that it gave, and how many had that."""

    def numbered(self, step: int, chunk: Chunk) -> Chunk:
        """Numbers the rows that a step has made of one source row."""
        if ID not in chunk.batch.schema.names:
            return chunk
        ids, (last, count) = chunk.batch[ID].to_numpy(), self._last.get(step, (0, 0))
        items = np.arange(len(ids)) - np.searchsorted(ids, ids) + count * (ids == last)
        if len(ids):
            self._last[step] = int(ids[-1]), int(items[-1]) + 1
        return replace(chunk, batch=with_column(chunk.batch, ITEM, pa.array(items, pa.uint32())))


def _apart(rows: pa.RecordBatch, split: str | None) -> pa.RecordBatch:
    """Makes the split a part of the rows' key."""
    return with_column(rows, "rest", pa.array(rows["rest"].to_numpy() ^ seed_from(split)))
