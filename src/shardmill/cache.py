"""A folder of results that can always be made again, so a damaged one counts as absent."""

import contextlib
import hashlib
import os
import re
from dataclasses import dataclass

from shardmill import storage
from shardmill.errors import StorageError
from shardmill.storage.new_file import PARTIAL_NAME
from shardmill.storage.objects import Unavailable

JOB_FILE = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}\.job")
_ENTRY = re.compile(
    rf"[0-9a-f]{{32}}\.cached|spill-[0-9a-f]{{32}}/[0-9a-f]{{32}}\.arrows|jobs/{JOB_FILE.pattern}"
)
_LAST_FIT = "last-fit"
_CHECKSUM_BYTES = 32


@dataclass(frozen=True)
class Entry:
    path: str
    size: int
    is_current: bool
    """Whether the last fit wrote or read it."""


@dataclass(frozen=True)
class Cache:
    root: str

    @property
    def jobs(self) -> str:
        """For the stages of jobs on other machines, which hold as much as the summaries do."""
        return os.path.join(self.root, "jobs")

    def get(self, key: str) -> bytes | None:
        try:
            data = storage.read_bytes(self._path(key))
        except StorageError:
            return None
        checksum, content = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        if checksum != _checksum(key, content):
            return None
        with contextlib.suppress(StorageError):
            storage.touch(self._path(key))
        return content

    def put(self, key: str, content: bytes) -> None:
        data = _checksum(key, content) + content
        try:
            storage.write_atomically(self._path(key), data)
        except StorageError as error:
            # A run that shares the cache may have cleared the unfinished file away.
            if not isinstance(error.__cause__, FileNotFoundError):
                raise
            storage.write_atomically(self._path(key), data)

    def begin_fit(self) -> None:
        try:
            storage.write_atomically(os.path.join(self.root, _LAST_FIT), b"")
        except Unavailable:
            raise
        except StorageError as error:
            advice = "The cache of statistics goes there. Name another folder as statistics.cache."
            raise type(error)(f"{error} {advice}") from error.__cause__

    def clear_unfinished(self) -> None:
        """Deletes what a kill has left. An object appears whole, or not at all."""
        names = [] if storage.is_url(self.root) else storage.names_in(self.root)
        for name in filter(PARTIAL_NAME.fullmatch, names):
            storage.remove(os.path.join(self.root, name))

    def entries(self) -> list[Entry]:
        """Only files of its own, since users may put the cache in any folder."""
        found = storage.files_under(self.root)
        mark = found.get(os.path.join(self.root, _LAST_FIT))
        return [
            Entry(path, status.size, not mark or status.modified >= mark.modified)
            for path, status in found.items()
            if _ENTRY.fullmatch(path.removeprefix(os.path.join(self.root, "")))
        ]

    def _path(self, key: str) -> str:
        return os.path.join(self.root, f"{key}.cached")


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
