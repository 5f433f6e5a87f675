"""`shardmill build`, `fit` and `cache`."""

import dataclasses
import os
import sys
from argparse import Namespace
from collections.abc import Mapping

from shardmill import storage
from shardmill.cache import Cache, Entry
from shardmill.chunks import how_joined, how_ruled
from shardmill.cli.recipes import recipe_of
from shardmill.cli.terminal import ProgressLine, notes_table, print_json
from shardmill.dataset.folder import INTERNAL, REJECTS, DatasetFolder
from shardmill.display import table
from shardmill.errors import UsageError, printable
from shardmill.pipelines.build import cache_of, launch
from shardmill.pipelines.result import BuildResult
from shardmill.pipelines.update import Settings
from shardmill.recipe.model import Recipe
from shardmill.storage import shown
from shardmill.threads import map_waiting
from shardmill.units import count_of, format_size


def build(arguments: Namespace) -> None:
    result = _run(arguments, write=True)
    print("\n".join(build_summary(result)), file=sys.stderr)


def fit(arguments: Namespace) -> None:
    result = _run(arguments, write=False)
    path = shown(result.path)
    if not result.finished:
        print(_pending(result), file=sys.stderr)
        return
    done = (
        f"Fitted {path} in {result.seconds:.1f} s." if result.changed else f"{path} is up to date."
    )
    if DatasetFolder(result.path).manifest().next_transform:
        done += " Its shards keep the transform that made them until `shardmill build` runs."
    print(done, file=sys.stderr)


def _run(arguments: Namespace, write: bool) -> BuildResult:
    with ProgressLine() as line:
        variant, output = (arguments.variant, arguments.output) if write else (None, None)
        how = arguments.overwrite, arguments.workers, arguments.beam_args, line.show, variant
        result = launch(recipe_of(arguments), Settings(write, *how), output)
    print_detected(result)
    for reason in result.rescans:
        print(f"Earlier data may be read again: {printable(reason)}.", file=sys.stderr)
    if arguments.json:
        print_json(dataclasses.asdict(result))
    return result


def print_detected(result: BuildResult) -> None:
    if result.detected:
        print(f"Detected: {printable('; '.join(result.detected))}", file=sys.stderr)


def _pending(result: BuildResult) -> str:
    going_on = " The job has not been waited for, and commits by itself." * bool(result.job)
    return f"No new rows are in {shown(result.path)} yet.{going_on}"


def build_summary(result: BuildResult) -> list[str]:
    if not result.finished:
        return [_pending(result)]
    path, rows = shown(result.path), count_of(result.rows_written, "row")
    if result.rows_packed is not None:
        rows += f" packed into {result.rows_packed:,},"
    size = f"{rows} in {count_of(result.shards, 'shard')}, {format_size(result.bytes)}"
    lines = [
        f"Built {path} in {result.seconds:.1f} s: {size}."
        if result.changed
        else f"{path} is up to date: {size}."
    ]
    lines.append("  " + ", ".join(f"{name} {rows:,}" for name, rows in result.splits.items()))
    if result.rows_added or result.rows_written != result.rows_read:
        added = f" + {result.rows_added:,} added" if result.rows_added else ""
        place = f" (see {os.path.join(path, REJECTS)})" if result.rows_rejected else ""
        lines.append(
            f"  {result.rows_read:,} read{added} = {result.rows_written:,} written + "
            f"{result.rows_filtered:,} filtered + {result.rows_rejected:,} rejected{place}"
        )
    lines += [f"  {how_joined(step, **rows)}" for step, rows in result.joins.items()]
    lines += [f"  {how_ruled(*each)}" for each in result.rules.items()]
    lines += [
        f"  warning: the split {name} has no rows" for name, n in result.splits.items() if not n
    ]
    if result.notes and result.changed:
        lines.append(notes_table(result.notes))
    if result.variants:
        lines.append(f"  one copy for {count_of(len(result.variants), 'variant')}")
    if result.drift:
        lines += ["Drift of the new rows", table((n, _drift(d)) for n, d in result.drift.items())]
    return lines


def _drift(found: Mapping[str, float]) -> str:
    if "unknown_rate" in found:
        new, fitted = found["unknown_rate"], found["fitted_unknown_rate"]
        return f"{new:.2%} unknown, and {fitted:.2%} in the fit"
    return (
        f"mean {found['mean']:.6g}, and {found['fitted_mean']:.6g} in the fit: "
        f"{found['mean_shift']:+.2f} standard deviations"
    )


def cache(arguments: Namespace) -> None:
    found = _cache_at(arguments.target)
    removed = [
        e for e in found.entries() if arguments.clear or (arguments.prune and not e.is_current)
    ]
    map_waiting(storage.remove, [entry.path for entry in removed])
    left = found.entries()
    groups = {"kept": left, "unused": [e for e in left if not e.is_current], "removed": removed}
    if arguments.json:
        sizes = {name: {"files": len(own), "bytes": _size(own)} for name, own in groups.items()}
        print_json({"path": found.root, **sizes})
        return
    kept, unused, gone = (
        f"{count_of(len(own), 'file')}, {format_size(_size(own))}" for own in groups.values()
    )
    print(f"{storage.shown(found.root)}: {kept}. Not used by the last fit: {unused}.")
    if removed:
        print(f"Removed {gone}.")


def _cache_at(target: str) -> Cache:
    if not storage.is_folder(storage.resolve(target, os.getcwd())):
        return cache_of(Recipe.load(target))
    folder = DatasetFolder.at(target)
    if not storage.is_folder(folder.path(INTERNAL)):
        raise UsageError(f"{folder} is not an output of shardmill. Give a recipe, or its output.")
    return folder.default_cache


def _size(entries: list[Entry]) -> int:
    return sum(entry.size for entry in entries)
