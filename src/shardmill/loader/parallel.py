"""Loads what has been planned in several threads, and gives it in the order of the plan."""

import multiprocessing
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from shardmill.loader.node import Node
from shardmill.loader.read_ahead import THREAD_NAME, Load
from shardmill.threads import usable_cores

# Each read hands the GIL over, which for shorter rows costs as much as another thread gains.
_LONG_ROW_BYTES = 64 << 10
_MOST_THREADS = 4
_MOST_WORKERS = 16
_MOST_BYTES_LOADING = 80 << 20

L = TypeVar("L", bound=Load)
R = TypeVar("R")
T = TypeVar("T")


def threads_for(node: Node[Any], processes: int) -> int:
    """How many threads each of so many processes should load a chain's rows with."""
    if not node.loads_independently or node.row_bytes < _LONG_ROW_BYTES:
        return 1
    return min(max(usable_cores() // processes, 1), _MOST_THREADS)


def spare_cores() -> int:
    """A daemon, as a `DataLoader`'s worker is, has siblings that use the other cores."""
    return 1 if multiprocessing.current_process().daemon else min(usable_cores(), _MOST_WORKERS)


def for_each(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """`map` in so many threads, of which the caller's is one. It raises the first item's error."""
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}
    numbers = iter(range(len(items)))

    def work() -> None:
        for number in numbers:
            try:
                results[number] = function(items[number])
            except BaseException as error:
                errors[number] = error
            if errors:
                return

    others = range(min(threads, len(items)) - 1)
    helpers = [threading.Thread(target=work, name=THREAD_NAME, daemon=True) for _ in others]
    for thread in helpers:
        thread.start()
    work()
    for thread in helpers:
        thread.join()
    if errors:
        raise errors[min(errors)]
    return results


def run_in_order(jobs: Generator[Callable[[], L], None, R], threads: int) -> Generator[L, None, R]:
    """Yields the result of each job, and then returns or raises what `jobs` does.

    `jobs` itself runs in the caller's thread, and so does each job if `threads` is 1.
    """
    pool, running, room = _Pool[L](threads), deque[Future[L]](), 1
    ending: Exception | None = None
    try:
        while True:
            while ending is None and len(running) < room:
                try:
                    job = next(jobs)
                except Exception as error:
                    ending = error
                else:
                    running.append(pool.start(job))
            if not running:
                break
            load = running.popleft().result()
            if threads > 1:
                # One job waits, so that no thread is idle while the next is being planned.
                room = min(max(_MOST_BYTES_LOADING // max(load.nbytes, 1), 1), threads + 1)
            yield load
            del load
    finally:
        for future in running:
            future.cancel()
        pool.close()
    if isinstance(ending, StopIteration):
        return ending.value
    assert ending is not None
    raise ending


class _Pool(Generic[L]):
    """The standard pool takes no more work once the main thread has ended, as a trainer's may."""

    def __init__(self, threads: int) -> None:
        self._jobs = SimpleQueue[tuple[Callable[[], L], Future[L]] | None]()
        self._threads = [
            threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True)
            for _ in range(threads if threads > 1 else 0)
        ]
        for thread in self._threads:
            thread.start()

    def start(self, job: Callable[[], L]) -> Future[L]:
        future = Future[L]()
        if self._threads:
            self._jobs.put((job, future))
        else:
            future.set_result(job())
        return future

    def close(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        while work := self._jobs.get():
            _run(*work)
            # Or its rows would stay in memory until the next job comes.
            del work


def _run(job: Callable[[], L], future: Future[L]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
