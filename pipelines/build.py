"""`build` and `fit`."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardmill import storage
from shardmill.cache import Cache
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.lock import writing_lock
from shardmill.dataset.writer import refuse_foreign_files
from shardmill.errors import RecipeError, UsageError, under
from shardmill.io_connectors.files.source import listing_notes
from shardmill.pipelines.functions import inputs_of
from shardmill.pipelines.progress_bar import progress_bar
from shardmill.pipelines.result import BuildResult
from shardmill.pipelines.runners.dependencies import check_recipe
from shardmill.pipelines.runners.options import Runner
from shardmill.pipelines.update import Settings, Update
from shardmill.recipe.model import Recipe, RecipeLike, differing_keys


def build(
    recipe: RecipeLike,
    *,
    variant: str | None = None,
    output: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    beam_args: Sequence[str] = (),
    stop: threading.Event | None = None,
) -> BuildResult:
    """Fits the transform, applies it and writes the dataset, or brings an earlier one up to date.

    With an unbounded source it runs until Ctrl-C, SIGTERM or `stop`, and then commits what it has.

    Args:
      recipe: The path of a YAML or JSON file, the same content as a dict, or a `Recipe`.
      variant: Writes this variant out in full, as a dataset of its own, with the recipe's cache.
      output: Where to write that variant. By default the recipe's path, then `-` and its name.
      overrides: Values to set in the recipe, by dotted key, such as `{"bad_rows.max": 10}`.
      overwrite: Replaces an output that is damaged, or that could not be built again.
      workers: How many threads read and write locally. By default one for each core.
      beam_args: Beam's own flags, such as `["--direct_running_mode=multi_processing"]`.
      stop: Ends a local stream, from another thread.
    """
    settings = Settings(True, overwrite, workers, beam_args, variant=variant, stop=stop)
    return _watched(Recipe.of(recipe, overrides), settings, output)


def fit(
    recipe: RecipeLike,
    *,
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    beam_args: Sequence[str] = (),
) -> BuildResult:
    """Stores the statistics and the transform of every variant, and writes no shards."""
    return _watched(Recipe.of(recipe, overrides), Settings(False, overwrite, workers, beam_args))


def _watched(
    recipe: Recipe, settings: Settings, output: str | os.PathLike[str] | None = None
) -> BuildResult:
    try:
        with progress_bar() as show:
            return launch(recipe, replace(settings, on_progress=show), output)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("The build has stopped. Nothing that was stored before is lost.")
        raise interrupt.with_traceback(None) from None


def launch(
    recipe: Recipe, settings: Settings, output: str | os.PathLike[str] | None = None
) -> BuildResult:
    started = time.monotonic()
    if settings.workers is not None and settings.workers < 1:
        raise UsageError(f"workers must be 1 or more, not {settings.workers}.")
    folder = _folder_for(recipe, settings.variant, output)
    check_recipe(Runner(settings.beam_args), recipe, None if output is None else os.fspath(output))
    if recipe.is_unbounded and settings.write:
        from shardmill.pipelines.stream.start import run_stream

        return run_stream(recipe, settings, folder, cache_of(recipe))
    if recipe.is_unbounded and not settings.overwrite and _has_streamed(folder, recipe):
        return BuildResult.of(folder, False, False, 0, time.monotonic() - started)
    recipe = _for_batch(recipe)
    inputs = inputs_of(recipe)
    run = Update(inputs, settings, folder, cache_of(recipe))
    refuse_foreign_files(run.folder)
    with contextlib.closing(run), contextlib.ExitStack() as locked:
        if not run.folder.has_manifest():
            # A wrong recipe then leaves no folder behind.
            run.prepare()
        run.folder = locked.enter_context(writing_lock(run.folder))
        changed = run.bring_up_to_date()
        seconds = time.monotonic() - started
        surveys = run.plan().surveys if changed else ()
        notes = [*map(listing_notes, inputs.all_partitions), *(survey.notes for survey in surveys)]
        detected = list(dict.fromkeys(note for own in notes for note in own))
        if run.monitor and run.monitor.is_detached:
            return BuildResult.pending(run.folder, seconds, run.monitor.link)
        result = BuildResult.of(
            run.folder, settings.write, changed, run.rows_scanned, seconds, run.rescans, detected
        )
        return replace(
            result,
            job=run.monitor.link if run.monitor else None,
            edited=run.edited,
            ids_changed=run.ids_changed,
        )


def _has_streamed(folder: DatasetFolder, recipe: Recipe) -> bool:
    """A stream keeps the fit that it started with."""
    manifest = folder.manifest() if folder.has_manifest() else None
    if not (manifest and manifest.stream):
        return False
    return not differing_keys(recipe.bounded().identity(), manifest.recipe)


def _for_batch(recipe: Recipe) -> Recipe:
    """`fit` goes by the bounded sources of a stream."""
    with recipe.locating():
        if not (bounded := recipe.bounded()).sources:
            raise RecipeError(
                "a fit is a full pass, which an unbounded source never finishes. Add a bounded "
                "source to fit on.",
                ("sources",),
            )
        if recipe.output and recipe.output.window and not recipe.is_unbounded:
            problem = "windows are for the rows of an unbounded source, and this recipe has none."
            raise RecipeError(problem, ("output", "window"))
    return bounded


def output_of(recipe: Recipe) -> DatasetFolder:
    with recipe.locating():
        if recipe.output is None:
            raise RecipeError("the recipe has no output. Add one: output: {path: out/NAME}.")
        with under("output", "path"):
            return DatasetFolder(storage.resolve(recipe.output.path, recipe.base))


def cache_of(recipe: Recipe) -> Cache:
    if recipe.statistics.cache is None:
        return output_of(recipe).default_cache
    with recipe.locating(), under("statistics", "cache"):
        return Cache(storage.resolve(recipe.statistics.cache, recipe.base))


def _folder_for(
    recipe: Recipe, variant: str | None, output: str | os.PathLike[str] | None
) -> DatasetFolder:
    own = output_of(recipe)
    if variant is None:
        if output is not None:
            raise UsageError(
                "an output goes with a variant. For the recipe's own, set output.path."
            )
        return own
    safe_name = re.sub(r"[^\w.=-]", "_", variant)
    folder = DatasetFolder.at(f"{own.root}-{safe_name}" if output is None else output)
    if folder == own:
        raise UsageError(f"{own} is for the copy that the variants share. Choose another output.")
    return folder
