"""The one watcher of a process. It follows files for progress, and asks Slurm about all runs at once."""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable

from notebook_slurm.backends.slurm import commands
from notebook_slurm.client.watching.tracker import Tracker
from notebook_slurm.errors import SlurmError
from notebook_slurm.store.states import LIVE

TICK_SECONDS = 0.1
_FIRST_QUERY_SECONDS = 0.2
_SLOWEST_QUERY_SECONDS = 20
_SETTLED_QUERY_SECONDS = 30  # a kernel and the sidebar together then ask four times a minute
_BACK_OFF = 1.5
_TICKS_PER_UNSEEN_REFRESH = 5
_log = logging.getLogger(__name__)
_log.addHandler(logging.NullHandler())  # printing from a thread would land in whichever cell is running


class Watcher:
    """Two threads, so that a controller that does not answer never holds up the logs. Both end when idle."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._trackers: dict[Tracker, int] = {}  # each with how often it has been asked for
        self._threads: set[str] = set()
        self._interval = _FIRST_QUERY_SECONDS
        self._next_query = 0.0
        self._last_query = -math.inf
        self.observers: list[Callable[[], bool]] = []  # like a tracker's listeners, but of no one run
        self._wakes = 0

    def watch(self, tracker: Tracker) -> None:
        """Until the run has ended and none of its listeners wants more. They are all called on one thread."""
        with self._lock:
            self._trackers[tracker] = self._trackers.get(tracker, 0) + 1
        self.wake()

    def wake(self) -> None:
        """Have the observers called, until none wants more and no run is watched."""
        with self._lock:
            self._wakes += 1
            for name, loop in (("files", self._follow_files), ("queue", self._follow_queue)):
                if name not in self._threads:
                    self._threads.add(name)
                    threading.Thread(target=loop, name=f"notebook-slurm {name}", daemon=True).start()

    def _watched(self, thread: str) -> dict[Tracker, int] | None:
        with self._lock:
            if not self._trackers and not self._wakes:
                self._threads.remove(thread)
                return None
            return dict(self._trackers)

    def _follow_files(self) -> None:
        ticks = 0
        while (watched := self._watched("files")) is not None:
            ticks, wakes = ticks + 1, self._wakes
            for tracker, asked in watched.items():
                if tracker.listeners or ticks % _TICKS_PER_UNSEEN_REFRESH == 0:
                    self._serve(tracker, asked)
            if not self._tell(self.observers):
                with self._lock:
                    self._wakes -= wakes
            time.sleep(TICK_SECONDS)

    def _tell(self, listeners: list[Callable[[], bool]]) -> bool:
        wants_more = False
        for listener in list(listeners):
            try:
                wants_more |= listener()
            except Exception:
                _log.exception("while drawing")
        return wants_more

    def _serve(self, tracker: Tracker, asked: int) -> None:
        try:
            is_live = tracker.refresh().state in LIVE
        except Exception:
            _log.exception("while following %s", tracker.folder.path)
            is_live = tracker.is_live
        wants_more = self._tell(tracker.listeners)
        with self._lock:
            if not is_live and not wants_more and self._trackers[tracker] == asked:
                del self._trackers[tracker]

    def _follow_queue(self) -> None:
        while (watched := self._watched("queue")) is not None:
            trackers = [tracker for tracker in watched if tracker.is_on_slurm and tracker.is_live]
            if any(tracker.needs_query for tracker in trackers):
                self._interval = _FIRST_QUERY_SECONDS
                self._next_query = min(self._next_query, time.monotonic() + self._interval)
                for tracker in trackers:
                    tracker.needs_query = False
            is_settled = all(tracker.is_settled for tracker in trackers)
            if trackers and time.monotonic() >= (
                self._last_query + _SETTLED_QUERY_SECONDS if is_settled else self._next_query
            ):
                try:
                    self.query(trackers)
                except Exception:
                    _log.exception("while asking Slurm")
                self._interval = min(self._interval * _BACK_OFF, _SLOWEST_QUERY_SECONDS)
                self._next_query = time.monotonic() + self._interval
            time.sleep(TICK_SECONDS)

    def query(self, trackers: list[Tracker]) -> None:
        asked = {each: number for each in trackers if each.is_on_slurm and (number := each.submission_to_ask_about())}
        if not asked:
            return
        self._last_query = time.monotonic()
        by_cluster: defaultdict[str | None, list[Tracker]] = defaultdict(list)
        for tracker in asked:
            by_cluster[tracker.history.submission.cluster].append(tracker)
        for cluster, its_trackers in by_cluster.items():
            try:
                queue = commands.queue(cluster)
            except SlurmError as error:
                for tracker in its_trackers:
                    tracker.stale = f"Slurm is not answering ({error})"
                continue
            for tracker in its_trackers:
                tracker.observe(asked[tracker], queue)


watcher = Watcher()
