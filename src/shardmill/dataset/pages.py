"""A shard on object storage, which is fetched in pages as they are needed, each one once."""

import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from shardmill import storage
from shardmill.arrow.arrays import ranges
from shardmill.arrow.hashing import digest
from shardmill.dataset import page_caches
from shardmill.dataset.disk import PositionalBytes
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.manifest import StoredFile
from shardmill.dataset.page_caches import DiskCache, DiskPages, MemoryPages, Pages, page_count
from shardmill.errors import StorageError
from shardmill.storage.objects import RangeReader, Unavailable
from shardmill.threads import map_waiting, start_waiting

T = TypeVar("T")

_PAGES_IN_A_GROUP = 8
"""One request stays within a group, which one thread or process fetches at a time."""
_GROUPS_AHEAD = 2
# A binary shard is read in order at one place for each of its arrays.
_PLACES_REMEMBERED = 64


class PagedBytes(PositionalBytes):
    may_wait = True

    def __init__(self, folder: DatasetFolder, file: StoredFile, disk: DiskCache | None) -> None:
        super().__init__(folder, file)
        self._url = folder.path(file.path)
        self._key = digest(self._url, file.sha256)
        self._disk = disk if disk and disk.can_hold(file.size) else None
        self._claims: dict[tuple[int, int], threading.Lock] = {}
        self._ends: collections.deque[int] = collections.deque(maxlen=_PLACES_REMEMBERED)
        self._begun: collections.deque[int] = collections.deque(maxlen=_PLACES_REMEMBERED)

    def as_file(self) -> Any:
        def fetch(span: range) -> bytes:
            return self.between(span.start, span.stop).to_pybytes()

        return RangeReader(fetch, len(self), reads_ahead=False)

    def forget(self) -> None:
        MemoryPages.forget(self._key, len(self))
        if self._disk:
            self._disk.forget(self._key)

    def _read(self, starts: list[int], offsets: list[int]) -> pa.Buffer:
        def read(pages: Pages) -> pa.Buffer:
            missing = []
            if not pages.is_whole and (wanted := _pages_of(starts, offsets)):
                missing = [page for page in wanted if not pages.has(page)]
                self._read_ahead(pages, wanted)
                map_waiting(functools.partial(self._fetch, pages), _in_groups(missing))
            self.may_wait = bool(missing)
            return pages.read(starts, offsets)

        return self._with_pages(read)

    def _with_pages(self, use: Callable[[Pages], T]) -> T:
        if disk := self._disk:
            try:
                with contextlib.closing(DiskPages(disk, self._key, len(self))) as pages:
                    return use(pages)
            except OSError:
                # A full or broken disk only costs requests.
                self._disk = None
        return use(MemoryPages(self._key, self._claims))

    def _read_ahead(self, pages: Pages, wanted: list[int]) -> None:
        """Starts on the next pages if this read continues where an earlier one ended."""
        first, last, ends = wanted[0], wanted[-1], list(self._ends)
        self._ends.append(last)
        if last - first >= len(wanted) or last in ends or {first, first - 1}.isdisjoint(ends):
            return
        stop = (last // _PAGES_IN_A_GROUP + 1 + _GROUPS_AHEAD) * _PAGES_IN_A_GROUP
        coming = range(last + 1, min(stop, page_count(len(self))))
        for group in _in_groups(page for page in coming if not pages.has(page)):
            if group[-1] not in self._begun:
                self._begun.append(group[-1])
                # A failure shows when the pages are asked for.
                start_waiting(self._with_pages, functools.partial(self._fetch, group=group))

    def _fetch(self, pages: Pages, group: list[int]) -> None:
        size = page_caches.PAGE_BYTES
        with pages.claim(group[0] // _PAGES_IN_A_GROUP):
            for run in _runs([page for page in group if not pages.has(page)]):
                data = self._request(range(run[0] * size, min((run[-1] + 1) * size, len(self))))
                for number, page in enumerate(run):
                    pages.put(page, data[number * size : (number + 1) * size])

    def _request(self, span: range) -> bytes:
        try:
            return storage.store_of(self._url).read_range(self._url, span)
        except Unavailable:
            raise
        except StorageError:
            # This says so if the object is missing or has another size.
            self._folder.find(self._file)
            raise


def _pages_of(starts: list[int], offsets: list[int]) -> list[int]:
    sizes = np.diff(offsets)
    begins, sizes = np.array(starts, np.int64)[sizes > 0], sizes[sizes > 0]
    firsts, lasts = begins // page_caches.PAGE_BYTES, (begins + sizes - 1) // page_caches.PAGE_BYTES
    return np.unique(ranges(firsts, lasts + 1 - firsts)).tolist()


def _in_groups(pages: Iterable[int]) -> list[list[int]]:
    groups = itertools.groupby(pages, lambda page: page // _PAGES_IN_A_GROUP)
    return [list(own) for _, own in groups]


def _runs(pages: list[int]) -> list[list[int]]:
    runs = itertools.groupby(enumerate(pages), lambda each: each[1] - each[0])
    return [[page for _, page in own] for _, own in runs]
