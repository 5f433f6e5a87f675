"""Runs work on all cores. Arrow and TensorFlow release the GIL, so threads will do."""

import collections
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 8
MOST_REQUESTS = 16


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_ahead(
    function: Callable[[T], R], items: Iterable[T], threads: int | None = None
) -> Iterator[R]:
    """`map`, in order, a few items ahead. A failure to get one comes after the earlier results."""
    count = min(threads or usable_cores(), _MOST_THREADS)
    return _ahead(function, items, count, "shardmill-transform")


def map_waiting_ahead(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map_ahead` for calls that mostly wait for a network."""
    return _ahead(function, items, MOST_REQUESTS, "shardmill-request")


def _ahead(function: Callable[[T], R], items: Iterable[T], threads: int, name: str) -> Iterator[R]:
    running: collections.deque[Future[R]] = collections.deque()
    with ThreadPoolExecutor(threads, name) as pool:
        try:
            for item in items:
                running.append(pool.submit(function, item))
                if len(running) > threads:
                    done = running.popleft()
                    if done.exception():
                        running.clear()
                    yield done.result()
        except Exception:
            yield from (each.result() for each in running)
            raise
        yield from (each.result() for each in running)


def flat_map_ahead(
    function: Callable[[T], Iterator[R]], items: Iterator[T], threads: int
) -> Iterator[R]:
    """With several threads, one gets the items and the others make the first result of each.

    Further results are made as they are asked for, since all together may not fit in memory.
    """
    results: Iterator[Iterator[R]] = map(function, items)
    if threads > 1:
        results = map_ahead(begun, map(function, _one_ahead(items)), threads)
    return itertools.chain.from_iterable(results)


def begun(items: Iterator[T]) -> Iterator[T]:
    """The same items, of which the first has been made."""
    return itertools.chain(list(itertools.islice(items, 1)), items)


def _one_ahead(items: Iterator[T]) -> Iterator[T]:
    def following() -> list[T]:
        return list(itertools.islice(items, 1))

    with ThreadPoolExecutor(1, "shardmill-reader") as pool:
        coming = pool.submit(following)
        while item := coming.result():
            coming = pool.submit(following)
            yield item.pop()


def map_waiting(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map` for calls that mostly wait for a network. They may use it themselves."""
    if len(items := list(items)) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(MOST_REQUESTS, "shardmill-request") as pool:
        return list(pool.map(function, items))


def start_waiting(function: Callable[[T], R], item: T) -> Future[R]:
    """Starts one such call, whose result may never be asked for, so it keeps no process alive."""
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(function(item))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="shardmill-request", daemon=True).start()
    return future
