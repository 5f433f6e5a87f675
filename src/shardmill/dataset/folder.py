"""A dataset's folder: where each file lies, and how to read it without trusting it."""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from pydantic import ValidationError

from shardmill import storage
from shardmill.arrow.hashing import digest
from shardmill.cache import Cache
from shardmill.dataset.manifest import FORMAT_VERSION, Manifest, Receipt, Segment, StoredFile
from shardmill.errors import DatasetError, StorageError, UsageError, printable, quote
from shardmill.options import Record
from shardmill.threads import map_waiting, map_waiting_ahead

MANIFEST = "manifest.json"
REJECTS = "rejects"
TRANSFORM = "transform"
INTERNAL = "_shardmill"
INDEXES = f"{INTERNAL}/indexes"
POSITIONS = f"{INTERNAL}/positions"
SEGMENTS = f"{INTERNAL}/segments"
TRANSFORMS = f"{INTERNAL}/transforms"
STAGED = f"{INTERNAL}/staged"
SPILL = f"{STAGED}/spill"
JOBS = f"{INTERNAL}/jobs"
RECEIPTS = f"{INTERNAL}/receipts"
OWNED = f"{INTERNAL}/owned"
RETIRED = f"{INTERNAL}/retired"
PRIVATE = ".shardmill"

_FEWEST_LISTED = 8

RESTORE = "Restore it from a copy, or write the dataset again with --overwrite."

R = TypeVar("R", bound=Record)
T = TypeVar("T")


@dataclass(frozen=True)
class DatasetFolder:
    root: str
    """Absolute, or a URL."""
    seen: str | None = field(default=None, compare=False)
    """The version of the manifest that a commit may replace, or "" for none."""

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "DatasetFolder":
        if not isinstance(path, str | os.PathLike):
            raise UsageError(f"expected the path of a dataset's folder, but found {quote(path)}.")
        return cls(storage.resolve(os.fspath(path), os.getcwd()))

    def __str__(self) -> str:
        return storage.shown(self.root)

    def path(self, *parts: str) -> str:
        return os.path.join(self.root, *parts)

    @property
    def is_remote(self) -> bool:
        return storage.is_url(self.root)

    @property
    def staging(self) -> "DatasetFolder":
        """Where files lie until their commit. Objects get their final names at once."""
        return self if self.is_remote else DatasetFolder(self.path(STAGED))

    @property
    def private_root(self) -> str:
        """A folder outside the dataset, for what must not be shared with it, such as rare tokens.

        It lies beside the dataset, where every worker that can write the shards can reach it.
        """
        parent, name = os.path.split(self.root)
        if storage.is_url(parent) if self.is_remote else name and _is_writable(parent):
            return os.path.join(parent, PRIVATE, name)
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        return os.path.join(home, "shardmill", digest(self.root))

    @property
    def default_cache(self) -> Cache:
        """It counts every token, so it must not travel with the dataset."""
        return Cache(os.path.join(self.private_root, "cache"))

    def as_seen_now(self) -> "DatasetFolder":
        if (status := storage.status_of(path := self.path(MANIFEST))) is None:
            return DatasetFolder(self.root, "")
        # On a disk, a copy or a change of owner makes a new version of the same manifest.
        seen = status.version if self.is_remote else storage.checksum_of(path)
        return DatasetFolder(self.root, seen)

    def has_manifest(self) -> bool:
        return storage.is_file(self.path(MANIFEST))

    def manifest(self) -> Manifest:
        if not self.has_manifest():
            found = "it has no manifest.json" if storage.is_folder(self.root) else "no such folder"
            found = "it is a file" if storage.is_file(self.root) else found
            raise DatasetError(
                f"{self}: no dataset here ({found}). Give the output.path of a recipe, after "
                "`shardmill build` has finished."
            )
        path = self.path(MANIFEST)
        data = storage.read_bytes(path)
        _check_version(path, data)
        return _parse(Manifest, path, data)

    def receipts(self, manifest: Manifest) -> list[Receipt]:
        """Everything that was written, in row order."""
        return list(self.each_receipt(manifest))

    def each_receipt(self, manifest: Manifest) -> Iterator[Receipt]:
        return self._each_in(manifest.contents.segments if manifest.contents else ())

    def receipts_in(self, files: Sequence[StoredFile]) -> list[Receipt]:
        return list(self._each_in(files))

    def _each_in(self, files: Sequence[StoredFile]) -> Iterator[Receipt]:
        contents = (map_waiting_ahead if self.is_remote else map)(self.read, files)
        for file, data in zip(files, contents, strict=True):
            yield from _parse(Segment, self.path(file.path), data).receipts

    def find(self, file: StoredFile) -> str:
        """The path of a file of the right size, also after a later build has retired it."""
        return self.locate(file)[0]

    def find_all(self, files: Collection[StoredFile]) -> None:
        """Raises unless each is there."""
        list((map_waiting if self.is_remote else map)(self.find, self.unlisted(files)))

    def unlisted(self, files: Collection[StoredFile]) -> list[StoredFile]:
        """Those that need a request each. One page of a listing answers for a thousand objects."""
        by_folder: dict[str, list[StoredFile]] = {}
        for file in files:
            by_folder.setdefault(file.path.rpartition("/")[0], []).append(file)
        left = (map_waiting if self.is_remote else map)(self._unlisted, by_folder.values())
        return [file for own in left for file in own]

    def _unlisted(self, files: list[StoredFile]) -> list[StoredFile]:
        if not self.is_remote or len(files) <= _FEWEST_LISTED:
            return files
        left = {self.path(file.path): file for file in files}
        prefix = os.path.commonprefix(list(left))  # noqa: RUF071 - a task's files share a stem
        for url, status in storage.store_of(self.root).listing(prefix):
            if url in left and left[url].size == status.size:
                del left[url]
        return list(left.values())

    def locate(self, file: StoredFile) -> tuple[str, storage.FileStatus]:
        for path in (self.path(file.path), self.path(RETIRED, file.path)):
            if (status := storage.status_of(path)) is None:
                continue
            if not storage.lies_inside(path, self.root):
                raise DatasetError(
                    f"{storage.shown(path)} is a link that leads out of the dataset's folder. "
                    "Replace it with the file itself."
                )
            if status.size != file.size:
                raise self.damaged(file, f"has {status.size:,} bytes and should have {file.size:,}")
            return path, status
        raise self.damaged(file, "is missing")

    def opened(self, file: StoredFile, open_path: Callable[[str], T]) -> T:
        try:
            return open_path(self.find(file))
        except StorageError:
            # A writer may have retired the file between the two calls.
            return open_path(self.find(file))

    def read(self, file: StoredFile) -> bytes:
        data = self.opened(file, storage.read_bytes)
        if hashlib.sha256(data).hexdigest() != file.sha256:
            raise self.altered(file)
        return data

    def check(self, file: StoredFile) -> None:
        if storage.checksum_of(self.find(file)) != file.sha256:
            raise self.altered(file)

    def altered(self, file: StoredFile) -> DatasetError:
        return self.damaged(file, "was altered: its checksum is not the one in the manifest")

    def damaged(self, file: StoredFile, how: str) -> DatasetError:
        return DatasetError(f"{storage.shown(self.path(file.path))} {how}. {RESTORE}")


def _is_writable(folder: str) -> bool:
    if os.path.exists(folder):
        return os.access(folder, os.W_OK)
    return _is_writable(os.path.dirname(folder))


def _check_version(path: str, data: bytes) -> None:
    try:
        version = json.loads(data)["format_version"]
    except (ValueError, KeyError, TypeError, RecursionError):
        version = None
    if not isinstance(version, int) or version < 1:
        raise DatasetError(f"{storage.shown(path)} is damaged, or is not shardmill's. {RESTORE}")
    if version > FORMAT_VERSION:
        raise NewerFormat(
            f"{storage.shown(path)} has format_version {version}, which is newer than this "
            f"release of shardmill reads (up to {FORMAT_VERSION}). Upgrade shardmill."
        )


class NewerFormat(DatasetError):
    """A dataset from a later release, which not even `--overwrite` may touch."""


def _parse(model: type[R], path: str, data: bytes) -> R:
    try:
        return model.model_validate_json(data)
    except ValidationError as error:
        problem = error.errors()[0]
        where = printable(".".join(map(str, problem["loc"])))
        reason = problem["msg"].removeprefix("Value error, ")
        raise DatasetError(
            f"{storage.shown(path)} is damaged ({where}: {reason}). {RESTORE}"
        ) from None
