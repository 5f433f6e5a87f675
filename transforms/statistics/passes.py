"""Works out which summaries some chains need, collects them, and turns them into statistics."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from shardmill.arrow.hashing import digest
from shardmill.errors import DataError, quote
from shardmill.transforms.feature import Chain, Known, Step, kinds_of, stored_among
from shardmill.transforms.op import Statistics
from shardmill.transforms.program import partial_routes, rows_at_a_time, run_routes
from shardmill.transforms.rows.steps import RowStep, key_of
from shardmill.transforms.statistics.screen import key_of_screen
from shardmill.transforms.statistics.summarizer import RunningMerge, Summarizer

Summaries = dict[str, pa.RecordBatch]
"""By the key of their need."""

OnFault = Callable[[], object]

_FIRST = "first "
"""Starts the keys of the statistics by which a repeated pass tells the bad rows."""
_BAD_ROWS = "bad rows"


@dataclass(frozen=True)
class Need:
    """One summary, and the steps that are fitted from it."""

    key: str
    summarizer: Summarizer
    users: tuple[tuple[Chain, int], ...]
    """Each is a chain and a position in it. The same values enter all, unless they share a name."""

    @property
    def inputs(self) -> dict[str, tuple[Chain, int]]:
        """One user for each different run of values that the summary covers, under a key."""
        found = {
            chain.key_before(position): (chain, position) for chain, position in self.users[::-1]
        }
        return {f"{self.key} {key}": found[key] for key in sorted(found)}

    @property
    def selection(self) -> tuple[RowStep, ...]:
        return self.users[0][0].selection

    def cache_key(self, known: Known) -> str:
        """Also changes with the statistics, files and code of the ops ahead of it."""
        ahead = (step for chain, stop in self.inputs.values() for step in chain.steps[:stop])
        return digest(self.key, [known[step.key].key for step in ahead if step.key in known])

    @property
    def rows(self) -> int | None:
        wanted = [chain.steps[position].op.summary_rows_needed() for chain, position in self.users]
        return None if None in wanted else max(filter(None, wanted))


def earlier_key(step: Step) -> str:
    """Under this a fit knows what `Given.earlier` has."""
    return f"earlier {step.group or step.key}"


def needs_by_pass(chains: Iterable[Chain]) -> list[list[Need]]:
    """A statistic of values that another statistic has shaped waits for the next pass."""
    passes: list[dict[str, Need]] = []
    for chain in chains:
        fitted = [
            (position, step) for position, step in enumerate(chain.steps) if step.needs_a_pass
        ]
        for number, (position, step) in enumerate(fitted):
            if number == len(passes):
                passes.append({})
            summarizer = step.op.summarizer()
            assert summarizer is not None
            kind = type(summarizer).__name__
            key = digest(
                step.group or chain.key_before(position),
                kind,
                summarizer.options(),
                (*step.others, *step.op.fit_columns()),
                key_of(chain.selection),
            )
            need = passes[number].get(key, Need(key, summarizer, ()))
            passes[number][key] = replace(need, users=(*need.users, (chain, position)))
    return [list(needs.values()) for needs in passes]


@dataclass(frozen=True)
class FitPass:
    """One pass over the rows that statistics come from."""

    needs: Sequence[Need]
    screened: Sequence[Chain] = ()
    """The chains whose bad rows it leaves out of every summary."""
    is_repeat: bool = False
    """It is made only if ops have refused rows that earlier statistics had counted."""
    ends_first_round: bool = False

    def is_skipped(self, known: Known) -> bool:
        return self.is_repeat and not any(key.startswith(_FIRST) for key in known)

    def known_to_screen(self, known: Known) -> Known:
        first = {key.removeprefix(_FIRST): known[key] for key in known if key.startswith(_FIRST)}
        return first if self.is_repeat else known

    def screen_key(self, known: Known) -> str:
        return key_of_screen(self.screened, self.known_to_screen(known)) if self.screened else ""

    def finish(
        self, summaries: Summaries, schema: pa.Schema, known: Known, bad_rows: int | None = None
    ) -> dict[str, Statistics]:
        """Without `bad_rows`, their number in this pass, any repeat is made."""
        if self.is_skipped(known):
            return dict(known)
        fitted = fit_pass(self.needs, summaries, schema, known)
        fitted.setdefault(_BAD_ROWS, Statistics({"rows": bad_rows}))
        if not self.ends_first_round or bad_rows == fitted[_BAD_ROWS]["rows"] is not None:
            return fitted
        learnt = {step.key for chain in self.screened for step in chain.steps if step.needs_a_pass}
        first = {_FIRST + key: each for key, each in fitted.items()}
        return {key: each for key, each in fitted.items() if key not in learnt} | first


def passes_of(chains: Sequence[Chain], sets_rows_aside: bool) -> list[FitPass]:
    """Where the first bad row fails the run, no statistic has to be kept clear of any.

    An op that follows a fitted one shows its bad rows only once that is fitted. If there are any,
    the passes are made once more without them.
    """
    by_pass, chains = needs_by_pass(chains), stored_among(chains)
    if not (sets_rows_aside and by_pass):
        return list(map(FitPass, by_pass))
    # For each op that can refuse a row, how many passes come before its values are known.
    depths = [
        chain.passes_before(position)
        for chain in chains
        for position, step in enumerate(chain.steps)
        if step.op.refuses
    ]
    if not any(depths):
        return [FitPass(needs, chains) for needs in by_pass]
    first, last = (by_pass, []) if max(depths) == len(by_pass) else (by_pass[:-1], by_pass[-1])
    return [
        *(FitPass(needs, chains) for needs in first),
        FitPass(last, chains, ends_first_round=True),
        *(FitPass(needs, chains, is_repeat=True) for needs in by_pass),
    ]


class RunningSummaries:
    """Those of some needs, as values and other summaries come. It belongs to one thread."""

    def __init__(self) -> None:
        self._merges: dict[str, RunningMerge] = {}

    def __bool__(self) -> bool:
        return bool(self._merges)

    def of(self, need: Need) -> RunningMerge:
        if need.key not in self._merges:
            self._merges[need.key] = need.summarizer.start()
        return self._merges[need.key]

    def result(self) -> Summaries:
        return {key: merge.result() for key, merge in self._merges.items()}


class BatchSummarizer:
    """Summarizes batches for one pass. Several threads may use it."""

    def __init__(
        self, needs: Sequence[Need], schema: pa.Schema, known: Known, uses_kernels: bool = False
    ) -> None:
        self._inputs = [(need, key, user) for need in needs for key, user in need.inputs.items()]
        kinds, stops = kinds_of(schema), {key: user for _, key, user in self._inputs}
        self._routes = partial_routes(stops, kinds, known, uses_kernels)
        self._rows = rows_at_a_time(c.types(kinds, known)[: stop + 1] for c, stop in stops.values())

    def add(
        self, running: RunningSummaries, batch: pa.RecordBatch, on_fault: OnFault | None = None
    ) -> None:
        for start in range(0, max(len(batch), 1), self._rows):
            self._add_rows(running, batch.slice(start, self._rows), on_fault)

    def _add_rows(
        self, running: RunningSummaries, batch: pa.RecordBatch, on_fault: OnFault | None
    ) -> None:
        outcome = run_routes(self._routes, batch)
        if outcome.faults and on_fault:
            on_fault()
        for need, key, (chain, position) in self._inputs:
            names = *chain.steps[position].others, *chain.steps[position].op.fit_columns()
            columns = [outcome.columns[key], *map(batch.column, names)]
            if faults := outcome.faults.get(key):
                sound = np.setdiff1d(np.arange(len(batch)), list(faults))
                columns = [column.take(sound) for column in columns]
            running.of(need).add_values(*columns)


def merge_all(needs: Sequence[Need], parts: Iterable[Summaries]) -> Summaries:
    parts, running = iter(parts), RunningSummaries()
    first, second = next(parts, {}), next(parts, None)
    if second is None:
        return first
    for summaries in itertools.chain([first, second], parts):
        for need in needs:
            if need.key in summaries:
                running.of(need).add(summaries.pop(need.key))
    return running.result()


def fit_pass(
    needs: Sequence[Need], summaries: Mapping[str, pa.RecordBatch], schema: pa.Schema, known: Known
) -> dict[str, Statistics]:
    """Adds the statistics that one pass's merged summaries give."""
    kinds, fitted = kinds_of(schema), dict(known)
    for need in needs:
        summary = summaries.get(need.key)
        for chain, position in need.users:
            step = chain.steps[position]
            try:
                if summary is None or need.summarizer.is_empty(summary):
                    raise DataError("has no usable value")
                if step.key not in fitted:
                    given = replace(
                        chain.types(kinds, known)[position], earlier=known.get(earlier_key(step))
                    )
                    fitted[step.key] = step.op.fit(summary, given)
            except DataError as error:
                raise DataError(
                    f"feature {quote(chain.name)}: {step.op.name} cannot be fitted, because column "
                    f"{quote(chain.column)} {error} in the rows that statistics come from. "
                    "Check the column, or take the feature out."
                ) from None
    return fitted
