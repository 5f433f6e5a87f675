"""Summarizes rows for one pass of a fit, and merges the summaries of all workers.

The order of merging depends only on the numbers of the tasks, so the statistics do not depend on
the number of workers.
"""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.types import is_bytes
from shardmill.chunks import Chunk, Fault, Reject
from shardmill.errors import DataError
from shardmill.pipelines import exchange
from shardmill.pipelines.exchange import Bucket, Spill
from shardmill.pipelines.processor import NO_LOOKUPS, Lookups, Processor
from shardmill.pipelines.stages import Exchange, Reduce, Stage, State
from shardmill.transforms.decoder import Decoder
from shardmill.transforms.feature import Chain, Known, stored_among
from shardmill.transforms.rows.steps import Steps, key_of
from shardmill.transforms.statistics.passes import (
    BatchSummarizer,
    FitPass,
    Need,
    RunningSummaries,
    Summaries,
)
from shardmill.transforms.statistics.screen import Screen
from shardmill.transforms.statistics.summarizer import Summarizer

GROUP_SIZE = 32
"""How many tasks' summaries are merged before those of all such groups are."""
_SLOT_BITS = 32
_ALONE = 1 << _SLOT_BITS - 1

OnRejects = Callable[[Sequence[Reject]], object]


def _by_selection(items: Iterable[Any]) -> list[tuple[Steps, list[Any]]]:
    groups: dict[str, list[Any]] = {}
    for item in items:
        groups.setdefault(key_of(item.selection), []).append(item)
    return [(own[0].selection, own) for own in groups.values()]


def _is_all_media(chain: Chain, schema: pa.Schema) -> bool:
    return 0 < chain.media_steps == len(chain.steps) and is_bytes(schema.field(chain.column).type)


class RowScreen:
    """Takes out the rows that an op of any variant that has them would refuse."""

    def __init__(
        self,
        processor: Processor,
        schema: pa.Schema,
        chains: Sequence[Chain],
        known: Known,
        uses_kernels: bool = False,
    ) -> None:
        self._processor = processor
        self._screens = [
            (rows, Screen(own, schema, known, uses_kernels))
            for rows, own in _by_selection(stored_among(chains))
        ]

    def screened(self, chunk: Chunk, lookups: Lookups = NO_LOOKUPS) -> Chunk:
        """Its rejects are only the new ones."""
        faults: dict[int, Fault] = {}
        for selection, screen in self._screens:
            kept = self._processor.mask(selection, chunk.batch, lookups)
            rows, found = np.flatnonzero(kept), screen.faults(chunk.keep(kept).batch)
            faults = {int(rows[row]): fault for row, fault in found.items()} | faults
        return replace(chunk, rejects=()).reject(faults)


class PassSummarizer:
    """Gives each need the summary of the rows that it selects. Several threads may use it."""

    def __init__(
        self,
        processor: Processor,
        schema: pa.Schema,
        fit_pass: FitPass,
        known: Known,
        chains: Sequence[Chain] = (),
        uses_kernels: bool = False,
    ) -> None:
        """`chains` locate the bad row in a pass that sets none aside."""
        self._processor = processor
        self._sets_rows_aside = bool(fit_pass.screened)
        self._summarizers = [
            (selection, BatchSummarizer(own, schema, known, uses_kernels))
            for selection, own in _by_selection(fit_pass.needs)
        ]
        given = processor, schema, fit_pass.screened or chains, fit_pass.known_to_screen(known)
        self._make_screen = functools.cache(functools.partial(RowScreen, *given, uses_kernels))
        self._lock = threading.Lock()
        users = [chain for need in fit_pass.needs for chain, _ in need.users]
        needed = [*users, *fit_pass.screened]
        self.decoder = Decoder.of(needed, schema, known)
        finished = (
            [c for c in stored_among(chains) if _is_all_media(c, schema)]
            if self.decoder.carriers
            else []
        )
        self.for_writing = Decoder.of(finished, schema, known).carriers
        """Of the features that cost little more to make in this pass, and much to make again."""
        self.whole_decoder = Decoder.of([*needed, *finished], schema, known)

    def summarize(
        self,
        chunks: Iterable[Chunk],
        lookups: Lookups = NO_LOOKUPS,
        on_rejects: OnRejects = len,
    ) -> Summaries:
        running = RunningSummaries()
        for chunk in itertools.chain.from_iterable(map(self.decoder.pieces, chunks)):
            self._add(running, chunk, lookups, on_rejects)
        return running.result()

    def _add(
        self, running: RunningSummaries, chunk: Chunk, lookups: Lookups, on_rejects: OnRejects
    ) -> None:
        def screened() -> Chunk:
            with self._lock:
                screen = self._make_screen()
            on_rejects((left := screen.screened(chunk, lookups)).rejects)
            return left

        # Where no row may be bad, the screen is needed only to say which one is.
        batch, on_fault = (
            (screened().batch, None) if self._sets_rows_aside else (chunk.batch, screened)
        )
        for selection, summarizer in self._summarizers:
            if len(rows := self._processor.filter(selection, batch, lookups)):
                summarizer.add(running, rows, on_fault)


def spill_summaries(
    needs: Sequence[Need], summaries: Summaries, task: int, spill: Spill
) -> dict[str, int]:
    """Returns the size of each. One that is too large to merge with others is a group by itself."""
    sizes = {}
    for number, need in enumerate(needs):
        if (summary := summaries.get(need.key)) is not None:
            group = _ALONE | task if summary.nbytes > _part_bytes() // 4 else task // GROUP_SIZE
            sizes[need.key] = spill.add(number << _SLOT_BITS | group, summary)
    return sizes


def merge_stages(fit_pass: FitPass, folder: str | None) -> list[Stage]:
    """They follow a stage that has spilled summaries, and add the statistics to the state.

    A need whose summaries would not fit in memory, as a large vocabulary's, is cut into parts by a
    hash of the token. Each part is merged and trimmed by itself, and so is what is left of them.
    """
    needs = [(need.key, need.summarizer, need.rows) for need in fit_pass.needs]
    return [
        Exchange(functools.partial(_merge_group, needs), spill=folder),
        Exchange(functools.partial(_merge_part, needs), spill=folder),
        Exchange(functools.partial(_join_parts, needs)),
        Reduce(functools.partial(_finish, fit_pass)),
    ]


_Needs = Sequence[tuple[str, Summarizer, int | None]]
_Merged = tuple[str, pa.RecordBatch]


def _part_bytes() -> int:
    """Merging takes several times the size of what is merged."""
    return exchange.BUCKET_BYTES // 4


def _parts(key: str, state: State) -> int:
    return state.summary_bytes.get(key, 0) // _part_bytes() + 1


def _merge_group(needs: _Needs, bucket: Bucket, state: State, spill: Spill) -> None:
    key, summarizer, _ = needs[number := bucket.number >> _SLOT_BITS]
    for summary in _merged(summarizer, bucket, _part_bytes()):
        for part, rows in enumerate(summarizer.divide(summary, _parts(key, state))):
            spill.add(number << _SLOT_BITS | part, rows)


def _merged(summarizer: Summarizer, bucket: Bucket, most_bytes: float) -> Iterator[pa.RecordBatch]:
    """One summary, or one for each time that it has read so many bytes."""
    if len(bucket.slices) == 1:
        yield from bucket.batches()
        return
    merge, waiting = summarizer.start(), 0
    for count, summary in enumerate(bucket.batches(), 1):
        merge.add(summary)
        waiting += summary.nbytes
        if count == len(bucket.slices) or waiting > most_bytes:
            yield merge.result()
            merge, waiting = summarizer.start(), 0


def _merge_part(needs: _Needs, bucket: Bucket, state: State, spill: Spill) -> _Merged | None:
    key, summarizer, rows = needs[number := bucket.number >> _SLOT_BITS]
    (merged,) = _merged(summarizer, bucket, math.inf)
    if _parts(key, state) == 1:
        return key, summarizer.trim(merged, rows)
    spill.add(number, summarizer.trim(merged, rows))
    return None


def _join_parts(needs: _Needs, bucket: Bucket, _: State, __: Spill) -> _Merged:
    (key, summarizer, rows), kept = needs[bucket.number], []
    for part in bucket.batches():
        kept.append(part)
        if rows is not None and sum(map(len, kept)) > 2 * rows:
            kept = [summarizer.trim(pa.concat_batches(kept), rows)]
    return key, pa.concat_batches(kept)


def _finish(fit_pass: FitPass, merged: list[_Merged], state: State) -> State:
    bad_rows, first = state.bad_rows
    try:
        known = fit_pass.finish(dict(merged), state.schema, state.known, bad_rows)
    except DataError as error:
        raise DataError(f"{error} The first bad row: {first}") if first else error from None
    return replace(state, known=known, summary_bytes={})
