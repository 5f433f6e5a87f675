"""The stages as PTransforms, and the pipeline that runs them. Importing it imports Beam."""

import contextlib
import functools
import logging
import os
import pickle
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions
from apache_beam.pvalue import AsIter, AsSingleton, TaggedOutput
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from shardmill import storage
from shardmill.beam import Spread
from shardmill.errors import UsageError, quote
from shardmill.frameworks import is_verbose
from shardmill.pipelines.exchange import Bucket
from shardmill.pipelines.job import TaskReport
from shardmill.pipelines.progress import Monitor
from shardmill.pipelines.runners.dependencies import Dependencies
from shardmill.pipelines.runners.feedback import (
    count_rows,
    passing_errors_on,
    rows_scanned_by,
    take_error,
)
from shardmill.pipelines.runners.job_files import JobFiles
from shardmill.pipelines.runners.launcher import Launcher
from shardmill.pipelines.runners.options import Runner
from shardmill.pipelines.runners.remote import RemoteJob, prepare
from shardmill.pipelines.stages import BeamOnly, Map, Reduce, Stage, State
from shardmill.pipelines.write import WRITING
from shardmill.secrets import passed_to_subprocesses
from shardmill.threads import usable_cores

_SLICES = "slices"


class Stages(beam.PTransform):
    """Takes a PCollection of one `State`, and gives one of the state after the last stage."""

    def __init__(
        self,
        stages: Sequence[Stage],
        run_id: str = "",
        error_file: str = "",
        files: JobFiles | None = None,
    ) -> None:
        super().__init__()
        self._stages = stages
        self._run = run_id, error_file
        self._put = (files or JobFiles()).put

    def expand(self, state: Any) -> Any:
        results: list[Any] = []
        slices: Any = None
        for number, stage in enumerate(self._stages, 1):
            label = f"{number} {getattr(stage, 'name', '') or type(stage).__name__}"
            if isinstance(stage, Reduce):
                reduce = beam.Map(_reduce, self._put(stage), *self._run, *map(AsIter, results))
                state, results = state | label >> reduce, []
                continue
            if isinstance(stage, Map):
                work, stage = self._work_of(stage, state, f"{label}: work"), replace(stage, work=())
            else:
                work = slices and slices | f"{label}: buckets" >> _Buckets()
            if isinstance(stage, BeamOnly):
                state = stage.expand(work, state, self._run[0])
                continue
            call = beam.FlatMap(_call, self._put(stage), AsSingleton(state), *self._run)
            outputs = work | label >> call.with_outputs(_SLICES, main="results")
            results.append(outputs.results)
            slices = outputs[_SLICES]
        return state

    def _work_of(self, stage: Map, state: Any, label: str) -> Any:
        if isinstance(stage.work, beam.PCollection):
            return stage.work
        if callable(stage.work):
            work = state | label >> beam.FlatMap(stage.work)
        else:
            work = state.pipeline | label >> _Create(self._put(stage.work), *self._run)
        return work | f"{label}: spread" >> Spread()


@beam.ptransform_fn
def _Create(begin: Any, items: Any, run_id: str, error_file: str) -> Any:
    return begin | beam.Impulse() | beam.FlatMap(_load, items, run_id, error_file)


@beam.typehints.no_annotations
def _load(_: object, items: Any, run_id: str, error_file: str) -> Any:
    with passing_errors_on(run_id, error_file):
        return items.value


class _Buckets(beam.PTransform):
    def expand(self, slices: Any) -> Any:
        return slices | beam.Map(_by_bucket) | beam.GroupByKey() | beam.MapTuple(_bucket)


def _by_bucket(each: Any) -> tuple[int, Any]:
    return each.bucket, each


def _bucket(number: int, slices: Iterable[Any]) -> Any:
    return Bucket.of(number, slices)


def _call(work: Any, kept: Any, state: Any, run_id: str, error_file: str) -> Iterator[Any]:
    with passing_errors_on(run_id, error_file):
        stage = kept.value
        done = stage.call(stage.function, work, state, run_id)
    if isinstance(done.result, TaskReport):
        count_rows(done.result.rows_scanned, done.result.counts if stage.name == WRITING else None)
    yield from (TaggedOutput(_SLICES, each) for each in done.slices)
    if done.result is not None:
        yield done.number, done.result


@beam.typehints.no_annotations
def _reduce(state: Any, kept: Any, run_id: str, error_file: str, *results: Iterable[Any]) -> Any:
    # A runner gives them in no order, and may have done some work twice.
    distinct = [dict(iter(own)) for own in results]
    with passing_errors_on(run_id, error_file):
        return kept.value.call(
            [own[number] for own in distinct for number in sorted(own)], state, run_id
        )


def run_on_beam(launcher: "Launcher", stages: Sequence[Stage], state: State) -> None:
    runner, monitor, error_file = launcher.runner, launcher.monitor, launcher.error_file
    with (
        _beam_logs_hidden(),
        passed_to_subprocesses(),
        tempfile.TemporaryDirectory(prefix="shardmill-") as scratch,
    ):
        shared = runner.temp_location if runner.has_remote_workers else scratch
        monitor.scratch = f"{shared.rstrip('/')}/shardmill-{monitor.id}"
        pipeline = make_pipeline(runner, launcher.workers, launcher.dependencies, scratch)
        # A job that is not waited for outlives the scratch folder, even on this machine.
        place = launcher.job_files and (scratch if runner.is_local else launcher.job_files)
        files = JobFiles(place, monitor.id)
        start = pipeline | "State" >> _Create(files.put([state]), monitor.id, error_file)
        start | Stages(stages, monitor.id, error_file, files)
        remote = None if runner.is_local else RemoteJob(runner, monitor, error_file)
        try:
            run = functools.partial(_run, pipeline, monitor, remote)
            launcher.watch(run, remote.leave if remote else None)
        except Exception as failure:
            # After any other failure the job may still be running.
            if known := monitor.error or take_error(error_file):
                files.clear()
            raise known or (remote.explain(failure) if remote else failure) from None
        if not monitor.is_detached:
            files.clear()


def run_alone(launcher: Launcher, stage: BeamOnly, buckets: list[Bucket], state: State) -> State:
    """Runs one stage of a job that is otherwise in threads.

    It has one worker. Beam's steps hold the GIL and are set up again for each thread, and each
    further process would load TensorFlow. Sums of floats then also have one order.
    """
    with _beam_logs_hidden(), tempfile.TemporaryDirectory(prefix="shardmill-") as scratch:
        launcher.monitor.scratch, result = scratch, os.path.join(scratch, "state")
        pipeline = make_pipeline(launcher.runner, 1, launcher.dependencies, scratch)
        start = pipeline | "State" >> beam.Create([state], reshuffle=False)
        work = pipeline | "Buckets" >> beam.Create(buckets, reshuffle=False) | Spread()
        stage.expand(work, start, launcher.monitor.id) | beam.Map(_save_state, result)
        _run(pipeline, launcher.monitor, None)
        return pickle.loads(storage.read_bytes(result))


def _save_state(state: State, path: str) -> None:
    storage.write_atomically(path, pickle.dumps(state))


def _run(pipeline: Any, monitor: Monitor, remote: RemoteJob | None) -> None:
    try:
        if remote:
            remote.run(pipeline)
        else:
            result = pipeline.run()
            result.wait_until_finish()
            monitor.rows_scanned = monitor.rows_scanned or rows_scanned_by(result)
    finally:
        # Under IPython, Beam leaves this to its interactive runner.
        shutil.rmtree(pipeline.local_tempdir, ignore_errors=True)


class _LocalOptions(PipelineOptions):
    """Beam asks for several views for each step, and would parse the flags again for each."""

    def view_as(self, cls: Any) -> Any:
        views = self.__dict__.setdefault("_views", {})
        if cls not in views:
            views[cls] = super().view_as(cls)
        return views[cls]


def make_pipeline(
    runner: Runner, workers: int | None, dependencies: Dependencies, scratch: str
) -> Any:
    args = list(runner.beam_args)
    try:
        options = (_LocalOptions if runner.is_local else PipelineOptions)(args)
        if not runner.is_local:
            prepare(runner, options, dependencies, scratch)
            return beam.Pipeline(options=options)
        if workers or not any(arg.startswith("--direct_num_workers") for arg in args):
            options.view_as(DirectOptions).direct_num_workers = workers or usable_cores()
        return beam.Pipeline(FnApiRunner(), options)
    except UsageError:
        raise
    except (SystemExit, ValueError) as error:
        reason = f": {error}" if isinstance(error, ValueError) else ""
        raise UsageError(f"Beam does not accept {quote(' '.join(args))}{reason}") from None


@contextlib.contextmanager
def _beam_logs_hidden() -> Iterator[None]:
    """Beam logs a traceback for every error, which the caller gets anyway."""
    logger, root = logging.getLogger("apache_beam"), logging.getLogger()
    level, handlers = logger.level, list(root.handlers)
    if not is_verbose():
        logger.setLevel(logging.CRITICAL)
        root.addFilter(_is_not_from_beam)
    try:
        yield
    finally:
        logger.setLevel(level)
        root.removeFilter(_is_not_from_beam)
        # Beam calls logging.basicConfig, which is the application's to call.
        root.handlers[:] = handlers


def _is_not_from_beam(record: logging.LogRecord) -> bool:
    return "apache_beam" not in record.pathname
