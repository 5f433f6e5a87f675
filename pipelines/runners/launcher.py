"""Runs a job's stages where Beam's flags say, while the calling thread watches."""

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardmill import storage
from shardmill.dataset.folder import SPILL, DatasetFolder
from shardmill.errors import StorageError
from shardmill.frameworks import importing
from shardmill.pipelines.exchange import Bucket, Spill
from shardmill.pipelines.progress import Monitor, OnProgress
from shardmill.pipelines.runners.dependencies import Dependencies
from shardmill.pipelines.runners.options import Runner
from shardmill.pipelines.stages import BeamOnly, Exchange, Reduce, Stage, State, run_in_threads
from shardmill.transforms.user_code import interrupt_calls

_WATCH_SECONDS = 0.1


@dataclass(frozen=True)
class Launcher:
    runner: Runner
    workers: int | None
    monitor: Monitor
    on_progress: OnProgress | None
    folder: DatasetFolder
    """One that every worker writes to."""
    dependencies: Dependencies
    job_files: str = ""
    """Where remote workers find the stages. A stream has none, as it may run for years."""

    @property
    def error_file(self) -> str:
        return self.folder.path(SPILL, f"{self.monitor.id}.json")

    def run(self, stages: Sequence[Stage], state: State) -> None:
        if self.on_progress:
            self.on_progress(self.monitor.stages)
        # A run that was killed has left its own.
        self._remove_spills(stages)
        try:
            self._run(stages, state)
        except BaseException:
            self._remove_spills(stages)
            raise

    def _remove_spills(self, stages: Sequence[Stage]) -> None:
        """A job elsewhere may outlive its launcher, so its files wait for the next commit."""
        folders = {getattr(stage, "spill", None) for stage in stages if self.runner.is_local}
        with contextlib.suppress(StorageError):
            for folder in filter(None, folders):
                storage.remove_tree(folder)

    def _run(self, stages: Sequence[Stage], state: State) -> None:
        """Without flags it needs no Beam, which saves seconds and the pickling of every result."""
        if self.runner.beam_args:
            with importing():
                from shardmill.pipelines.runners.beam import run_on_beam
            run_on_beam(self, stages, state)
        else:
            plain = [each for stage in stages for each in self._in_threads(stage)]
            self.watch(
                functools.partial(run_in_threads, plain, state, self.workers, self.monitor.id)
            )

    def _in_threads(self, stage: Stage) -> list[Stage]:
        """A stage that needs Beam gets a pipeline of its own, and the others stay off it."""
        if not isinstance(stage, BeamOnly):
            return [stage]
        with importing():
            from shardmill.pipelines.runners.beam import run_alone
        return [Exchange(_itself), Reduce(functools.partial(run_alone, self, stage))]

    def watch(self, run: Callable[[], object], leave: Callable[[], None] | None = None) -> None:
        """On an interrupt it stops the workers, or calls `leave` if they are elsewhere."""
        outcome: concurrent.futures.Future[object] = concurrent.futures.Future()

        def finish() -> None:
            try:
                outcome.set_result(run())
            except BaseException as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=finish, daemon=True)
        thread.start()
        try:
            is_done = False
            while not is_done:
                is_done = bool(concurrent.futures.wait([outcome], _WATCH_SECONDS).done)
                if self.on_progress:
                    self.on_progress(self.monitor.stages)
        except BaseException:
            self.monitor.interrupted = True
            # Local workers must have stopped before the dataset's lock is given up.
            if leave:
                leave()
            while not leave and thread.is_alive():
                interrupt_calls()
                thread.join(_WATCH_SECONDS)
            raise
        outcome.result()


def _itself(bucket: Bucket, state: State, spill: Spill) -> Bucket:
    return bucket
