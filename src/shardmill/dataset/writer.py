"""Makes staged files a dataset, in steps that each leave the earlier or the new one whole."""

import contextlib
import functools
import itertools
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from shardmill import storage
from shardmill.arrow.types import schema_to_text, type_name
from shardmill.chunks import Counts
from shardmill.dataset.folder import (
    INDEXES,
    INTERNAL,
    MANIFEST,
    OWNED,
    RECEIPTS,
    REJECTS,
    SEGMENTS,
    STAGED,
    TRANSFORM,
    TRANSFORMS,
    DatasetFolder,
    NewerFormat,
)
from shardmill.dataset.lock import commit_lock
from shardmill.dataset.manifest import Contents, Manifest, Receipt, Segment, SplitSize, StoredFile
from shardmill.dataset.retention import (
    delete_retired,
    ledgers,
    owned_paths,
    record_ownership,
    record_pending,
    retire,
    retired_objects,
)
from shardmill.dataset.staged import stage, staged_objects
from shardmill.dataset.transform_folder import refresh_transform_folder
from shardmill.errors import DatasetError, StorageError, UsageError
from shardmill.io_connectors.format import Sink
from shardmill.retry import Backoff
from shardmill.storage import local
from shardmill.storage.new_file import OWN_PATH, PARTIAL_NAME
from shardmill.storage.objects import Conflict, Unavailable
from shardmill.threads import map_waiting

_SHARDS_IN_A_SEGMENT = 4096


def refuse_foreign_files(folder: DatasetFolder) -> None:
    """Refuses a folder in which a commit would replace something that shardmill did not write."""
    if storage.is_file(folder.root):
        raise UsageError(f"{folder} is a file, and a dataset is a folder. Choose another path.")
    has_committed = bool(ledgers(folder))
    for name in (MANIFEST, TRANSFORM):
        if storage.exists(folder.path(name)) and not _is_own(folder, name, has_committed):
            raise UsageError(
                f"{folder} holds a {name} that shardmill did not write and will not replace. "
                "Move it away, or choose another output path."
            )


def _is_own(folder: DatasetFolder, name: str, has_committed: bool) -> bool:
    """A manifest that is not even JSON is a damaged one, if a commit has ever been made here."""
    if name == MANIFEST:
        with contextlib.suppress(ValueError, RecursionError):
            found = json.loads(storage.read_bytes(folder.path(name)))
            return isinstance(found, dict) and (
                str(found.get("written_by")).startswith("shardmill")
                or (has_committed and "format_version" in found)
            )
    return has_committed


def earlier_manifest(folder: DatasetFolder, overwrite: bool) -> Manifest | None:
    """What a writer is about to replace. Only `overwrite` gets past a damaged one."""
    try:
        return folder.manifest() if folder.has_manifest() else None
    except DatasetError as error:
        if isinstance(error, NewerFormat) or not overwrite:
            raise
        return None


def stage_segment(folder: DatasetFolder, receipts: Sequence[Receipt], level: int = 0) -> StoredFile:
    data = Segment(receipts=tuple(receipts)).model_dump_json(exclude_none=True).encode()
    return stage(folder, SEGMENTS, f"{level:x}", ".json", data)


def _in_segments(receipts: Sequence[Receipt]) -> list[list[Receipt]]:
    """Several segments of a large dataset are fetched and parsed side by side."""
    groups: list[list[Receipt]] = [[]]
    size = 0
    for receipt in receipts:
        if size >= _SHARDS_IN_A_SEGMENT:
            groups.append([])
            size = 0
        groups[-1].append(receipt)
        size += len(receipt.shards)
    return groups


@dataclass(frozen=True)
class DatasetWriter:
    """Makes staged shards the dataset, in one commit."""

    folder: DatasetFolder
    sink: Sink
    schema: pa.Schema
    splits: Sequence[str]

    def commit(
        self,
        receipts: Sequence[Receipt],
        manifest: Manifest,
        sources_key: str = "",
        in_place: bool = False,
    ) -> None:
        """`manifest` has all but the contents. `in_place` is for files of another program's."""
        staged = functools.partial(stage_segment, self.folder)
        contents = Contents(
            format=self.sink.name,
            format_options=self.sink.options(),
            columns={column.name: type_name(column.type) for column in self.schema},
            arrow_schema=schema_to_text(self.schema),
            parse_spec={} if in_place else self.sink.parse_spec(self.schema),
            splits=split_sizes(self.splits, receipts),
            counts=Counts.total(receipt.counts for receipt in receipts),
            segments=tuple(map_waiting(staged, _in_segments(receipts))),
            sources_key=sources_key,
            in_place=in_place,
        )
        replace_dataset(self.folder, manifest.model_copy(update={"contents": contents}), receipts)


def replace_dataset(folder: DatasetFolder, manifest: Manifest, receipts: Sequence[Receipt]) -> None:
    """Commits, and clears up after what was there before."""
    before = earlier_manifest(folder, overwrite=True)
    is_new_recipe = before and (before.recipe != manifest.recipe or not before.is_from_this_release)
    commit(folder, manifest, receipts)
    tidy(folder, bool(is_new_recipe and manifest.recipe))


def split_sizes(splits: Sequence[str], receipts: Sequence[Receipt]) -> dict[str, SplitSize]:
    sizes = {}
    for split in splits:
        shards = [shard for each in receipts for shard in each.shards if shard.split == split]
        rows, size = sum(shard.rows for shard in shards), sum(shard.data.size for shard in shards)
        sizes[split] = SplitSize(rows=rows, bytes=size, shards=len(shards))
    return sizes


def commit(folder: DatasetFolder, manifest: Manifest, receipts: Sequence[Receipt]) -> None:
    """Puts the files in place, then switches the manifest. It is safe to run twice.

    It replaces only the manifest that its run started from. A job that was not waited for holds
    no lock, and may finish after a newer one.
    """
    with commit_lock(folder):
        now = folder.as_seen_now()
        if folder.seen not in (None, now.seen) and not _has_manifest(folder, manifest):
            raise _overtaken(folder)
        with contextlib.suppress(DatasetError):
            if (earlier := folder.manifest()).stream:
                record_ownership(folder, _paths_in(folder, earlier))
        written = (file for each in receipts for file in each.files())
        put_in_place(folder, [*manifest.files(), *written])
        try:
            switch_manifest(now, manifest)
        except Conflict:
            raise _overtaken(folder) from None


def _has_manifest(folder: DatasetFolder, manifest: Manifest) -> bool:
    return folder.has_manifest() and storage.read_bytes(folder.path(MANIFEST)) == _text(manifest)


def _text(manifest: Manifest) -> bytes:
    return (manifest.model_dump_json(indent=2, exclude_none=True) + "\n").encode()


def _overtaken(folder: DatasetFolder) -> StorageError:
    return StorageError(
        f"{folder}: another run has committed a dataset here in the meantime, and that one "
        "stays. Run again to replace it."
    )


def put_in_place(folder: DatasetFolder, files: Sequence[StoredFile], records: bool = True) -> None:
    """`records` is for a caller that has not listed the files as its own."""
    if folder.is_remote:
        if records:
            marked, paths = staged_objects(folder), (file.path for file in files)
            record_ownership(folder, {p for p in paths if p in marked or p.startswith(INDEXES)})
            folder.find_all(files)
        else:
            # A few more files are not worth a listing of all.
            map_waiting(folder.find, files)
        return
    arriving = _arriving(folder, files)
    if records:
        record_ownership(folder, arriving)
    for path in sorted(arriving):
        local.move(folder.path(STAGED, path), folder.path(path))
    for file in files:
        if folder.find(file) != folder.path(file.path):
            raise folder.damaged(file, "is missing")
    for subfolder in sorted({"", INTERNAL, *(os.path.dirname(file.path) for file in files)}):
        local.sync_folder(folder.path(subfolder))


def switch_manifest(folder: DatasetFolder, manifest: Manifest) -> None:
    """On object storage it raises `Conflict` unless the one there is the one that was seen."""
    text = _text(manifest)
    if folder.is_remote:
        storage.store_of(folder.root).write_if(folder.path(MANIFEST), text, folder.seen or "")
    else:
        storage.write_atomically(folder.path(MANIFEST), text)
        local.sync_folder(folder.root)


def _paths_in(folder: DatasetFolder, manifest: Manifest) -> set[str]:
    written = (file for receipt in folder.each_receipt(manifest) for file in receipt.files())
    return {file.path for file in itertools.chain(manifest.files(), written)}


def _arriving(folder: DatasetFolder, files: Sequence[StoredFile]) -> set[str]:
    """The staged files to move. Where a user has the same file already, theirs is used."""
    owned, paths = functools.cache(lambda: owned_paths(folder)), set()
    for file in (file for file in files if os.path.exists(folder.path(STAGED, file.path))):
        place = folder.path(file.path)
        if not storage.lies_inside(place, folder.root):
            raise UsageError(
                f"{storage.shown(place)} would lie outside {folder}, because of a link. "
                "Remove the link, or choose another output path."
            )
        if not os.path.lexists(place) or file.path in owned():
            paths.add(file.path)
        elif storage.checksum_of(place) != file.sha256:
            raise UsageError(
                f"{storage.shown(place)} is in the way, and shardmill has no record of writing "
                "it. Move it away, or choose another output path."
            )
    return paths


def tidy(folder: DatasetFolder, is_new_recipe: bool = False) -> None:
    """Retires what the manifest no longer names, and deletes what no reader can still need."""
    in_use, owned = _paths_in(folder, folder.manifest()), owned_paths(folder)
    retire(folder, owned - in_use, in_use)
    if is_new_recipe:
        # No loader goes back to these, and they may hold text that this recipe leaves out.
        delete_retired(folder, (f"{REJECTS}/", f"{TRANSFORMS}/"))
    current = record_ownership(folder, owned & in_use)
    for ledger in sorted(set(ledgers(folder)) - {current}):
        storage.remove(ledger)
    if folder.is_remote:
        _delete_staged_objects(folder, in_use)
    else:
        for path in owned - in_use:
            if OWN_PATH.fullmatch(path) and storage.lies_inside(folder.path(path), folder.root):
                local.remove_if_empty(os.path.dirname(folder.path(path)))
        _delete_partial_files(folder)
        discard_staged(folder)
    refresh_transform_folder(folder)


def discard_staged(folder: DatasetFolder) -> None:
    """Frees a disk. On object storage the files stay for the next run to use."""
    if not folder.is_remote:
        # Receipts go first, so that none outlives the files that it vouches for.
        storage.remove_tree(folder.path(RECEIPTS))
        storage.remove_tree(folder.path(STAGED))


def _delete_staged_objects(folder: DatasetFolder, in_use: set[str]) -> None:
    storage.remove_tree(folder.path(RECEIPTS))
    # An index is written after a file that has a mark.
    listed = storage.files_under(folder.path(INDEXES)) if (marked := staged_objects(folder)) else ()
    indexes = {url[len(folder.root) + 1 :] for url in listed}
    unused = (marked | indexes) - in_use - retired_objects(folder).keys()
    storage.remove_all(map(folder.path, filter(OWN_PATH.fullmatch, unused)))
    storage.remove_all(folder.path(STAGED, path) for path in marked)


def _delete_partial_files(folder: DatasetFolder) -> None:
    places = map(folder.path, (OWNED, TRANSFORM))
    paths = [path for place in places for path in storage.files_under(place)]
    for parent in (folder.root, folder.path(INTERNAL)):
        with storage.reporting("list", parent):
            paths += [os.path.join(parent, name) for name in os.listdir(parent)]
    for path in paths:
        if PARTIAL_NAME.fullmatch(os.path.basename(path)):
            storage.remove(path)


class Superseded(StorageError):
    """Another run has taken the dataset over."""


def amend(
    folder: DatasetFolder,
    writer: str,
    change: Callable[[Manifest], Manifest | None],
    files: Sequence[StoredFile] = (),
    replaced: Sequence[StoredFile] = (),
) -> Manifest | None:
    """Commits what `change` makes of the latest manifest, unless that is None.

    `change` may be called again, and may then be given its own result, whose receipt was lost.
    `files` are the staged ones that it adds. `writer` names a caller that amends one at a time.
    """
    backoff = Backoff()
    with commit_lock(folder):
        while True:
            seen = folder.as_seen_now()
            if (manifest := change(seen.manifest())) is None:
                return None
            record_pending(folder, writer, [file.path for file in (*files, *replaced)])
            put_in_place(folder, files, records=False)
            try:
                switch_manifest(seen, manifest)
                break
            except Conflict:
                if not backoff.wait():
                    raise Unavailable(f"{folder}: too many writers commit at once.") from None
    if folder.is_remote:
        marked = (file.path for file in files if not file.path.startswith(INDEXES))
        storage.remove_all(folder.path(STAGED, path) for path in marked)
    return manifest
