"""Retries after transient errors, with exponential backoff."""

import math
import random
import time
from collections.abc import Callable
from typing import TypeVar

WAITS = (0.1, 0.2, 0.5, 1, 2, 4, 8, 16)
"""In seconds, so a service may be away for about half a minute."""

_NAP_SECONDS = 0.1

T = TypeVar("T")

# No Event, because a signal handler or a forked child could find its lock taken.
_has_given_up = False


def give_up() -> None:
    """Ends the retries of every thread, for a process that is about to exit."""
    global _has_given_up
    _has_given_up = True


class Backoff:
    """Counts the failures of a loop that resumes where it stopped. Progress resets the count."""

    def __init__(self) -> None:
        self.failures = 0

    def progressed(self) -> None:
        self.failures = 0

    def wait(self) -> bool:
        """Sleeps before the next try. Returns False at once if no try is left."""
        if self.failures >= len(WAITS):
            return False
        # Workers that failed together must not come back together.
        until = time.monotonic() + WAITS[self.failures] * random.uniform(0.75, 1.25)
        while not _has_given_up and (left := until - time.monotonic()) > 0:
            time.sleep(min(left, _NAP_SECONDS))
        self.failures += 1
        return not _has_given_up


def retrying(
    call: Callable[[], T], is_transient: Callable[[Exception], bool], tries: float = math.inf
) -> T:
    """Repeats a call until it succeeds, or until the waits or the `tries` are used up."""
    backoff = Backoff()
    while True:
        try:
            return call()
        except Exception as error:
            if not (is_transient(error) and backoff.failures + 1 < tries and backoff.wait()):
                raise
