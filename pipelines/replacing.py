"""Decides whether a build may replace what another recipe has made."""

from collections.abc import Callable, Mapping
from typing import Any

from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.manifest import Manifest
from shardmill.errors import UsageError
from shardmill.io_connectors.files.source import FileSource
from shardmill.io_connectors.source import Partition
from shardmill.pipelines.inputs import Inputs
from shardmill.recipe.model import differing_keys


def refuse_other_recipe(
    folder: DatasetFolder, ours: Mapping[str, Any], earlier: Manifest, why: str = ""
) -> None:
    if keys := differing_keys(ours, earlier.recipe):
        raise UsageError(
            f"{folder} was made by a different recipe (it differs in "
            f"{', '.join(keys)}){why and ', and '}{why}. "
            "Pass --overwrite to replace it, or choose another output path."
        )


def why_irreplaceable(
    folder: DatasetFolder,
    earlier: Manifest,
    inputs: Inputs,
    keys: list[str],
    mark_of: Callable[[int, Partition], str],
) -> str:
    """Empty if the recipe has only been edited, so that undoing the edit would bring all back."""
    if not earlier.recipe:
        return "no recipe could make it again"
    if earlier.stream:
        return "it has rows from an unbounded source"
    if "variant" in keys:
        return "it holds another variant"
    stored = {mark for receipt in folder.receipts(earlier) for mark in receipt.partitions}
    places = range(max(len(inputs.partitions), len(earlier.recipe["sources"])))
    parts = [each for own in inputs.partitions for each in own]
    lost = stored - {mark_of(number, each) for each in parts for number in places}
    if stored and not lost:
        return ""
    if "sources" in keys:
        return "this one does not read all of its data"
    # A file that has changed is replaced by any build. One that has gone may have no other copy.
    has_files = all(isinstance(source, FileSource) for source in inputs.recipe.sources)
    return (
        "some files that it was made from are gone"
        if has_files and len(parts) < len(stored)
        else ""
    )
