"""`shardmill build`, `fit` and `cache`."""

import dataclasses
import os
import sys
from argparse import Namespace

from shardmill import storage
from shardmill.cache import Cache, Entry
from shardmill.cli.recipes import recipe_of
from shardmill.cli.terminal import ProgressLine, print_json
from shardmill.dataset.folder import INTERNAL, DatasetFolder
from shardmill.errors import UsageError, printable
from shardmill.pipelines.build import cache_of, launch
from shardmill.pipelines.result import BuildResult, build_summary, fit_summary
from shardmill.pipelines.update import Settings
from shardmill.recipe.model import Recipe
from shardmill.threads import map_waiting
from shardmill.units import count_of, format_size


def build(arguments: Namespace) -> None:
    result = _run(arguments, write=True)
    print("\n".join(build_summary(result)), file=sys.stderr)


def fit(arguments: Namespace) -> None:
    result = _run(arguments, write=False)
    done = fit_summary(result)
    if result.finished and DatasetFolder(result.path).manifest().next_transform:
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
