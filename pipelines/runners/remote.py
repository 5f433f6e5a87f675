"""Hands a job to a runner's service, and follows it there."""

import contextlib
import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote as quote_url

import grpc
from apache_beam.options.pipeline_options import (
    GoogleCloudOptions,
    PortableOptions,
)
from apache_beam.portability.api import beam_job_api_pb2, beam_job_api_pb2_grpc
from apache_beam.runners.dataflow.dataflow_runner import DataflowRuntimeException

from shardmill import storage
from shardmill.errors import ShardmillError, UsageError, did_you_mean, printable, quote
from shardmill.frameworks import is_verbose
from shardmill.google_cloud import credentials_for
from shardmill.pipelines.progress import Monitor
from shardmill.pipelines.runners.dependencies import Dependencies
from shardmill.pipelines.runners.feedback import rows_scanned_by, take_error
from shardmill.pipelines.runners.options import Runner
from shardmill.pipelines.runners.staging import stage_dependencies

_CONNECT_SECONDS = 15
_LONGEST_JOB_SECONDS = 365 * 24 * 3600
_METRICS_SECONDS = 20
ERROR_SECONDS = 5


def prepare(runner: Runner, options: Any, dependencies: Dependencies, scratch: str) -> None:
    cloud = options.view_as(GoogleCloudOptions)
    if runner.is_dataflow:
        _check_flag_names(runner, options)
    if runner.is_dataflow and not runner.flags.dry_run:
        # Beam would find these faults too, but only after minutes of retries.
        if not cloud.no_auth:
            credentials_for("Dataflow", "")
        for place in filter(None, (cloud.temp_location, cloud.staging_location)):
            storage.is_folder(storage.resolve(place, ""))
    if not runner.is_dataflow:
        _wait_for_job_server(runner, options.view_as(PortableOptions))
    if runner.has_remote_workers:
        stage_dependencies(options, dependencies, scratch)


def _check_flag_names(runner: Runner, options: Any) -> None:
    """Beam ignores a flag that it does not know, so `--dry-run` would start a real job."""
    known = options.get_all_options().keys()
    for flag in (arg.partition("=")[0] for arg in runner.beam_args if arg.startswith("--")):
        if "-" in flag[2:] and (name := flag[2:].replace("-", "_")) in known:
            raise UsageError(f"Beam would ignore {flag}. Spell it --{name}.")
    for name in sorted(options.get_all_options(retain_unknown_options=True).keys() - known):
        _say(f"warning: Beam does not know --{printable(name)}.{did_you_mean(name, known)}")


def _wait_for_job_server(runner: Runner, portable: Any) -> None:
    """Beam has one deadline, of minutes, both for connecting and for the whole job."""
    if any(arg.startswith("--job_server_timeout") for arg in runner.beam_args):
        return
    portable.job_server_timeout = _LONGEST_JOB_SECONDS
    if (endpoint := portable.job_endpoint) and endpoint != "embed":
        try:
            with grpc.insecure_channel(endpoint) as channel:
                grpc.channel_ready_future(channel).result(_CONNECT_SECONDS)
        except grpc.FutureTimeoutError:
            raise ShardmillError(
                f"no job server answers at {quote(endpoint)}. Start one, or check --job_endpoint."
            ) from None


def is_spark(runner: Runner) -> bool:
    """A job server tells by the options that it takes. One that is away is reported later."""
    if runner.name == "spark" or not (endpoint := runner.flags.job_endpoint):
        return runner.name == "spark"
    with contextlib.suppress(grpc.RpcError), grpc.insecure_channel(endpoint) as channel:
        describe = beam_job_api_pb2_grpc.JobServiceStub(channel).DescribePipelineOptions
        found = describe(beam_job_api_pb2.DescribePipelineOptionsRequest(), _CONNECT_SECONDS)
        return any(each.name == "spark_master" for each in found.options)
    return False


class RemoteJob:
    def __init__(self, runner: Runner, monitor: Monitor, error_file: str) -> None:
        self._error_file = error_file
        self._runner = runner
        self._monitor = monitor
        self._result: Any = None

    def run(self, pipeline: Any) -> None:
        with contextlib.ExitStack() as servers:
            if make := getattr(pipeline.runner, "default_job_server", None):
                pipeline.runner.default_job_server = functools.partial(_started, make, servers)
            self._run(pipeline)
            if self._monitor.is_detached:
                servers.pop_all()

    def _run(self, pipeline: Any) -> None:
        runner, monitor = self._runner, self._monitor
        monitor.enter("Submitting")
        self._result = pipeline.run()
        if runner.is_dataflow and not runner.only_stages:
            parts = runner.flags.region, self._result.job_id(), runner.flags.project
            monitor.link = "https://console.cloud.google.com/dataflow/jobs/{}/{}?project={}".format(
                *map(quote_url, parts)
            )
            _say(f"Dataflow job: {monitor.link}")
        if runner.only_stages:
            template = f"The template is at {printable(runner.flags.template_location)}"
            _say(
                f"{'This was a dry run' if runner.flags.dry_run else template}. No job was started."
            )
        if runner.only_stages or runner.flags.no_wait_until_finish:
            monitor.is_detached = True
            return
        monitor.enter("Running")
        ended = threading.Event()
        if runner.is_dataflow:
            threading.Thread(target=self._follow, args=(ended,), daemon=True).start()
        if runner.flags.streaming:
            threading.Thread(target=self._end_on_error, args=(ended,), daemon=True).start()
        try:
            with _polling_faults() as faults:
                state = self._result.wait_until_finish()
        except Exception as error:
            if not faults and self._is_stopped(error):
                return
            if not faults or isinstance(error, DataflowRuntimeException):
                raise
            raise ShardmillError(
                f"the job can no longer be followed: {_said(faults[0])}. It may still be running, "
                f"and then commits by itself. Look at {self._place} before you run again."
            ) from None
        finally:
            ended.set()
        if state not in (None, "DONE") and not self._is_stopped():
            raise RuntimeError(f"it ended in the state {state}")
        self._read_counters()

    def _is_stopped(self, failure: Exception | None = None) -> bool:
        """Whether somebody has ended a stream on purpose. Beam takes that for a failure."""
        if self._monitor.error:
            raise self._monitor.error
        state = None
        with contextlib.suppress(Exception):
            state = self._result.state
        # A job server is not told of a cancel in Flink's own console.
        state = "CANCELLED" if "JobCancellationException" in str(failure) else state
        if state == "CANCELLED" and not self._runner.flags.streaming:
            raise ShardmillError("the job was cancelled. Run again to go on from what it has done.")
        return state in ("CANCELLED", "DRAINED")

    def _end_on_error(self, ended: threading.Event) -> None:
        """A runner tries a stream's step again for ever, also where only a person can help."""
        while not ended.wait(ERROR_SECONDS):
            if (error := take_error(self._error_file)) and not self._monitor.error:
                self._monitor.error = error
            if self._monitor.error:
                with contextlib.suppress(Exception):
                    self._result.cancel()

    def leave(self) -> None:
        if self._result is not None:
            _say(f"The job goes on, and commits by itself. Cancel it at {self._place}.")

    def explain(self, failure: BaseException) -> BaseException:
        if is_verbose() or isinstance(failure, ShardmillError):
            return failure
        said = _said(failure)
        if self._result is None:
            return ShardmillError(
                f"the job could not be submitted to {self._runner.flags.runner}: {said}. Check "
                "Beam's flags and the account's permissions, or run again with --verbose."
            )
        return ShardmillError(f"the job failed: {said}. Its logs are at {self._place}.")

    @property
    def _place(self) -> str:
        return self._monitor.link or "the runner's console"

    def _follow(self, ended: threading.Event) -> None:
        while not ended.wait(_METRICS_SECONDS):
            self._read_counters()

    def _read_counters(self) -> None:
        # Some runners have no metrics, and none is worth a finished job.
        with contextlib.suppress(Exception):
            scanned = rows_scanned_by(self._result)
            self._monitor.advance(rows=max(scanned - self._monitor.rows_scanned, 0))


def _started(make: Callable[[Any], Any], servers: contextlib.ExitStack, options: Any) -> Any:
    """A job server of Beam's own. Its start ends with a signal handler, which no thread may set."""
    server = make(options)
    servers.callback(server.stop)
    # Any other fault comes again when Beam starts it.
    with contextlib.suppress(ValueError):
        server.start()
    return server


@contextlib.contextmanager
def _polling_faults() -> Iterator[list[BaseException]]:
    """Beam asks for a Dataflow job's state in a thread, and lets that thread die of any fault."""
    faults: list[BaseException] = []
    earlier = threading.excepthook

    def note(fault: threading.ExceptHookArgs) -> None:
        names = {frame.f_code.co_name for frame, _ in traceback.walk_tb(fault.exc_traceback)}
        if fault.exc_value and "poll_for_job_completion" in names:
            faults.append(fault.exc_value)
        else:
            earlier(fault)

    threading.excepthook = note
    try:
        yield faults
    finally:
        threading.excepthook = earlier


def _said(failure: BaseException) -> str:
    if hasattr(failure, "details") and callable(failure.details):
        return printable(str(failure.details()))
    lines = [line.strip() for line in str(failure).splitlines() if line.strip()]
    return printable(lines[-1][:500] if lines else type(failure).__name__).rstrip(".")


def _say(line: str) -> None:
    print("\r\x1b[K" * sys.stderr.isatty() + line, file=sys.stderr, flush=True)
