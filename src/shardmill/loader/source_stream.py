"""`stream`: the root of a loader's chain that reads the sources themselves."""

import itertools
import numbers
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.arrow.hashing import Hashes, derive, digest, seed_from
from shardmill.chunks import Chunk, join_chunks
from shardmill.dataset.lock import writing_lock
from shardmill.dataset.writer import refuse_foreign_files
from shardmill.errors import UsageError, did_you_mean, quote
from shardmill.io_connectors.output import Output
from shardmill.io_connectors.scan import Task
from shardmill.io_connectors.source import lacks_version
from shardmill.limits import BATCH_BYTES
from shardmill.loader.dataset import Dataset
from shardmill.loader.epochs import Epoch
from shardmill.loader.gaps import Gap, gaps_of
from shardmill.loader.node import Block, Blocks, Demand, Node, RankRows, Shuffle, State, call
from shardmill.loader.provenance import Provenance
from shardmill.loader.ranks import (
    Ranks,
    SplitReader,
    check_one_fit,
    check_places,
    tasks_of,
    with_lookups,
)
from shardmill.loader.read_ahead import stop_if_abandoned
from shardmill.loader.rows import LoadedRows, Rows
from shardmill.permutation import random_order
from shardmill.pipelines.build import cache_of, output_of
from shardmill.pipelines.frozen import Frozen
from shardmill.pipelines.functions import inputs_of
from shardmill.pipelines.inputs import Inputs
from shardmill.pipelines.plan import Plan, variant_of
from shardmill.pipelines.processor import Processor
from shardmill.pipelines.reader import InMemory, RowChecksums
from shardmill.pipelines.surveys import request_key
from shardmill.pipelines.tally import check_bad_rows, describe
from shardmill.pipelines.update import Settings, Update
from shardmill.recipe.model import BadRows, Recipe, RecipeLike, differing_keys, source_identity
from shardmill.recipe.variants import BASE
from shardmill.threads import map_ahead
from shardmill.transforms.inline import Shipped
from shardmill.transforms.rows.steps import key_of
from shardmill.transforms.transform import FittedTransform
from shardmill.version import VERSION

WINDOW_BYTES = 256 << 20
"""How much of the source rows a shuffle mixes at a time, unless told."""

_TASKS_MIXED = 8
_PIECE_BYTES = BATCH_BYTES // 2


class _Piece(NamedTuple):
    """Rows that are transformed together. The same data is always cut into the same pieces."""

    group: int
    number: int
    chunk: Chunk
    read: int


@dataclass(frozen=True, eq=False)
class Streamed(Node[Rows]):
    """Its state is a group of tasks, a piece of it, the rows given of that, and two counts.

    That of one among several ranks ends in their number.
    """

    reader: SplitReader
    tasks: Sequence[Task]
    transform: FittedTransform
    bad_rows: BadRows
    key: str
    ranks: Ranks | None = None
    how: Shuffle | None = None
    gaps: Sequence[Gap] = ()
    provenance: Provenance | None = None
    functions: Shipped | None = None

    @property
    def schema(self) -> pa.Schema:
        return self.transform.output_schema

    @cached_property
    def row_bytes(self) -> float:
        chunks = (chunk for task in self.tasks for chunk, _ in self.reader.chunks(task))
        for chunk in (chunk for chunk in chunks if len(chunk.batch)):
            most = min(self.transform.rows_at_a_time, 256)
            some = next(self.transform.decoder.pieces(chunk, most)).batch
            return self.transform.apply(some).batch.nbytes / len(some)
        return 1

    @property
    def content(self) -> str:
        return self.key

    @property
    def is_one_ranks(self) -> bool:
        return self.ranks is not None

    @property
    def rank_rows(self) -> RankRows | None:
        if self.ranks is None:
            return None
        lengths = self.ranks.lengths
        return RankRows(lengths[self.ranks.rank], min(lengths), max(lengths))

    @property
    def in_order(self) -> bool:
        return self.how is None

    def describe(self) -> str:
        if self.how is None:
            return "stream()"
        return f"stream().{call('shuffle', seed=self.how.seed, window=self._window_bytes)}"

    def shuffled(self, how: Shuffle) -> Node[Rows]:
        return replace(self, how=how)

    def check_shared(self, user: str, is_copied: bool) -> None:
        agrees = self.reader.is_ordered if is_copied else self.reader.replays
        if task := next((task for task in self.tasks if not agrees(task)), None):
            raise UsageError(
                f"{user}: each process reads {task.partitions[0].label} on its own and may get "
                "other rows or another order, which would lose some and double others. Use "
                "stream(rank=..., world_size=...), give a sql source "
                f"{'an' if is_copied else 'a version and an'} order_by, or build the dataset."
            )

    def dropped(self, state: State) -> Counter[str]:
        return Counter({"bad rows": state[4] if state else 0})

    def blocks(self, state: State, epoch: Epoch, demand: Demand) -> Blocks[Rows]:
        if self.ranks and state and not state[5:]:
            reader, tasks = self.ranks.own_in_first_release()
            earlier = replace(self, reader=reader, tasks=tasks, ranks=None)
            return (yield from earlier.blocks(state, epoch, demand))
        group, number, given, read, rejected = state[:5] if state else [0] * 5
        mark = [self.ranks.count] if self.ranks else []
        first_reject, is_empty = None, state is None and not self.ranks
        for piece, batch in map_ahead(self._transformed, self._pieces(epoch, group, number, given)):
            skipped = given if (piece.group, piece.number) == (group, number) else 0
            if not skipped:
                read, rejected = read + piece.read, rejected + len(piece.chunk.rejects)
                first_reject = first_reject or next(map(describe, piece.chunk.rejects), None)
                self._check(first_reject, rejected)
            is_empty &= not len(piece.chunk.batch)
            keys = derive(
                derive(derive(epoch.of_seeds, piece.group), piece.number), np.arange(len(batch))
            )
            after = partial(_state, piece.group, piece.number, skipped, [read, rejected, *mark])
            yield Block(LoadedRows(batch.slice(skipped), keys[skipped:]), after)
        self._check(first_reject, rejected, read)
        if is_empty and (rule := self.reader.processor.split) and rule.is_open:
            raise UsageError(
                f"no split {quote(self.reader.split)}: no row has that in {quote(rule.column)}."
            )
        return [len(self.tasks), 0, 0, read, rejected, *mark]

    def _check(self, first_reject: str | None, rejected: int, read: int | None = None) -> None:
        check_bad_rows(self.bad_rows, rejected, first_reject, read)

    def _transformed(self, piece: _Piece) -> tuple[_Piece, pa.RecordBatch]:
        done = Processor.of(self.transform).apply(piece.chunk)
        return piece._replace(chunk=done.inputs), done.rows

    @property
    def _window_bytes(self) -> int:
        if self.how is None:
            return 0
        return self.how.block_size * self.how.blocks if self.how.block_size else WINDOW_BYTES

    def _pieces(
        self, epoch: Epoch, first_group: int, first_piece: int, given: int
    ) -> Iterator[_Piece]:
        key = derive(seed_from("stream", self.how and self.how.seed), epoch.of_order)
        for group, tasks in itertools.islice(enumerate(self._groups(key)), first_group, None):
            is_within = group == first_group and (given or first_piece)
            if is_within and not all(map(self.reader.replays, tasks)):
                raise UsageError(
                    "this state lies within a source that does not give its rows in the same order "
                    "twice, so going on from it would lose some and double others. Start the epoch "
                    "again, give a sql source a version and an order_by, or build the dataset."
                )
            for number, (chunk, read) in enumerate(self._cut(tasks, derive(key, group))):
                stop_if_abandoned()
                if group > first_group or number >= first_piece:
                    yield _Piece(group, number, chunk, read)

    def _groups(self, key: Hashes) -> list[list[Task]]:
        """The tasks that are read side by side."""
        if self.how is None:
            return [[task] for task in self.tasks]
        groups, size = list[list[Task]]([[]]), 0
        for number in random_order(len(self.tasks), key).tolist():
            if len(groups[-1]) >= _TASKS_MIXED and size >= self._window_bytes:
                groups.append([])
                size = 0
            groups[-1].append(self.tasks[number])
            size += self.tasks[number].size
        return groups

    def _cut(self, tasks: Sequence[Task], key: Hashes) -> Iterator[tuple[Chunk, int]]:
        for number, (chunk, read) in enumerate(self._windows(tasks)):
            rows = len(chunk.batch)
            step = min(
                max(rows * _PIECE_BYTES // max(chunk.batch.nbytes, 1), 1),
                self.transform.rows_at_a_time,
            )
            order = np.arange(rows) if self.how is None else random_order(rows, derive(key, number))
            for start in range(0, max(rows, 1), step):
                piece = chunk.take(order[start : start + step])
                yield (replace(piece, rejects=()), 0) if start else (piece, read)

    def _windows(self, tasks: Sequence[Task]) -> Iterator[tuple[Chunk, int]]:
        waiting, size, read = list[Chunk](), 0, 0
        for chunk, rows in self._in_turns(tasks):
            waiting.append(chunk)
            size, read = size + chunk.batch.nbytes, read + rows
            if size >= self._window_bytes:
                yield join_chunks(waiting), read
                waiting, size, read = [], 0, 0
        if waiting:
            yield join_chunks(waiting), read

    def _in_turns(self, tasks: Sequence[Task]) -> Iterator[tuple[Chunk, int]]:
        """A chunk of each of a few tasks in turn, so that a window reaches into all of them."""
        unopened = map(self.reader.chunks, tasks)
        turns = list(itertools.islice(unopened, _TASKS_MIXED))
        while turns:
            stop_if_abandoned()
            chunks = turns.pop(0)
            if (found := next(chunks, None)) is None:
                turns += itertools.islice(unopened, 1)
            else:
                turns.append(chunks)
                yield found


def _state(group: int, piece: int, skipped: int, rest: list[int], count: int) -> State:
    return [group, piece, skipped + count, *rest]


def stream(
    recipe: RecipeLike,
    split: str = "train",
    variant: str | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    rank: int = 0,
    world_size: int = 1,
) -> Dataset:
    """A split's rows straight from the sources, transformed as they are read. No shard is written.

    Its transform is the one that `load_transform` gives for the recipe's output, and it fits first
    if there is none. The dataset has no length and no indexing, and keeps the order of the sources
    until it is shuffled.

    Args:
      recipe: What `build` takes.
      split: One of the recipe's splits.
      variant: One of its variants, in place of its own features.
      overrides: Values to set in the recipe, by dotted key.
      rank: With `world_size`, reads only this rank's share of the rows, after a pass that counts
        them. All ranks then get the same number of batches.
      world_size: The number of ranks.
    """
    for name, number, least in (("world_size", world_size, 1), ("rank", rank, 0)):
        if not isinstance(number, numbers.Integral) or number < least:
            raise UsageError(f"stream: {name} must be a whole number from {least}, not {number!r}.")
    rank, world_size = int(rank), int(world_size)
    if rank >= world_size:
        raise UsageError(f"stream: rank must be from 0 to {world_size - 1}, not {rank}.")
    if (recipe := Recipe.of(recipe, overrides)).is_unbounded:
        raise UsageError(
            "stream reads bounded sources. For an unbounded one, run `shardmill build`, and read "
            "its output with shardmill.open(path, follow=True)."
        )
    recipe = (inputs := inputs_of(recipe)).recipe
    if split not in (splits := recipe.split_names) and not recipe.has_open_splits:
        problem = f"no split {quote(split)}. The splits are: {', '.join(splits)}."
        raise UsageError(problem + did_you_mean(split, splits))
    if world_size > 1:
        _check_one_query(inputs)
    sources_key, inputs = inputs.key, _with_served_transform(inputs)
    is_unversioned = any(map(lacks_version, inputs.all_sources))
    if world_size > 1 and is_unversioned and not inputs.frozen and inputs.is_fitted:
        check_one_fit(inputs)
    plan, transform = _fitted(inputs, variant)
    transform.check_columns(plan.schema)
    rows, processor, task_reader = plan.views[BASE].rows, plan.processor, plan.reader
    check_places(plan.scan, (*processor.steps, *rows), inputs.partitions, inputs.has_folds)
    if inputs.has_folds or any(step.goes_by_place for step in (*processor.steps, *rows)):
        checksums = RowChecksums(InMemory(), [""] * len(recipe.sources), minds_order=True)
        task_reader = replace(task_reader, checksums=checksums)
    reader = SplitReader(task_reader, processor, rows, split=split)
    reader = with_lookups(reader, plan.inputs)
    tasks = tasks_of(reader, inputs.partitions)
    sources = [source_identity(each, with_private=True) for each in recipe.sources]
    choice = [sources, recipe.identity().get("split")], key_of((*processor.steps, *rows))
    key = digest(sources_key, transform.key, choice, split, rank, world_size)
    # A stream writes no shards, so output.shuffle does not reorder it.
    streamed = recipe.identity() | {"output": {}, "bad_rows": {"max": recipe.bad_rows.max}}
    ranks, gaps = None, gaps_of(streamed, variant)
    if world_size > 1:
        refusing = transform if recipe.bad_rows.max else None
        cache = cache_of(recipe) if recipe.output or recipe.statistics.cache else None
        # A task's rows may depend on those of all the others.
        others = sources_key if reader.lookups or inputs.joined else None
        reading = VERSION, request_key(plan.scan.request), str(plan.scan.schema.types)
        rule = processor.split and processor.split.options(), inputs.plugin_code
        counts = digest(reading, rule, choice, split, others, refusing and refusing.key)
        ranks = Ranks(reader, tasks, rank, world_size, refusing, cache, counts)
        reader, tasks = ranks.own
        cause = "rank and world_size deal them out"
        gaps += (Gap(cause, "leave those out, and call shard after batch"),)
    origin = Provenance(f"the sources, split {split}", transform.data, allow_code=True)
    return Dataset(
        Streamed(
            reader,
            tasks,
            transform,
            recipe.bad_rows,
            key,
            ranks,
            gaps=gaps,
            provenance=origin,
            functions=Shipped(inputs.functions),
        )
    )


def _check_one_query(inputs: Inputs) -> None:
    """Ranks find each other's result of a billed query by the source's version."""
    for number, (source, at) in enumerate(inputs.recipe.all_sources()):
        if lacks_version(source) and (cost := inputs.costs[number]) and cost.is_query:
            raise UsageError(
                f"stream: each rank would run and pay for the query of "
                f"{'.'.join(map(str, at))}. Give the source a version, the same on all ranks."
            )


def _with_served_transform(inputs: Inputs) -> Inputs:
    """Freezes the output's transform, unless a fit on these sources would give the same."""
    recipe = inputs.recipe
    if not (recipe.output and (folder := output_of(recipe)).has_manifest()):
        return inputs
    manifest = folder.manifest()
    if (served := manifest.transform) is None:
        return inputs
    keys = differing_keys(recipe.identity(), manifest.recipe)
    # Without statistics, only these decide what the transform is.
    if keys and (inputs.is_fitted or {"features", "variants"} & set(keys)):
        raise UsageError(
            f"stream: {folder} holds the fit of a different recipe (it differs in "
            f"{', '.join(keys)}). Give this one its own output.path, and the same statistics.cache "
            "to share the scan, or replace that output with `shardmill fit --overwrite`."
        )
    if keys or not (inputs.is_fitted or inputs.loaded or inputs.frozen):
        return inputs
    if not (inputs.frozen or manifest.stream):
        current = Update(inputs, Settings(write=False), folder, cache_of(recipe)).current_fit()
        if current and current.whole_key == served.whole_key:
            return inputs
    return replace(inputs, loaded={}, frozen=Frozen(folder, served, is_own=True))


def _fitted(inputs: Inputs, variant: str | None) -> tuple[Plan, FittedTransform]:
    recipe, frozen = inputs.recipe, inputs.frozen
    if frozen:
        fit = variant_of(frozen.fit, variant)
        assert fit is not None
        return Plan.of(inputs).only(variant), FittedTransform(frozen.folder.read(fit.file))
    if recipe.output:
        return _fitted_in_output(inputs, variant)
    with tempfile.TemporaryDirectory(prefix="shardmill-") as folder:
        recipe = recipe.model_copy(update={"output": Output(path=f"{folder}/fit")})
        return _fitted_in_output(replace(inputs, recipe=recipe), variant)


def _fitted_in_output(inputs: Inputs, variant: str | None) -> tuple[Plan, FittedTransform]:
    folder = output_of(inputs.recipe)
    run = Update(inputs, Settings(write=False), folder, cache_of(inputs.recipe))
    plan = run.plan().only(variant)
    if not plan.is_fitted:
        given = plan.chains, plan.schema, plan.inputs.loaded
        return plan, FittedTransform.create(*given, derivations=plan.views[BASE].derivations)
    if run.current_fit() is None:
        refuse_foreign_files(folder)
        # Ranks that start together wait for the first, and then find its fit.
        with writing_lock(folder, wait=True) as folder:
            run = Update(inputs, Settings(write=False), folder, cache_of(inputs.recipe))
            run.bring_up_to_date()
    fit = variant_of(run.current_fit(), variant)
    assert fit is not None
    return run.plan().only(variant), FittedTransform(folder.read(fit.file))
