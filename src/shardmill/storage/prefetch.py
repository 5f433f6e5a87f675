"""Fetches small objects whole and ahead of time.

A reader opens its file several times, and then asks whether it has changed. From a bucket, each of
those would be a round trip or two. One request on condition of the version answers them all.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeVar

from shardmill.storage.listing import FileInfo
from shardmill.storage.objects import HELD, Conflict, Fetched, Missing
from shardmill.storage.paths import is_url, store_of
from shardmill.threads import map_waiting_ahead

SMALL_OBJECT = 1 << 20

T = TypeVar("T")


def fetch_ahead(files: Sequence[FileInfo | None]) -> Iterator[Fetched | None]:
    """Gives None for a file that is to be read in the usual way."""
    if any(map(_is_small_object, files)):
        return map_waiting_ahead(fetch_if_small, files)
    return (None for _ in files)


def fetch_if_small(file: FileInfo | None) -> Fetched | None:
    if file and _is_small_object(file):
        # The reader finds these faults too, and explains them.
        with contextlib.suppress(Conflict, Missing):
            data = store_of(file.path).read_bytes(file.path, file.version)
            return Fetched(file.path, file.version, data)
    return None


def _is_small_object(file: FileInfo | None) -> bool:
    return file is not None and file.size <= SMALL_OBJECT and is_url(file.path)


@contextlib.contextmanager
def holding(fetched: Fetched | None) -> Iterator[None]:
    token = HELD.set(fetched)
    try:
        yield
    finally:
        HELD.reset(token)


def each_holding(fetched: Fetched | None, items: Iterator[T]) -> Iterator[T]:
    """Holds the object only while an item is being made, so that the caller sees the real one."""

    def following() -> T | None:
        with holding(fetched):
            return next(items, None)

    return iter(following, None) if fetched else items
