"""Decides whether a build may replace what another recipe has made."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardmill import storage
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.manifest import Manifest
from shardmill.errors import UsageError, list_names
from shardmill.io_connectors.files.source import FilePartition, FileSource
from shardmill.io_connectors.files.tables import TableSource
from shardmill.io_connectors.source import Partition, Source
from shardmill.pipelines.earlier_ids import ids_lost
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
    if dropped := ids_lost(folder, earlier, {n: view.chains for n, view in inputs.views.items()}):
        return f"only it has the ids that keep_ids has kept for {list_names(sorted(dropped))}"
    for path in _joined_paths(earlier.recipe):
        place = storage.resolve(path, inputs.recipe.base)
        if not storage.matching_files(path, inputs.recipe.base):
            return f"{storage.shown(place)}, which it was joined with, is gone"
    stored = {mark for receipt in folder.each_receipt(earlier) for mark in receipt.partitions}
    places = range(max(len(inputs.partitions), len(earlier.recipe["sources"])))
    parts = [each for own in inputs.partitions for each in own]
    if stored and stored <= {mark_of(number, each) for each in parts for number in places}:
        return ""
    if "sources" in keys:
        return "this one does not read all of its data"
    # Marks do not tell a file that has changed from one that has gone, and may have no other copy.
    sources = zip(inputs.recipe.sources, inputs.partitions, strict=True)
    if stored and any(_could_lose_files(*each, inputs.recipe.base) for each in sources):
        return "some files that it was made from have changed or are gone"
    return ""


def _joined_paths(recipe: Mapping[str, Any]) -> list[str]:
    joins = (each["join"] for each in recipe.get("rows", ()) if "join" in each)
    sources = (each["source"] for each in joins if isinstance(each["source"], Mapping))
    given = (own.get("path", ()) for each in sources for own in each.values())
    return [path for each in given for path in ([each] if isinstance(each, str) else each)]


def _could_lose_files(source: Source[Any], partitions: Sequence[Partition], base: str) -> bool:
    """A file that it names would be missed, and a table keeps its own history."""
    if not isinstance(source, FileSource) or isinstance(source, TableSource):
        return False
    files = {each.file.path for each in partitions if isinstance(each, FilePartition)}
    return files != {storage.resolve(path, base) for path in source.path}
