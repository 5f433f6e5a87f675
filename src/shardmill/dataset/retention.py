"""Which files of a dataset's folder are shardmill's, and how long superseded ones are kept."""

import contextlib
import json
import os
import time
from collections.abc import Collection, Iterable

from shardmill import storage
from shardmill.arrow.hashing import digest
from shardmill.dataset.folder import OWNED, RETIRED, DatasetFolder
from shardmill.storage import local
from shardmill.storage.local import sync_folder
from shardmill.storage.new_file import OWN_PATH
from shardmill.storage.objects import Missing
from shardmill.threads import map_waiting


def ledgers(folder: DatasetFolder) -> list[str]:
    return [path for path in storage.files_under(folder.path(OWNED)) if path.endswith(".txt")]


def owned_paths(folder: DatasetFolder) -> set[str]:
    texts = map_waiting(storage.read_bytes, ledgers(folder))
    return {path for text in texts for path in text.decode(errors="replace").splitlines()}


def record_ownership(folder: DatasetFolder, paths: Iterable[str]) -> str:
    """Lists files before they appear, so that even after a kill they are known from a user's."""
    paths = sorted(paths)
    ledger = folder.path(OWNED, f"{digest(paths)}.txt")
    if not storage.is_file(ledger):
        _write(folder, ledger, paths)
    return ledger


def record_pending(folder: DatasetFolder, writer: str, paths: Iterable[str]) -> None:
    """Replaces a writer's last list. What a growing dataset's manifest leads to needs none."""
    _write(folder, folder.path(OWNED, f"{writer}.txt"), paths)


def _write(folder: DatasetFolder, ledger: str, paths: Iterable[str]) -> None:
    storage.write_atomically(ledger, "\n".join(paths).encode())
    if not folder.is_remote:
        sync_folder(os.path.dirname(ledger))


GRACE_SECONDS = 24 * 3600

_LIST = f"{RETIRED}.json"


def retire(folder: DatasetFolder, paths: Collection[str], in_use: Collection[str] = ()) -> None:
    """Also deletes what was retired long enough ago, unless it is `in_use` again."""
    paths = sorted(filter(OWN_PATH.fullmatch, paths))
    if folder.is_remote:
        _retire_objects(folder, paths, in_use)
        return
    for place in map(folder.path, paths):
        if os.path.isfile(place) and storage.lies_inside(place, folder.root):
            # The grace period counts from now.
            storage.touch(place)
            local.move(place, folder.path(RETIRED, os.path.relpath(place, folder.root)))
    for path, status in storage.files_under(folder.path(RETIRED)).items():
        is_own = OWN_PATH.fullmatch(os.path.relpath(path, folder.path(RETIRED)))
        if is_own and _has_expired(status.modified) and storage.lies_inside(path, folder.root):
            storage.remove(path)


def delete_retired(folder: DatasetFolder, prefixes: tuple[str, ...]) -> None:
    """Deletes some of the retired files ahead of their time."""
    root = folder.root if folder.is_remote else folder.path(RETIRED)
    if folder.is_remote:
        paths = list(retired_objects(folder))
    else:
        paths = [os.path.relpath(place, root) for place in storage.files_under(root)]
    chosen = (path for path in paths if path.startswith(prefixes) and OWN_PATH.fullmatch(path))
    places = (os.path.join(root, path) for path in chosen)
    storage.remove_all(each for each in places if storage.lies_inside(each, folder.root))


def retired_objects(folder: DatasetFolder) -> dict[str, float]:
    """Objects cannot be moved, so they stay where they are, and a list says since when."""
    with contextlib.suppress(Missing, ValueError, TypeError, AttributeError):
        listed = json.loads(storage.read_bytes(folder.path(_LIST)))
        return {path: float(since) for path, since in listed.items() if OWN_PATH.fullmatch(path)}
    return {}


def _retire_objects(folder: DatasetFolder, paths: list[str], in_use: Collection[str]) -> None:
    before = retired_objects(folder)
    listed = dict.fromkeys(paths, time.time()) | before
    listed = {path: since for path, since in listed.items() if path not in in_use}
    expired = {path for path, since in listed.items() if _has_expired(since)}
    storage.remove_all(map(folder.path, expired))
    after = {path: since for path, since in listed.items() if path not in expired}
    if after != before:
        storage.write_atomically(folder.path(_LIST), json.dumps(after).encode())


def _has_expired(since: float) -> bool:
    return time.time() - since > GRACE_SECONDS
