"""What the workers of a build are told about its sources, and how a pass over those goes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from shardmill.arrow.hashing import digest
from shardmill.cache import Cache
from shardmill.chunks import Chunk, Counts
from shardmill.errors import DataError, ShardmillError
from shardmill.frameworks import tf
from shardmill.io_connectors.scan import Scan, Task, TypesWidened
from shardmill.io_connectors.source import Partition
from shardmill.pipelines.exchange import Spill
from shardmill.pipelines.processor import Lookups, Processor
from shardmill.pipelines.progress import Stopped, is_watched, monitor_of
from shardmill.pipelines.reader import TaskReader
from shardmill.pipelines.stages import Map, State
from shardmill.pipelines.surveys import SavedSurveys
from shardmill.pipelines.tally import Tally, check_bad_rows, spread_rows
from shardmill.recipe.model import BadRows
from shardmill.storage.objects import Unavailable
from shardmill.threads import flat_map_ahead, usable_cores
from shardmill.transforms.feature import Chain
from shardmill.transforms.inline import Shipped
from shardmill.transforms.kernel import may_have_kernels
from shardmill.transforms.rows.lookup import Lookup

_SMALL_TASK = 256 << 10


class KernelsDiffer(ShardmillError):
    """A kernel has not given the graph's values, so the job must start again without kernels."""


@dataclass(frozen=True)
class Work:
    """A task, and what the keyed steps have found for its rows."""

    task: Task
    lookups: Lookups
    threads: int = 1
    """More for a task that has more than its share of the pass, as one large gzip file does."""

    @property
    def lookups_key(self) -> str:
        """It does not change when partitions are added before these."""
        first = self.task.first_partition
        found = [
            (key, place, lookup.keys[first + place])
            for key, lookup in sorted(self.lookups.items())
            for place in range(len(self.task.partitions))
            if first + place in lookup.keys
        ]
        return digest(found) if found else ""


TaskFunction = Callable[[Work, Tally, State, Spill], Any]


@dataclass(frozen=True)
class TaskReport:
    """How a task went.

    An error travels here and is not raised, because the wider types that another task finds may
    explain it, and because a runner would retry it in vain.
    """

    counts: Counts
    first_reject: str | None
    rows_scanned: int
    result: Any = None
    error: Exception | None = None
    sample: pa.RecordBatch | None = None
    """Some of its rows, if kernels may have worked on them."""


@dataclass(frozen=True)
class Job:
    run_id: str
    reader: TaskReader
    processor: Processor
    bad_rows: BadRows
    cache: Cache
    spill: str
    """A folder outside the dataset, for what may hold values that the dataset does not."""
    surveys: SavedSurveys
    reading_keys: Sequence[str]
    """For each source: all but the data that decides which rows a task gives, in which split."""
    uses_kernels: bool = False
    workers: int | None = None
    functions: Shipped = field(default_factory=Shipped)

    def each_task(
        self, name: str, tasks: Sequence[Task], function: TaskFunction, chains: Sequence[Chain] = ()
    ) -> Map:
        """A pass over the sources, which runs ops of `chains`. The next stage must `settle` it."""
        own = (each for each in chains if not (self.uses_kernels and may_have_kernels(each)))
        steps = (step for chain in own if not chain.is_kept for step in chain.steps)
        has_kernels = self.uses_kernels and any(map(may_have_kernels, chains))
        size = sum(task.size for task in tasks)
        return Map(
            functools.partial(self._attempt, function, has_kernels / max(len(tasks), 1), size),
            tasks,
            name=name,
            size=size,
            spill=self.spill,
            setup=_load_tensorflow if any(step.is_in_graph for step in steps) else None,
        )

    def _attempt(
        self,
        function: TaskFunction,
        sample_share: float,
        pass_size: int,
        task: Task,
        state: State,
        spill: Spill,
    ) -> TaskReport:
        tally, monitor = Tally(self.bad_rows, sample_share=sample_share), monitor_of(self.run_id)
        result, error = None, None
        threads = round((self.workers or usable_cores()) * task.size / max(pass_size, 1))
        work = Work(task, lookups_of(state, [task.number]), threads * (task.size > _SMALL_TASK))
        try:
            result = function(work, tally, state, spill)
        except (ShardmillError, Stopped) as caught:
            if isinstance(caught, Unavailable) and not is_watched(self.run_id):
                # A runner tries the task again, perhaps on another machine.
                raise
            # A subclass may not unpickle.
            error = DataError(str(caught)) if isinstance(caught, DataError) else caught
            if not isinstance(caught, TypesWidened | Stopped):
                monitor.task_failed(task.number)
        monitor.advance(size=task.size)
        return TaskReport(
            tally.counts, tally.first_reject, tally.scanned, result, error, tally.sample
        )

    def chunks(self, task: Task, later: Sequence[Partition] = ()) -> Iterator[Chunk]:
        """Reads a task, shows the progress, and stops once that has become pointless."""
        monitor = monitor_of(self.run_id)
        monitor.check(task.number)
        for chunk in self.reader.chunks(task, later):
            monitor.advance(rows=len(chunk.batch) + len(chunk.rejects))
            yield chunk
            monitor.check(task.number)

    def selected(
        self,
        work: Work,
        tally: Tally,
        later: Sequence[Partition] = (),
        on_found: Callable[[Sequence[tuple[str, pa.RecordBatch]]], object] = len,
    ) -> Iterator[Chunk]:
        """The rows that the shared row steps leave."""
        select = functools.partial(
            self.processor.select, lookups=work.lookups, source=work.task.source
        )
        for done in flat_map_ahead(select, self.chunks(work.task, later), work.threads):
            tally.add(done.counts, done.rejects)
            tally.keep_sample(done.inputs.batch)
            on_found(done.found)
            yield replace(done.inputs, rejects=())

    def settle(self, reports: Sequence[TaskReport], is_whole: bool = True) -> Tally:
        """Ends a pass: raises unless every task went well. One that `is_whole` read all rows."""
        errors, total = [each.error for each in reports if each.error], Tally()
        if wider := [error.surveys for error in errors if isinstance(error, TypesWidened)]:
            scan = functools.reduce(Scan.widened, wider, self.reader.scan)
            # The launcher may have gone away, and the next run then starts from these.
            self.surveys.save_revised(scan)
            raise TypesWidened(scan.surveys)
        if errors:
            raise min(errors, key=lambda error: isinstance(error, Stopped))
        first = next((each.first_reject for each in reports if each.first_reject), None)
        total.add_known(Counts.total(each.counts for each in reports), first)
        check_bad_rows(self.bad_rows, total.rejected, first, total.read if is_whole else None)
        if is_whole and total.read == total.counts.filtered.get("empty", 0):
            raise DataError(
                "the sources are empty: they have no rows. Check the data, and any filter "
                "on a table."
            )
        return total


def with_sample(state: State, reports: Sequence[TaskReport]) -> State:
    """A pass that has found all its work done leaves the sample of an earlier one."""
    parts = [each.sample for each in reports if each.sample is not None]
    return replace(state, sample=spread_rows(pa.concat_batches(parts))) if parts else state


def _load_tensorflow() -> None:
    tf.load()


def lookups_of(state: State, tasks: Sequence[int]) -> Lookups:
    """Those of some tasks, whose numbers must rise."""
    return {
        key: Lookup.joined([by_task[task] for task in tasks if task in by_task])
        for key, by_task in state.lookups.items()
    }
