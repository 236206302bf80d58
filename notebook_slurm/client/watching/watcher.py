"""The one watcher of a process. It follows files for progress, and asks Slurm about all runs at once."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from notebook_slurm.backends.slurm_tools.commands import Queues
from notebook_slurm.client.watching.tracker import Tracker

TICK_SECONDS = 0.1
_FIRST_QUERY_SECONDS = 0.2
_SLOWEST_QUERY_SECONDS = 20
_SETTLED_QUERY_SECONDS = 30  # a kernel and the sidebar together then ask four times a minute
_BACK_OFF = 1.5
_TICKS_PER_UNSEEN_REFRESH = 5
_log = logging.getLogger(__name__)
_log.addHandler(logging.NullHandler())  # printing from a thread would land in whichever cell is running

Watched = dict[Tracker, int]  # each with how often it has been asked for


@contextmanager
def logging_errors(what: str) -> Iterator[None]:
    """One run or one panel that fails must not end the watching of the others."""
    try:
        yield
    except (Exception, SystemExit):
        _log.exception("while %s", what)


class Watcher:
    """Keeps trackers up to date.

    It has two threads, so that a controller that does not answer never holds up the logs. Both end when idle.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._trackers: Watched = {}
        self._threads: set[str] = set()
        self._interval = _FIRST_QUERY_SECONDS
        self._next_query = 0.0
        self._last_query = -math.inf
        self._ticks = 0
        self.observers: list[Callable[[], bool]] = []  # like a tracker's listeners, but of no one run
        self._wakes = 0

    def watch(self, tracker: Tracker) -> None:
        """Follow a run until it has ended and none of its listeners wants more. They are all called on one thread."""
        with self._lock:
            self._trackers[tracker] = self._trackers.get(tracker, 0) + 1
        self.wake()

    def wake(self) -> None:
        """Have the observers called, until none wants more and no run is watched."""
        with self._lock:
            self._wakes += 1
            for name, step in (("files", self._follow_files), ("queue", self._follow_queue)):
                if name not in self._threads:
                    threading.Thread(
                        target=self._repeat, args=(name, step), name=f"notebook-slurm {name}", daemon=True
                    ).start()
                    self._threads.add(name)

    def _repeat(self, name: str, step: Callable[[Watched], None]) -> None:
        while True:
            with self._lock:
                if not self._trackers and not self._wakes:
                    self._threads.discard(name)
                    return
                watched = dict(self._trackers)
            with logging_errors(f"following the {name}"):
                step(watched)
            time.sleep(TICK_SECONDS)

    def _follow_files(self, watched: Watched) -> None:
        self._ticks, wakes = self._ticks + 1, self._wakes
        for tracker, times_asked in watched.items():
            if tracker.listeners or self._ticks % _TICKS_PER_UNSEEN_REFRESH == 0:
                with logging_errors(f"following {tracker.folder.id}"):
                    self._refresh(tracker, times_asked)
        if not self._tell(self.observers):
            with self._lock:
                self._wakes -= wakes

    def _tell(self, listeners: list[Callable[[], bool]]) -> bool:
        wants_more = False
        for listener in list(listeners):
            with logging_errors("drawing"):
                wants_more |= listener()
        return wants_more

    def _refresh(self, tracker: Tracker, times_asked: int) -> None:
        tracker.refresh()
        is_needed = tracker.is_live or bool(tracker.jobs_to_remove)
        wants_more = self._tell(tracker.listeners)
        with self._lock:
            if not is_needed and not wants_more and self._trackers[tracker] == times_asked:
                del self._trackers[tracker]

    def _follow_queue(self, watched: Watched) -> None:
        trackers = [each for each in watched if (each.is_on_slurm and each.is_live) or each.jobs_to_remove]
        if any(tracker.needs_query for tracker in trackers):
            self._interval = _FIRST_QUERY_SECONDS
            self._next_query = min(self._next_query, time.monotonic() + self._interval)
            for tracker in trackers:
                tracker.needs_query = False
        are_settled = all(tracker.is_settled for tracker in trackers)
        due = self._last_query + _SETTLED_QUERY_SECONDS if are_settled else self._next_query
        if trackers and time.monotonic() >= due:
            self.query(trackers)
            queues = Queues()
            for tracker in trackers:
                with logging_errors(f"removing the job of {tracker.folder.id}"):
                    tracker.remove_jobs(queues)
            self._interval = min(self._interval * _BACK_OFF, _SLOWEST_QUERY_SECONDS)
            self._next_query = time.monotonic() + self._interval

    def query(self, trackers: list[Tracker]) -> None:
        """Ask Slurm about these runs now, with one command for each cluster."""
        # These are all noted before the query, so that none is a job that was queued after it.
        jobs = {each: backend for each in trackers if each.is_on_slurm and (backend := each.job_to_ask_about())}
        if jobs:
            self._last_query = time.monotonic()
        queues = Queues()
        for tracker, backend in jobs.items():
            with logging_errors(f"asking about {tracker.folder.id}"):
                tracker.look_at_job(backend, queues)


watcher = Watcher()
