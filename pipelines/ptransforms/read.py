"""`Read`: sources as Arrow batches in one's own Beam pipeline."""

import contextlib
import os
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.io.watermark_estimators import WalltimeWatermarkEstimator
from apache_beam.options.pipeline_options import DirectOptions
from apache_beam.pvalue import AsIter, AsSingleton, TaggedOutput
from apache_beam.transforms.window import TimestampedValue

from shardmill.arrow.types import parse_type
from shardmill.beam import (
    REJECTS,
    ROWS,
    Spread,
    engine_of,
    once,
    rows_and_rejects,
)
from shardmill.chunks import Chunk, Reject
from shardmill.dataset.appender import unexpired
from shardmill.errors import DataError, RecipeError, UsageError, quote
from shardmill.io_connectors.scan import Scan, Task, TypesWidened, list_partitions, make_tasks
from shardmill.io_connectors.source import SOURCES, Request, Source, Survey
from shardmill.io_connectors.unbounded_source import (
    Feed,
    Positions,
    Subscription,
    UnboundedSource,
    refuse_good_rows,
)
from shardmill.limits import BATCH_BYTES
from shardmill.pipelines.reader import TaskReader
from shardmill.pipelines.stream.poll import poll

_LARGEST_TASK = 256 << 20


class Read(beam.PTransform):
    """Gives each row of some sources exactly once, in batches that all have one schema.

    It reads the data twice, first to settle the types, because a user's pipeline cannot be started
    again when a late row widens one. With an unbounded source they are those of the sample.

    Args:
      sources: Source objects, or entries as a recipe has them. Paths are relative to the working
        folder.
      columns: The columns to read. By default all.
      types: Declared types by column, as under a recipe's `columns`.
      rejects: By default a bad row fails the pipeline. With this the result is a pair: the batches,
        and a dict for each bad row, as a dataset's `rejects/` has them.
      gather: For how many seconds an unbounded source gathers rows before it gives them.
    """

    def __init__(
        self,
        *sources: Source[Any] | Mapping[str, Any],
        columns: Sequence[str] | None = None,
        types: Mapping[str, str] | None = None,
        rejects: bool = False,
        gather: float = 10,
    ) -> None:
        super().__init__()
        parsed = [SOURCES.parse(source) for source in sources]
        if split := next((each.split for each in parsed if each.split not in (None, "train")), ""):
            raise UsageError(
                f"a source of Read has split={quote(split)}, but batches carry no split, so its "
                "rows would be fitted on and written as train. Leave split out, read each split "
                f"apart, and name them for Write: {{{quote(split)}: rows, ...}} | Write(...)."
            )
        try:
            declared = {name: parse_type(kind) for name, kind in (types or {}).items()}
        except ValueError as error:
            raise RecipeError(str(error), ("types",)) from None
        request = Request(None if columns is None else tuple(columns), declared)
        partitions = list_partitions(parsed, os.getcwd())
        self._scan = Scan.from_samples(parsed, partitions, request)
        for name in {*(columns or ()), *declared} - set(self._scan.columns_seen):
            raise self._scan.unknown_column(name)
        self._unbounded = [each for each in parsed if isinstance(each, UnboundedSource)]
        if self._unbounded and len(parsed) > 1:
            raise UsageError(
                "Read takes an unbounded source alone. Join it to others with Flatten."
            )
        if self._unbounded and (
            not self._scan.schema.names or pa.null() in self._scan.schema.types
        ):
            raise UsageError("the source has too few rows yet to tell its types. Give Read types.")
        self._gather = gather
        divided = [
            each.for_other_processes(each.divide(own, request))
            for each, own in zip(parsed, partitions, strict=True)
        ]
        self._tasks = make_tasks(divided, _LARGEST_TASK)
        self._rejects = rejects

    def expand(self, begin: Any) -> Any:
        if self._unbounded:
            return rows_and_rejects(self._follow(begin.pipeline), self._rejects)
        tasks = begin | beam.Create(self._tasks, reshuffle=False)
        surveys = tasks | "Spread to survey" >> Spread() | beam.Map(_survey, self._scan)
        scan = once(begin, "Surveyed") | beam.Map(_settle, self._scan, AsIter(surveys))
        read = beam.FlatMap(_read, AsSingleton(scan), self._rejects).with_outputs(
            REJECTS, main=ROWS
        )
        return rows_and_rejects(tasks | "Spread to read" >> Spread() | read, self._rejects)

    def _follow(self, pipeline: Any) -> Any:
        check_engine(pipeline)
        wanted = Subscription(os.getcwd(), self._scan.schema, self._scan.request.columns is None)
        source, declared = self._unbounded[0], set(self._scan.request.declared)
        read = beam.ParDo(ReadFeed(source, wanted, declared, self._gather, self._rejects))
        return once(pipeline, "Start") | read.with_outputs(REJECTS, main=ROWS)


def _entries(rejects: Sequence[Reject], are_wanted: bool, with_text: bool) -> list[Any]:
    if rejects and not are_wanted:
        raise DataError(f"{rejects[0]} Pass rejects=True to Read to set such rows aside.")
    return [reject.as_json(os.getcwd(), with_text) for reject in rejects]


def _survey(task: Task, scan: Scan) -> tuple[int, int, Survey]:
    # Another task's revision may explain a fault. One that it does not is raised by the next read.
    with contextlib.suppress(DataError):
        for partition in task.partitions:
            scan = scan.surveyed_through(task.source, partition)
    return task.number, task.source, scan.surveys[task.source]


def _settle(_: object, scan: Scan, surveys: Iterable[tuple[int, int, Survey]]) -> Scan:
    for _, source, survey in sorted(surveys, key=lambda each: each[0]):
        scan = scan.revised(source, survey)
    return scan


def _read(task: Task, scan: Scan, rejects: bool) -> Iterator[Any]:
    try:
        for chunk in TaskReader(scan).chunks(task):
            for entry in _entries(chunk.rejects, rejects, scan.request.columns is None):
                yield TaggedOutput(REJECTS, entry)
            if chunk.batch.num_rows:
                yield chunk.batch
    except TypesWidened:
        raise DataError(
            f"{task.partitions[0].label}: the types of the columns did not settle in one pass. "
            "Declare them with the types argument of Read."
        ) from None


_ROUND_BYTES = 16 * BATCH_BYTES


def check_engine(pipeline: Any) -> None:
    """These would end as if all were well, with no rows or only the first."""
    workers = pipeline.options.view_as(DirectOptions).direct_num_workers
    if engine_of(pipeline) == "BundleBasedDirectRunner" or (
        engine_of(pipeline) == "FnApiRunner" and workers != 1
    ):
        raise UsageError(
            "Read cannot follow an unbounded source on this engine. Locally, use FnApiRunner with "
            "one worker, or `shardmill build`."
        )


@dataclass(frozen=True)
class _Reached:
    round: int = 0
    positions: Positions = field(default_factory=dict)


class _Tracker(beam.io.iobase.RestrictionTracker):
    def __init__(self, reached: _Reached) -> None:
        self._reached = reached
        self._is_handed_on = False

    def current_restriction(self) -> _Reached:
        return self._reached

    def current_progress(self) -> Any:
        return beam.io.iobase.RestrictionProgress(completed=0, remaining=1)

    def try_claim(self, position: _Reached) -> bool:
        if not self._is_handed_on:
            self._reached = position
        return not self._is_handed_on

    def try_split(self, fraction_of_remainder: float) -> Any:
        if fraction_of_remainder or self._is_handed_on:
            return None
        self._is_handed_on = True
        return self._reached, self._reached

    def check_done(self) -> None:
        pass

    def is_bounded(self) -> bool:
        return False


class _Provider(beam.RestrictionProvider):
    def initial_restriction(self, element: Any) -> _Reached:
        return _Reached()

    def create_tracker(self, restriction: _Reached) -> _Tracker:
        return _Tracker(restriction)

    def restriction_size(self, element: Any, restriction: _Reached) -> int:
        return 1


class ReadFeed(beam.DoFn):
    """Gathers rows for `seconds` at a time, and stamps them with the time when it gives them.

    The runner keeps the feed's positions, together with the rows that it has been given.
    """

    def __init__(
        self,
        source: UnboundedSource,
        subscription: Subscription,
        declared: Collection[str],
        seconds: float,
        rejects: bool,
    ) -> None:
        self._source = source
        self._subscription = subscription
        self._declared = declared
        self._seconds = seconds
        self._rejects = rejects
        self._feed: Feed | None = None
        self._given: _Reached | None = None

    @beam.DoFn.unbounded_per_element()
    def process(  # type: ignore[no-untyped-def]
        self,
        _: object,
        tracker: Any = beam.DoFn.RestrictionParam(_Provider()),
        clock: Any = beam.DoFn.WatermarkEstimatorParam(
            WalltimeWatermarkEstimator.default_provider()
        ),
    ):
        start = tracker.current_restriction()
        feed = self._feed_at(start)
        chunks = self._gather(feed)
        rejects = [reject for chunk in chunks for reject in chunk.rejects]
        refuse_good_rows(rejects, self._subscription.schema, self._declared)
        with_text = self._subscription.is_closed or self._source.forgets_rows
        reached = _Reached(start.round + 1, unexpired({**start.positions, **feed.positions()}))
        if not tracker.try_claim(reached):
            return
        self._given, now = reached, time.time()
        for chunk in chunks:
            for entry in _entries(chunk.rejects, self._rejects, with_text):
                yield TaggedOutput(REJECTS, TimestampedValue(entry, now))
            if len(chunk.batch):
                yield TimestampedValue(chunk.batch, now)
        tracker.defer_remainder()

    def teardown(self) -> None:
        feed, self._feed = self._feed, None
        if feed:
            feed.close()

    def _feed_at(self, start: _Reached) -> Feed:
        given, self._given = self._given, None
        if self._feed and given and given.round == start.round:
            # The runner could not go on from here unless it had kept the rows before.
            self._feed.committed()
        else:
            self.teardown()
            self._feed = self._source.open(self._subscription, start.positions)
        return self._feed

    def _gather(self, feed: Feed) -> list[Chunk]:
        chunks, sizes = list[Chunk](), [0]
        for arrivals in poll({0: feed}, self._seconds, lambda: sizes[-1] < _ROUND_BYTES):
            chunks += [arrival.chunk for _, arrival in arrivals]
            sizes[-1] += sum(arrival.chunk.batch.nbytes for _, arrival in arrivals)
        return chunks
