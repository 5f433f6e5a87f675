"""The three kinds of stage that every job is a list of, and the loop that runs them in threads.

`Map` and `Exchange` call a function on each piece of work. What it returns goes to the next
`Reduce`, and what it spills goes to the next `Exchange`. Only a `Reduce` changes the job's `State`.
`runners.beam` runs the same lists as PTransforms.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from shardmill.dataset.manifest import Receipt, StoredFit
from shardmill.pipelines.exchange import Bucket, Slice, Spill, buckets_of
from shardmill.pipelines.progress import monitor_of
from shardmill.threads import usable_cores
from shardmill.transforms.feature import Known
from shardmill.transforms.rows.lookup import Lookup
from shardmill.transforms.statistics.drift import Drift

if TYPE_CHECKING:
    from shardmill.pipelines.regroup import Regrouping


@dataclass(frozen=True)
class State:
    """What a job has found out so far. Every worker gets a copy."""

    schema: pa.Schema | None = None
    """Of the rows that ops take."""
    lookups: Mapping[str, Mapping[int, Lookup]] = field(default_factory=dict)
    """For each keyed step, by the number of a task, what was found for its rows."""
    known: Known = field(default_factory=dict)
    summary_bytes: Mapping[str, int] = field(default_factory=dict)
    """By need, the size of the summaries that this pass is merging."""
    bad_rows: tuple[int | None, str | None] = (None, None)
    """How many the pass has found, and the first."""
    sample: pa.RecordBatch | None = None
    """Rows that kernels have worked on."""
    fit: StoredFit | None = None
    receipts: Sequence[Receipt] = ()
    splits: Sequence[str] = ()
    drift: Drift = field(default_factory=dict)
    regrouping: "Regrouping | None" = None


@dataclass(frozen=True)
class Done:
    """What one call of a stage's function has left."""

    number: int
    result: Any
    slices: Sequence[Slice]


@dataclass(frozen=True, kw_only=True)
class _Parallel:
    name: str = ""
    """For the progress line. A stage without one counts as part of the one before."""
    size: int = 0
    """The bytes of the sources that it reads."""
    spill: str | None = None
    """A folder that all workers share."""
    setup: Callable[[], object] | None = None
    """Runs ahead of the work, whose rate then does not count it."""

    def call(
        self, function: Callable[[Any, State, Spill], Any], work: Any, state: State, run_id: str
    ) -> Done:
        monitor, number = monitor_of(run_id), getattr(work, "number", None)
        if self.setup:
            self.setup()
        monitor.enter(self.name, self.size)
        spill = Spill(self.spill, number)
        try:
            return Done(number or 0, function(work, state, spill), spill.finish())
        finally:
            spill.discard()


@dataclass(frozen=True)
class Map(_Parallel):
    function: Callable[[Any, State, Spill], Any]
    work: Sequence[Any] | Callable[[State], Sequence[Any]]
    """Each piece has a `number`. In a user's own pipeline this may be a PCollection of batches."""


@dataclass(frozen=True)
class Exchange(_Parallel):
    """Its work is the buckets that the last `Map` or `Exchange` has spilled to."""

    function: Callable[[Bucket, State, Spill], Any]


@dataclass(frozen=True)
class Reduce:
    function: Callable[[list[Any], State], State]
    """Takes the results that are not None, in the order of their stages and their work."""
    name: str = ""

    def call(self, results: list[Any], state: State, run_id: str) -> State:
        monitor_of(run_id).enter(self.name)
        return self.function(results, state)


@dataclass(frozen=True)
class BeamOnly:
    """Steps with no plain twin, such as tf.Transform's analyzers, which put a job on Beam."""

    expand: Callable[[Any, Any, str], Any]
    """Takes PCollections of the buckets and the state, and the run's id. Gives the new state."""


Stage = Map | Exchange | Reduce | BeamOnly


def run_in_threads(
    stages: Sequence[Stage], state: State, workers: int | None = None, run_id: str = ""
) -> State:
    """Arrow and TensorFlow release the GIL, and threads share one loaded graph."""
    results: list[Any] = []
    slices: list[Slice] = []
    with ThreadPoolExecutor(workers or usable_cores(), "shardmill-worker") as pool:
        for stage in stages:
            assert not isinstance(stage, BeamOnly)
            if isinstance(stage, Reduce):
                state, results = stage.call(results, state, run_id), []
                continue
            work: Sequence[Any]
            if isinstance(stage, Exchange):
                work = buckets_of(slices)
            else:
                work = stage.work(state) if callable(stage.work) else stage.work
            call = functools.partial(stage.call, stage.function, state=state, run_id=run_id)
            finished = list(pool.map(call, work))
            results += [done.result for done in finished if done.result is not None]
            slices = [each for done in finished for each in done.slices]
    return state
