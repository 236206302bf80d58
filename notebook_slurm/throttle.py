"""Keeps recurring work to a share of one core, since login nodes and allocations are both shared."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Throttle:
    def __init__(self, seconds: float, share: float) -> None:
        self._seconds, self._share = seconds, share
        self._due = 0.0

    @property
    def wait(self) -> float:
        return max(self._due - time.monotonic(), 0)

    def hurry(self) -> None:
        self._due = 0

    @contextmanager
    def turn(self, sharers: int = 1) -> Iterator[None]:
        """The next is due after the interval, or later if this one took too much CPU time for that."""
        began, self._due = time.thread_time(), float("inf")
        try:
            yield
        finally:
            pause = max(self._seconds, (time.thread_time() - began) * sharers / self._share)
            self._due = min(self._due, time.monotonic() + pause)  # it may have been hurried meanwhile
