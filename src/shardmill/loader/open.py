"""`shardmill.open`, which starts a chain of loading steps from a built dataset."""

import os
from collections.abc import Callable
from dataclasses import replace

import pyarrow as pa

from shardmill.arrow.hashing import digest
from shardmill.arrow.padding import has_pad_id, holds_integer_lists, padded_like
from shardmill.arrow.types import schema_to_text
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.manifest import Manifest
from shardmill.dataset.page_caches import DiskCache
from shardmill.dataset.reader import open_split
from shardmill.errors import RecipeError, UsageError
from shardmill.loader import arguments as check
from shardmill.loader.dataset import Dataset
from shardmill.loader.follower import Followed, Moment, Span
from shardmill.loader.gaps import gaps_of
from shardmill.loader.provenance import Provenance
from shardmill.loader.stored import Stored


def open(
    path: str | os.PathLike[str],
    split: str = "train",
    variant: str | None = None,
    *,
    allow_code: bool = False,
    follow: bool = False,
    rows: int | None = None,
    since: Moment | None = None,
    until: Moment | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str = "10GB",
) -> Dataset:
    """Opens one split of a built dataset. It stays as it is now, whatever is built later.

    Args:
      path: The recipe's `output.path`.
      split: One of its splits.
      variant: One of its variants. The ops that are left run while loading.
      allow_code: Lets those ops include the Python functions that the recipe named.
      follow: For a dataset that a stream adds to: never ends, and waits for the next rows.
      rows: For such a dataset: opens it as it was when its `len` was this, to resume from a state.
      since: With `until`, keeps the event-time windows that start at or after the one and before
        the other. Times with no zone are UTC.
      until: See `since`.
      cache_dir: Keeps what is fetched from object storage, for later epochs and runs.
      cache_size: How much that folder may hold.
    """
    folder, span = DatasetFolder.at(path), Span.of(since, until)
    limit = check.byte_size("open", "cache_size", cache_size)
    manifest = folder.manifest()
    _check_growing(folder, manifest, follow, rows, span)
    cache = None if cache_dir is None else DiskCache.at(cache_dir, limit)
    whole = open_split(folder, _with_pad_ids(folder, manifest), split, cache)
    gaps = gaps_of(
        manifest.recipe, variant, manifest.contents.counts if manifest.contents else None
    )
    as_variant = _variant_of(folder, manifest, variant, allow_code)
    fit = manifest.transform
    origin = Provenance.of(
        folder, split, fit.variants[variant] if fit and variant else fit, allow_code
    )
    if follow and manifest.stream:
        like = whole.with_shards([])
        return Dataset(Followed(like, split, manifest.stream.id, span, as_variant, gaps, origin))
    if span != Span():
        whole = whole.with_shards(list(filter(span.has, whole.shards)))
    stored = Stored.of_split(whole)
    if manifest.stream:
        # Compaction changes the shards and none of the rows.
        stored = replace(stored, key=digest(manifest.stream.id, split, str(span)))
    stored = as_variant(stored) if as_variant else stored
    if manifest.stream:
        count = stored.length if rows is None else check.whole("open", "rows", rows, 0)
        if count > stored.length:
            raise UsageError(f"open: rows is {count:,}, and {folder} has {stored.length:,}.")
        stored = replace(stored, key=digest(stored.key, count), limit=count)
    return Dataset(replace(stored, gaps=gaps, provenance=origin))


def _with_pad_ids(folder: DatasetFolder, manifest: Manifest) -> Manifest:
    """Asks the transform how ids are padded, where the stored schema does not say."""
    contents, fit = manifest.contents, manifest.transform
    if contents is None or fit is None or fit.placement:
        return manifest
    schema = contents.row_schema
    if all(has_pad_id(column) for column in schema if holds_integer_lists(column)):
        return manifest
    from shardmill.transforms.transform import FittedTransform

    try:
        features = {
            each.name: each for each in FittedTransform(folder.read(fit.file)).output_schema
        }
    except RecipeError:
        # Its ops come from a plugin, which a trainer need not have.
        return manifest
    schema = pa.schema(padded_like(each, features.get(each.name, each)) for each in schema)
    contents = contents.model_copy(update={"arrow_schema": schema_to_text(schema)})
    return manifest.model_copy(update={"contents": contents})


def _variant_of(
    folder: DatasetFolder, manifest: Manifest, variant: str | None, allow_code: bool
) -> Callable[[Stored], Stored] | None:
    if variant is None and not (manifest.transform and manifest.transform.placement):
        return None
    from shardmill.loader.variants import variant_maker

    return variant_maker(folder, manifest.transform, variant, allow_code)


def _check_growing(
    folder: DatasetFolder, manifest: Manifest, follow: bool, rows: int | None, span: Span
) -> None:
    if (follow or rows is not None) and not manifest.stream:
        raise UsageError(
            f"open: follow and rows are for a dataset that grows, and {folder} has no unbounded "
            "source. Leave them out, or wait until its stream has started."
        )
    if follow and rows is not None:
        raise UsageError("open: give follow or rows, not both. To follow from a row on, use skip.")
    if span != Span() and "window" not in manifest.recipe.get("output", {}):
        raise UsageError(
            f"open: since and until choose event-time windows, and {folder} was built without "
            "output.window. Use filter."
        )
