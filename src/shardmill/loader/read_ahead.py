"""Reads a bounded way ahead in a thread. How much is read at a time never affects the rows."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Generator
from typing import Any, Generic, Protocol, TypeVar

from shardmill.limits import BATCH_BYTES

THREAD_NAME = "shardmill-loader"

_MOST_BYTES_AHEAD = 32 << 20
_MOST_LOADS_AHEAD = 3
# A user's function may never return, and a finalizer must not wait for ever.
_PATIENCE_SECONDS = 10


class Load(Protocol):
    @property
    def nbytes(self) -> int: ...


L = TypeVar("L", bound=Load)


class _Abandoned(BaseException):
    """Unwinds a thread whose results nobody wants."""


def stop_if_abandoned() -> None:
    """For long loops to call, so that closing an iterator does not wait for them."""
    thread = threading.current_thread()
    if isinstance(thread, _Producer) and thread.abandoned:
        raise _Abandoned


class _Producer(threading.Thread, Generic[L]):
    def __init__(self, loads: Generator[L, None, Any]) -> None:
        super().__init__(name=THREAD_NAME, daemon=True)
        self.abandoned = False
        self._loads = loads
        self._ready: deque[L] = deque()
        self._ending: BaseException | None = None
        self._changed = threading.Condition()

    def run(self) -> None:
        try:
            while True:
                self._put(next(self._loads))
        except BaseException as ending:
            with self._changed:
                self._ending = self._ending or ending
                self._changed.notify_all()
        finally:
            self._loads.close()

    def _put(self, load: L) -> None:
        with self._changed:
            self._ready.append(load)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self.abandoned or self._has_room())
        stop_if_abandoned()

    def _has_room(self) -> bool:
        size = sum(load.nbytes for load in self._ready)
        return len(self._ready) < _MOST_LOADS_AHEAD and size < _MOST_BYTES_AHEAD

    def get(self) -> L:
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._ending)
            if self._ending and not self._ready:
                raise self._ending
            self._changed.notify_all()
            return self._ready.popleft()

    def abandon(self) -> None:
        # In a forked child the thread is gone, and may have left its lock held.
        if not self.is_alive():
            return
        with self._changed:
            self.abandoned, self._ending = True, StopIteration()
            self._changed.notify_all()
        if self is not threading.current_thread():
            self.join(_PATIENCE_SECONDS)


class Prefetcher(Generic[L]):
    """Runs a generator ahead of its reader, in a thread.

    Yields, returns and raises what the generator does. The thread ends with this object.
    """

    def __init__(self, loads: Generator[L, None, Any]) -> None:
        self._producer = _Producer(loads)
        self._producer.start()
        self.close = weakref.finalize(self, self._producer.abandon)

    def __iter__(self) -> "Prefetcher[L]":
        return self

    def __next__(self) -> L:
        return self._producer.get()


_MOST_ROWS = 8192
_LONG_SECONDS = 1.0
# A load has a cost for each shard that it touches, which too few long rows would not repay.
_ENOUGH_ROWS = 512
_MOST_BYTES = 4 * BATCH_BYTES
# A row of this size repays it alone.
_HUGE_ROW_BYTES = 512 << 10


class ReadSize:
    """Chooses how many items to read at a time.

    Starts small, so that the first batch comes soon, and grows to what fits.
    """

    def __init__(self, first: int = 1, most: int = _MOST_ROWS, least: int = 1) -> None:
        self._count = max(first, least)
        self._least = least
        self._most = most
        self._started = 0.0

    def start(self) -> int:
        """How many items to load now."""
        self._started = time.monotonic()
        return self._count

    def record(self, rows: float, size: float, items: int | None = None) -> None:
        """Takes note of how many rows and bytes those items came to.

        `items` is what `start` gave for them, if it has been called again since.
        """
        growth = 4 if time.monotonic() - self._started < _LONG_SECONDS else 1
        rows, size = max(rows, 1), max(size, 1)
        enough = _ENOUGH_ROWS if size / rows < _HUGE_ROW_BYTES else 1
        budget = min(max(size / rows * enough, BATCH_BYTES), _MOST_BYTES)
        factor = min(growth, _MOST_ROWS / rows, budget / size)
        self._count = min(max(round((items or self._count) * factor), self._least), self._most)


def rows_within(size: int, row_bytes: float, most: int = _MOST_ROWS) -> int:
    """How many rows take about `size` bytes."""
    return min(max(int(size / max(row_bytes, 1)), 1), most)
