"""How far a job has come, as the launcher hears it from the workers in its own process."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from shardmill.errors import ShardmillError
from shardmill.units import count_of

if TYPE_CHECKING:
    from shardmill.pipelines.graph_process import GraphProcess


class Stopped(Exception):
    """Ends work that has become pointless."""


@dataclass(frozen=True)
class Progress:
    """How far one stage has come."""

    name: str
    total: int = 0
    done: int = 0
    """`total` and `done` are bytes of the sources."""
    rows: int = 0
    started: float = field(default_factory=time.monotonic)
    updated: float = 0
    detail: str = ""
    """What to say in the place of the average rate."""

    def __str__(self) -> str:
        if self.detail:
            return f"{self.name}: {count_of(self.rows, 'row')}, {self.detail}"
        if not self.rows:
            return f"{self.name}..."
        rate = self.rows / max(self.updated - self.started, 1e-3)
        return f"{self.name}: {count_of(self.rows, 'row')}, {rate:,.0f} rows/s"


OnProgress = Callable[[Sequence[Progress]], None]


class Monitor:
    """A worker in another process gets one of its own, which nobody watches."""

    def __init__(self, stop: threading.Event | None = None) -> None:
        self.id = uuid.uuid4().hex
        self.stop = stop or threading.Event()
        """Asks a stream to commit what it has and end."""
        self.stages = [Progress("Starting")]
        self.rows_scanned = 0
        self.error: ShardmillError | None = None
        """Beam keeps only the text of an exception."""
        self.interrupted = False
        self.scratch = ""
        """A folder that every worker of a Beam job can write to with TensorFlow."""
        self.graph_process: GraphProcess | None = None
        self.link: str | None = None
        self.is_detached = False
        """Whether the job was only staged or submitted, and has not been waited for."""
        self._first_failed: int | None = None
        self._lock = threading.Lock()

    def enter(self, stage: str, total: int = 0) -> None:
        if self.interrupted:
            raise Stopped
        with self._lock:
            if stage and stage != self.stages[-1].name:
                self.stages.append(Progress(stage, total))

    def advance(self, rows: int = 0, size: int = 0) -> None:
        with self._lock:
            last, now = self.stages[-1], time.monotonic()
            self.stages[-1] = replace(
                last, rows=last.rows + rows, done=last.done + size, updated=now
            )
            self.rows_scanned += rows

    def describe(self, detail: str) -> None:
        with self._lock:
            self.stages[-1] = replace(self.stages[-1], detail=detail)

    def task_failed(self, number: int) -> None:
        with self._lock:
            self._first_failed = min(
                number, number if self._first_failed is None else self._first_failed
            )

    def check(self, task: int) -> None:
        """Tasks ahead of a failed one go on, so that the error shown is the first in the data."""
        if self.interrupted or (self._first_failed is not None and task > self._first_failed):
            raise Stopped


_watched: dict[str, Monitor] = {}


@contextlib.contextmanager
def watched(stop: threading.Event | None = None) -> Iterator[Monitor]:
    monitor = Monitor(stop)
    _watched[monitor.id] = monitor
    try:
        yield monitor
    finally:
        del _watched[monitor.id]


def is_watched(run_id: str) -> bool:
    """Whether the run's launcher is in this process."""
    return run_id in _watched


def monitor_of(run_id: str) -> Monitor:
    return _watched.get(run_id) or Monitor()
