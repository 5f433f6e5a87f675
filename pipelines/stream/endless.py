"""A stream on another runner: a splittable DoFn that never ends. Importing it imports Beam."""

import sys
import threading
from typing import Any

import apache_beam as beam
from apache_beam.io.restriction_trackers import OffsetRange, OffsetRestrictionTracker

from shardmill.chunks import Counts
from shardmill.pipelines.runners.feedback import count_rows, passing_errors_on
from shardmill.pipelines.stream.worker import StreamJob, StreamWorker

IDLE_SECONDS = 15


def stream_step(job: StreamJob, error_file: str, _: Any, state: Any, __: str) -> Any:
    """Of the local engines, one cannot run a splittable DoFn and the other ends it too early."""
    workers = state.pipeline | "Workers" >> beam.Create(range(job.workers))
    return workers | "Stream" >> beam.ParDo(_MicroBatches(job, error_file))


class _EndlessTracker(OffsetRestrictionTracker):
    def try_split(self, fraction_of_remainder: float) -> Any:
        """The rounds follow one another, so the rest can be put off but not shared out."""
        return None if fraction_of_remainder else super().try_split(0)

    def is_bounded(self) -> bool:
        return False


class _Endless(beam.RestrictionProvider):
    """For a splittable DoFn that works in rounds until its job is drained or cancelled."""

    def initial_restriction(self, element: Any) -> OffsetRange:
        return OffsetRange(0, sys.maxsize)

    def create_tracker(self, restriction: OffsetRange) -> Any:
        return _EndlessTracker(restriction)

    def restriction_size(self, element: Any, restriction: OffsetRange) -> int:
        return 1


class _MicroBatches(beam.DoFn):
    """Hands the worker back to the runner after each commit, which may then move or end it."""

    def __init__(self, job: StreamJob, error_file: str = "") -> None:
        self._job = job
        self._error_file = error_file

    def setup(self) -> None:
        self._writers: dict[int, StreamWorker] = {}
        self._idle: dict[int, threading.Timer] = {}

    @beam.DoFn.unbounded_per_element()
    def process(  # type: ignore[no-untyped-def]
        self,
        number: int,
        rounds: Any = beam.DoFn.RestrictionParam(_Endless()),
    ):
        if rounds.try_claim(rounds.current_restriction().start):
            with passing_errors_on(self._job.run_id, self._error_file):
                counts = self._step(number)
            count_rows(counts.read, counts)
            rounds.defer_remainder()

    def _step(self, number: int) -> Counts:
        """A runner does not say when it moves a worker, whose feeds would keep their messages."""
        self._wake(number)
        if number not in self._writers:
            self._writers[number] = StreamWorker(self._job, number)
        try:
            return self._writers[number].step()
        finally:
            timer = self._idle[number] = threading.Timer(
                IDLE_SECONDS, self._writers[number].close_feeds
            )
            timer.daemon = True
            timer.start()

    def _wake(self, number: int) -> None:
        if timer := self._idle.pop(number, None):
            timer.cancel()
            timer.join()

    def teardown(self) -> None:
        for number in list(self._idle):
            self._wake(number)
        for writer in self._writers.values():
            writer.close()
