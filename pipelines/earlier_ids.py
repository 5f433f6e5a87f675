"""Finds the ids that an output has given, for the ops that keep them."""

import json
from collections.abc import Iterable, Mapping, Sequence

from shardmill import storage
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.manifest import Manifest
from shardmill.errors import DatasetError, RecipeError
from shardmill.recipe.model import Recipe
from shardmill.recipe.variants import BASE
from shardmill.transforms.feature import Chain, Step
from shardmill.transforms.op import Statistics
from shardmill.transforms.ops.categories import Label, Vocabulary
from shardmill.transforms.statistics.passes import earlier_key
from shardmill.transforms.transform import FittedTransform


def earlier_ids(recipe: Recipe, variants: Mapping[str, Sequence[Chain]]) -> dict[str, Statistics]:
    """By `earlier_key`. They outlast an edit of the recipe, as long as a name stays."""
    wanted = {variant: _keeping(chains) for variant, chains in variants.items()}
    if not (recipe.output and any(wanted.values())):
        return {}
    folder, found = (
        DatasetFolder(storage.resolve(recipe.output.path, recipe.base)),
        dict[str, Statistics](),
    )
    try:
        manifest = folder.manifest() if folder.has_manifest() else None
        # A later fit has all the ids of the one that the shards were made with.
        fit = manifest and (manifest.next_transform or manifest.transform)
        for variant, own in ({BASE: fit, **fit.variants} if fit else {}).items():
            given = _given_by(FittedTransform(folder.read(own.file))) if wanted.get(variant) else {}
            for chain, step in wanted.get(variant, ()):
                for name in (name for name in _names_of(chain, step) if name in given):
                    found.setdefault(earlier_key(step), given[name])
    except DatasetError as error:
        raise DatasetError(
            f"{error} keep_ids needs that transform. Restore it, or delete the output to number "
            "the tokens anew."
        ) from None
    return found


def ids_lost(
    folder: DatasetFolder, manifest: Manifest, variants: Mapping[str, Sequence[Chain]]
) -> list[str]:
    """The features of an output whose kept ids a build of these would not take over."""
    if "keep_ids" not in json.dumps(manifest.recipe):
        return []
    fit, lost = manifest.next_transform or manifest.transform, dict[str, None]()
    fits = {manifest.recipe.get("variant", BASE): fit, **fit.variants} if fit else {}
    for variant, own in fits.items():
        taken = {name for each in _keeping(variants.get(variant, ())) for name in _names_of(*each)}
        try:
            kept = _keeping(FittedTransform(folder.read(own.file)).chains.values())
        except (DatasetError, RecipeError):
            # It may be restored, or its plugin installed again.
            return ["its features"]
        lost |= {c.name: None for c, step in kept if taken.isdisjoint(_names_of(c, step))}
    return list(lost)


def _keeping(chains: Iterable[Chain]) -> list[tuple[Chain, Step]]:
    return [(chain, step) for chain in chains for step in chain.steps if _keeps_ids(step)]


def _keeps_ids(step: Step) -> bool:
    return isinstance(step.op, Vocabulary | Label) and step.op.keep_ids


def _names_of(chain: Chain, step: Step) -> list[tuple[str, str, str]]:
    shared = [(step.op.name, "shared", step.op.shares)] if step.op.shares else []
    return [*shared, (step.op.name, "feature", chain.name)]


def _given_by(transform: FittedTransform) -> dict[tuple[str, str, str], Statistics]:
    steps = ((chain, step) for chain in transform.chains.values() for step in chain.steps)
    return {
        name: transform.known[step.key]
        for chain, step in steps
        if isinstance(step.op, Vocabulary | Label)
        for name in _names_of(chain, step)
    }
