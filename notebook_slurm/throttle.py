"""Keeps recurring work to a share of one core, since login nodes and allocations are both shared."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Throttle:
    """Tells when recurring work is due: at most once in `seconds`, and using at most `share` of one core."""

    def __init__(self, seconds: float, share: float) -> None:
        self._seconds, self._share = seconds, share
        self._due = 0.0

    @property
    def seconds_until_due(self) -> float:
        """Return the seconds until the work is due, which are 0 if it is due now."""
        return max(self._due - time.monotonic(), 0)

    def make_due(self) -> None:
        """Make the work due now."""
        self._due = 0

    @contextmanager
    def measure(self, sharers: int = 1) -> Iterator[None]:
        """Measure one round of the work, and set when the next is due.

        That is after the interval, or later if this round took more than its share of CPU time. `sharers` is the number
        of throttles that divide the share among them.
        """
        began, self._due = time.thread_time(), float("inf")
        try:
            yield
        finally:
            pause = max(self._seconds, (time.thread_time() - began) * sharers / self._share)
            self._due = min(self._due, time.monotonic() + pause)  # it may have been hurried meanwhile
