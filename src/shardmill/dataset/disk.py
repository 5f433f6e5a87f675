"""A shard on a disk, read by position.

A memory map would cost several times as much for rows at random places, since each one maps the
pages around it, and those have to be given back.
"""

import abc
import os
import threading
from collections.abc import Callable
from itertools import repeat
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from shardmill import storage
from shardmill.arrow.arrays import Ints, offsets_of, pack_bytes
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.manifest import StoredFile
from shardmill.errors import StorageError
from shardmill.io_connectors.format import DamagedRow, ShardBytes
from shardmill.io_connectors.formats import blocks

T = TypeVar("T")

# A call to the system costs about as much as reading this much more in one.
_CALL_BYTES = 16 << 10
# Reading through gaps also means copying the rows out, so long rows are worth a call each.
_COPY_WEIGHT = 4
# Working out which ranges to join costs as much as so many calls.
_FEWEST_JOINS = 32


class PositionalBytes(ShardBytes):
    """Joins the ranges that lie close together into one read."""

    def __init__(self, folder: DatasetFolder, file: StoredFile) -> None:
        self._folder = folder
        self._file = file

    @abc.abstractmethod
    def _read(self, starts: list[int], offsets: list[int]) -> pa.Buffer:
        """Reads from each start into the place between two offsets."""

    def __len__(self) -> int:
        return self._file.size

    def between(self, start: int, stop: int) -> pa.Buffer:
        return self._read([start], [0, stop - start])

    def gather(self, starts: Ints, ends: Ints) -> pa.Array:
        offsets, count = offsets_of(ends - starts), len(starts)
        gap = max(_CALL_BYTES - _COPY_WEIGHT * int(offsets[-1]) // max(count, 1), 0)
        if count < _FEWEST_JOINS or np.count_nonzero(starts[1:] - ends[:-1] <= gap) < _FEWEST_JOINS:
            return pack_bytes(self._read(starts.tolist(), offsets.tolist()), offsets)
        run_starts, run_offsets, places = _runs(starts, ends, gap)
        data = self._read(run_starts.tolist(), run_offsets.tolist())
        if np.array_equal(places, offsets[:-1]):
            return pack_bytes(data, offsets)
        return blocks.gather(data, places, places + ends - starts)


class DiskBytes(PositionalBytes):
    """A thread has the file open from its first read until it calls `release`."""

    def __init__(self, folder: DatasetFolder, file: StoredFile) -> None:
        super().__init__(folder, file)
        self._path = folder.find(file)
        self._handles: dict[int, int] = {}

    def as_file(self) -> Any:
        return self._opened(pa.OSFile)

    def release(self) -> None:
        if (handle := self._handles.pop(threading.get_ident(), None)) is not None:
            os.close(handle)

    def _read(self, starts: list[int], offsets: list[int]) -> pa.Buffer:
        if (handle := self._handles.get(thread := threading.get_ident())) is None:
            handle = self._handles[thread] = self._opened(lambda path: os.open(path, os.O_RDONLY))
        with storage.reporting("read", self._path):
            return read_at(handle, starts, offsets)

    def _opened(self, open_path: Callable[[str], T]) -> T:
        def remembering(path: str) -> T:
            self._path = path
            with storage.reporting("read", path):
                return open_path(path)

        try:
            return remembering(self._path)
        except StorageError:
            # A later build may have retired the file.
            return self._folder.opened(self._file, remembering)


def read_at(handle: int, starts: list[int], offsets: list[int]) -> pa.Buffer:
    buffer = pa.allocate_buffer(offsets[-1])
    places = list(map(memoryview(buffer).__getitem__, map(slice, offsets, offsets[1:])))
    counts = list(map(os.preadv, repeat(handle), zip(places), starts))
    if sum(counts) < offsets[-1]:
        for place, start, count in zip(places, starts, counts, strict=True):
            _fill(handle, place[count:], start + count)
    return buffer


def _runs(starts: Ints, ends: Ints, gap: int) -> tuple[Ints, Ints, Ints]:
    """Joins ranges that are at most `gap` apart. They may come in any order, and overlap.

    Returns where each run starts, the offsets of the runs end to end, and each range's place there.
    """
    order = np.argsort(starts, kind="stable")
    rising, reach = starts[order], np.maximum.accumulate(ends[order])
    breaks = np.flatnonzero(rising[1:] - reach[:-1] > gap)
    firsts, lasts = np.append(0, breaks + 1), np.append(breaks, len(starts) - 1)
    offsets, places = offsets_of(reach[lasts] - rising[firsts]), np.empty_like(starts)
    places[order] = rising + np.repeat(offsets[:-1] - rising[firsts], lasts + 1 - firsts)
    return rising[firsts], offsets, places


def _fill(handle: int, place: memoryview, start: int) -> None:
    """A read may give less than was asked for, as on a network's file system or beyond 2 GiB."""
    while place:
        if not (count := os.preadv(handle, [place], start)):
            raise DamagedRow("it has been cut short")
        place, start = place[count:], start + count
