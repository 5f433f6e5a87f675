"""Where the fetched pages of an object are kept: in memory, or in a sparse file on a disk."""

import abc
import contextlib
import fcntl
import os
import re
import threading
import time
from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa

from shardmill import storage
from shardmill.dataset.disk import read_at
from shardmill.errors import UsageError, quote
from shardmill.io_connectors.formats.blocks import PAGES

PAGE_BYTES = 1 << 20

_OWN_NAME = re.compile(r"[0-9a-f]{32}\.(pages?|\d+\.lock)")
# A process looks at the whole folder only after it has added this share of the limit.
_SHARE_BETWEEN_TRIMS = 0.05
_BLOCK_BYTES = 4096
_POLL_SECONDS, _PATIENCE_SECONDS = 0.005, 20


def page_count(size: int) -> int:
    return -(-size // PAGE_BYTES)


class Pages(abc.ABC):
    """One object's, for the time of one read. A page that it has stays until it is closed."""

    is_whole = False

    @abc.abstractmethod
    def has(self, page: int) -> bool: ...

    @abc.abstractmethod
    def put(self, page: int, content: bytes) -> None: ...

    @abc.abstractmethod
    def claim(self, group: int) -> contextlib.AbstractContextManager[object]:
        """Waits until nobody else is fetching these pages."""

    @abc.abstractmethod
    def read(self, starts: list[int], offsets: list[int]) -> pa.Buffer: ...

    def close(self) -> None:  # noqa: B027 - memory needs no closing
        pass


class MemoryPages(Pages):
    def __init__(self, key: str, claims: dict[tuple[int, int], threading.Lock]) -> None:
        self._key = key
        self._claims = claims
        self._held: dict[int, bytes] = {}

    def has(self, page: int) -> bool:
        if content := PAGES.find((self._key, page)):
            self._held[page] = content
        return page in self._held

    def put(self, page: int, content: bytes) -> None:
        self._held[page] = content
        PAGES.keep((self._key, page), content, len(content))

    def claim(self, group: int) -> threading.Lock:
        # A thread that held a lock has not survived a fork.
        return self._claims.setdefault((os.getpid(), group), threading.Lock())

    def read(self, starts: list[int], offsets: list[int]) -> pa.Buffer:
        buffer = pa.allocate_buffer(offsets[-1])
        into = memoryview(buffer).cast("B")
        pages = {page: memoryview(content) for page, content in self._held.items()}
        for start, at, end in zip(starts, offsets, offsets[1:], strict=False):
            while at < end:
                page, within = divmod(start, PAGE_BYTES)
                piece = pages[page][within : within + end - at]
                into[at : at + len(piece)] = piece
                start, at = start + len(piece), at + len(piece)
        return buffer

    @staticmethod
    def forget(key: str, size: int) -> None:
        for page in range(page_count(size)):
            PAGES.drop((key, page))


class DiskCache:
    """A folder with a file for each object, of which those that were used longest ago go first."""

    def __init__(self, root: str, limit: int) -> None:
        self.root = root
        self.limit = limit
        self._room = 0.0

    @classmethod
    def at(cls, path: str | os.PathLike[str], limit: int) -> "DiskCache":
        if not isinstance(path, str | os.PathLike) or storage.is_url(os.fspath(path)):
            raise UsageError(f"cache_dir must be a folder on this machine, not {quote(path)}.")
        root = storage.resolve(os.fspath(path), os.getcwd())
        with storage.reporting("write", root):
            os.makedirs(root, exist_ok=True)
        return cls(root, limit)

    def can_hold(self, size: int) -> bool:
        return size + 2 * _BLOCK_BYTES <= self.limit * (1 - _SHARE_BETWEEN_TRIMS)

    def path(self, key: str) -> str:
        return os.path.join(self.root, f"{key}.pages")

    def forget(self, key: str) -> None:
        _remove(self.path(key))

    def count(self, size: int) -> None:
        """Takes note of bytes that were added, and makes room for more."""
        self._room -= size + 2 * _BLOCK_BYTES
        if self._room < 0:
            self._room = self.limit * _SHARE_BETWEEN_TRIMS
            self._trim(self.limit - self._room)

    def _trim(self, size: float) -> None:
        found = []
        with contextlib.suppress(OSError), os.scandir(self.root) as entries:
            for entry in (each for each in entries if _OWN_NAME.fullmatch(each.name)):
                with contextlib.suppress(OSError):
                    status = entry.stat()
                    found.append((status.st_mtime_ns, status.st_blocks * 512, entry.path))
        for _, own, path in sorted(found, reverse=True):
            if (size := size - own) < 0:
                _remove(path)


class DiskPages(Pages):
    """The object's bytes at their own places, and then a byte for each page that is there.

    So rows are read from it as from a shard on a disk. Nothing is synced, since rows have
    checksums.
    """

    def __init__(self, cache: DiskCache, key: str, size: int) -> None:
        self._cache = cache
        self._key = key
        self._size = size
        self._handle = os.open(cache.path(key), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            marks = os.pread(self._handle, count := page_count(size), size)
            self.is_whole = marks == b"\1" * count
            self._mark_used()
        except OSError:
            self.close()
            raise

    def has(self, page: int) -> bool:
        return os.pread(self._handle, 1, self._size + page) == b"\1"

    def put(self, page: int, content: bytes) -> None:
        for data, place in ((content, page * PAGE_BYTES), (b"\1", self._size + page)):
            if os.pwrite(self._handle, data, place) < len(data):
                raise OSError("the disk is full")
        self._mark_used()
        self._cache.count(len(content))

    @contextlib.contextmanager
    def claim(self, group: int) -> Iterator[None]:
        """It also holds for other processes, such as the ranks of one host."""
        path = os.path.join(self._cache.root, f"{self._key}.{group}.lock")
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            with open(path, "ab") as file:
                try:
                    # Each holder removes the file, and a newcomer may have locked the next one.
                    is_own = _try_lock(file) and os.fstat(file.fileno()).st_nlink
                    # The holder may be stopped, or have died and left the lock to its children.
                    if is_own or time.monotonic() > deadline:
                        try:
                            yield
                        finally:
                            _remove(path)
                        return
                finally:
                    # Closing would not do, if a child has been forked meanwhile.
                    fcntl.flock(file, fcntl.LOCK_UN)
            time.sleep(_POLL_SECONDS)

    def read(self, starts: list[int], offsets: list[int]) -> pa.Buffer:
        return read_at(self._handle, starts, offsets)

    def close(self) -> None:
        os.close(self._handle)

    def _mark_used(self) -> None:
        # The time that the system gives files is too coarse to put them in order. Only the owner
        # of a file may set another.
        with contextlib.suppress(PermissionError):
            os.utime(self._handle, ns=(time.time_ns(),) * 2)


def _try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)
