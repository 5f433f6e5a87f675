"""Brings a dataset to where a stream can go on from, and runs the stream."""

import contextlib
import functools
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa

from shardmill import storage
from shardmill.arrow.types import schema_from_text, schema_to_text
from shardmill.cache import Cache
from shardmill.dataset.appender import take_over
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.lock import writing_lock
from shardmill.dataset.manifest import Manifest
from shardmill.dataset.staged import stage_fit_copy
from shardmill.dataset.writer import (
    DatasetWriter,
    earlier_manifest,
    refuse_foreign_files,
)
from shardmill.errors import RecipeError
from shardmill.frameworks import importing
from shardmill.io_connectors.files.source import FilePartition
from shardmill.io_connectors.files.splits import rows_of
from shardmill.io_connectors.sources.watch.source import Watch
from shardmill.io_connectors.unbounded_source import Assignment, Positions, Subscription
from shardmill.pipelines.inputs import Inputs
from shardmill.pipelines.plan import Plan
from shardmill.pipelines.progress import Monitor, watched
from shardmill.pipelines.result import BuildResult
from shardmill.pipelines.runners.dependencies import dependencies_of
from shardmill.pipelines.runners.launcher import Launcher
from shardmill.pipelines.runners.options import Runner
from shardmill.pipelines.saving import finish_drafts, stage_drafts
from shardmill.pipelines.stages import BeamOnly, Map, Stage, State
from shardmill.pipelines.stream.checks import check_stream, refuse_other_stream, refuse_unfitted
from shardmill.pipelines.stream.columns import plan_for, wait_for_columns
from shardmill.pipelines.stream.worker import StreamJob, run_until_stopped
from shardmill.pipelines.unbounded import refuse_large_joins
from shardmill.pipelines.update import Settings, Update
from shardmill.pipelines.write import stored_form
from shardmill.recipe.model import Recipe, stored_identity
from shardmill.storage import FileInfo
from shardmill.transforms import sharing

_REMOTE_WORKERS = 4
_FLUSH_ON_FLINK = "--finish_bundle_before_checkpointing"
"""Or what a step gives during a checkpoint waits for its next element, which never comes."""


def run_stream(
    recipe: Recipe, settings: Settings, folder: DatasetFolder, cache: Cache
) -> BuildResult:
    started, runner = time.monotonic(), Runner(settings.beam_args)
    check_stream(recipe, settings, runner)
    refuse_foreign_files(folder)
    bounded, scanned = recipe.bounded(), 0
    if not (bounded.sources or folder.has_manifest()):
        refuse_unfitted(Inputs.of(recipe, lists=False))
    with writing_lock(folder) as folder, watched(settings.stop) as monitor:
        earlier = earlier_manifest(folder, settings.overwrite)
        earlier = None if settings.overwrite else earlier
        if earlier:
            refuse_other_stream(recipe, folder, earlier)
        passed_over: Positions = {}
        if earlier and earlier.stream:
            schema: pa.Schema | None = schema_from_text(earlier.stream.input_schema)
        elif bounded.sources:
            inputs = Inputs.of(bounded)
            shared = files_in_both(recipe, inputs)
            schema, scanned = _build_bounded(inputs, settings, folder, cache)
            passed_over = positions_after(recipe, shared, schema) if schema else {}
        else:
            with _stopped_by_signals(monitor):
                schema = _start_without_rows(recipe, settings, folder, earlier, monitor)
        if schema is None:
            return BuildResult.pending(folder, time.monotonic() - started, None)
        try:
            plan = plan_for(recipe, schema)
            if not runner.is_local:
                plan.inputs.share_tables(cache)
            _stream(plan, settings, runner, folder, monitor, passed_over)
        finally:
            sharing.release()
        seconds = time.monotonic() - started
        if monitor.is_detached:
            return BuildResult.pending(folder, seconds, monitor.link)
        result = BuildResult.of(folder, True, True, scanned + monitor.rows_scanned, seconds)
        return replace(result, job=monitor.link)


def _build_bounded(
    inputs: Inputs, settings: Settings, folder: DatasetFolder, cache: Cache
) -> tuple[pa.Schema | None, int]:
    """Gives no schema if the job was not waited for, since the stream needs its fit."""
    with contextlib.closing(Update(inputs, settings, folder, cache)) as run:
        with inputs.recipe.locating():
            refuse_large_joins(run.plan().inputs.joined if inputs.joined else {})
        run.bring_up_to_date()
        is_detached = run.monitor and run.monitor.is_detached
        return None if is_detached else run.plan().scan.schema, run.rows_scanned


def _start_without_rows(
    recipe: Recipe,
    settings: Settings,
    folder: DatasetFolder,
    earlier: Manifest | None,
    monitor: Monitor,
) -> pa.Schema | None:
    """Commits an empty dataset unless there is one. Gives no schema if it was stopped first."""
    if earlier and earlier.transform:
        own = recipe.statistics.model_copy(update={"frozen": True})
        recipe = recipe.model_copy(update={"statistics": own})
    inputs = Inputs.of(recipe, lists=False)
    refuse_unfitted(inputs)
    is_local = Runner(settings.beam_args).is_local
    if (schema := wait_for_columns(inputs, monitor, settings.on_progress, is_local)) is None:
        return None
    plan, output, frozen = plan_for(recipe, schema), recipe.output, inputs.frozen
    assert output is not None
    if not (earlier and earlier.contents):
        if frozen:
            fit = stage_fit_copy(frozen.folder, frozen.fit, folder)
        else:
            no_rows = functools.partial(pa.RecordBatch.from_pylist, [], plan.schema)
            given = plan.views, plan.schema, plan.inputs.loaded
            fit = finish_drafts(folder, stage_drafts(folder, output.format, *given, no_rows))
        identity = earlier.recipe if earlier else recipe.bounded().identity()
        stored = stored_form(folder, fit).output_schema
        writer = DatasetWriter(folder, output.format, stored, recipe.split_names)
        writer.commit([], Manifest(recipe=identity, transform=fit, split=plan.split_rule))
    return plan.scan.schema


def _stream(
    plan: Plan,
    settings: Settings,
    runner: Runner,
    folder: DatasetFolder,
    monitor: Monitor,
    passed_over: Positions,
) -> None:
    recipe = plan.recipe
    with _stopped_by_signals(monitor) if runner.is_local else contextlib.nullcontext():
        # Before the slow import, since a follower refuses a dataset that is not yet a growing one.
        manifest = folder.manifest()
        # A job that is only staged must not shut out the one that is running.
        if not (runner.only_stages and manifest.stream):
            schema = schema_to_text(plan.scan.schema)
            manifest = take_over(
                folder,
                recipe.split_names,
                schema,
                "",
                passed_over,
                stored_identity(manifest.recipe),
            )
        assert manifest.stream is not None
        assert manifest.transform is not None
        assert recipe.output is not None
        job = StreamJob(
            run_id=monitor.id,
            folder=folder,
            writer=manifest.stream.writer,
            base=recipe.base,
            scan=plan.scan,
            processor=plan.processor,
            fit=manifest.transform,
            output=recipe.output,
            is_closed=plan.inputs.keeps_every_column,
            declared=frozenset(recipe.columns),
            bad_rows=recipe.bad_rows if "bad_rows" in recipe.model_fields_set else None,
            workers=1 if runner.is_local else settings.workers or _REMOTE_WORKERS,
            threads=settings.workers if runner.is_local else None,
        )
        if not runner.is_local:
            more = [] if runner.is_dataflow else [_FLUSH_ON_FLINK]
            runner = Runner([*runner.beam_args, "--streaming", *more])
        launcher = Launcher(runner, 1, monitor, settings.on_progress, folder, dependencies_of(plan))
        launcher.run([_stage(job, launcher)], State())


def _stage(job: StreamJob, launcher: Launcher) -> Stage:
    if launcher.runner.is_local:
        return Map(functools.partial(run_until_stopped, job), [Assignment(0, 1)])
    with importing():
        from shardmill.pipelines.stream.endless import stream_step
    return BeamOnly(functools.partial(stream_step, job, launcher.error_file))


@contextlib.contextmanager
def _stopped_by_signals(monitor: Monitor) -> Iterator[None]:
    """The first Ctrl-C or SIGTERM asks for a last commit. A second does what it always does."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    earlier = {number: signal.getsignal(number) or signal.SIG_DFL for number in numbers}

    def restore() -> None:
        for number, handler in earlier.items():
            signal.signal(number, handler)

    def stop(*_: object) -> None:
        restore()
        monitor.stop.set()

    for number in numbers:
        signal.signal(number, stop)
    try:
        yield
    finally:
        restore()


def files_in_both(recipe: Recipe, bounded: Inputs) -> list[list[FileInfo]]:
    """For each `watch`, its files that a bounded source has too."""
    found = []
    for number, watch in enumerate(recipe.sources):
        if not isinstance(watch, Watch):
            continue
        found.append(list[FileInfo]())
        for source, own in zip(bounded.recipe.sources, bounded.partitions, strict=True):
            files = (each.file for each in own if isinstance(each, FilePartition))
            shared = watch.files_among(recipe.base, {rows_of(source, f.path): f for f in files})
            if shared and watch.split not in (None, source.split):
                with recipe.locating():
                    raise RecipeError(
                        f"{storage.shown(shared[0].path)} is in the split {watch.split} here, and "
                        f"a {source.name} source reads it too. Narrow one of the paths, or give "
                        "both the same split.",
                        ("sources", number, watch.name, "path"),
                    )
            found[-1] += shared
    return found


def positions_after(recipe: Recipe, files: list[list[FileInfo]], schema: pa.Schema) -> Positions:
    positions: dict[str, object] = {}
    watches = (each for each in recipe.sources if isinstance(each, Watch))
    for ordinal, (watch, own) in enumerate(zip(watches, files, strict=True)):
        if own:
            feed = watch.open(Subscription(recipe.base, schema, ordinal=ordinal), {})
            feed.pass_over(own)
            positions.update(feed.positions())
    return positions
