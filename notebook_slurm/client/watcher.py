"""The one watcher of a process. It follows files for progress, and asks Slurm about all runs at once."""

import logging
import threading
import time

from notebook_slurm.client.tracker import Tracker
from notebook_slurm.cluster import slurm
from notebook_slurm.errors import SlurmError
from notebook_slurm.store.states import LIVE

TICK_SECONDS = 0.1
_FIRST_QUERY_SECONDS = 0.2
_SLOWEST_QUERY_SECONDS = 20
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

    def watch(self, tracker: Tracker) -> None:
        """Until the run has ended and none of its listeners wants more. They are all called on one thread."""
        with self._lock:
            self._trackers[tracker] = self._trackers.get(tracker, 0) + 1
            for name, loop in (("files", self._follow_files), ("queue", self._follow_queue)):
                if name not in self._threads:
                    self._threads.add(name)
                    threading.Thread(target=loop, name=f"notebook-slurm {name}", daemon=True).start()

    def _watched(self, thread: str) -> dict[Tracker, int]:
        with self._lock:
            if not self._trackers:
                self._threads.remove(thread)
            return dict(self._trackers)

    def _follow_files(self) -> None:
        ticks = 0
        while watched := self._watched("files"):
            ticks += 1
            for tracker, asked in watched.items():
                if tracker.listeners or ticks % _TICKS_PER_UNSEEN_REFRESH == 0:
                    self._serve(tracker, asked)
            time.sleep(TICK_SECONDS)

    def _serve(self, tracker: Tracker, asked: int) -> None:
        try:
            is_live = tracker.refresh().state in LIVE
            wants_more = [listener() for listener in list(tracker.listeners)]
        except Exception:
            _log.exception("while following %s", tracker.folder.path)
            is_live, wants_more = tracker.is_live, []
        with self._lock:
            if not is_live and not any(wants_more) and self._trackers[tracker] == asked:
                del self._trackers[tracker]

    def _follow_queue(self) -> None:
        while watched := self._watched("queue"):
            trackers = [tracker for tracker in watched if tracker.is_on_slurm and tracker.is_live]
            if any(tracker.needs_query for tracker in trackers):
                self._interval = _FIRST_QUERY_SECONDS
                self._next_query = min(self._next_query, time.monotonic() + self._interval)
                for tracker in trackers:
                    tracker.needs_query = False
            if trackers and time.monotonic() >= self._next_query:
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
        try:
            queue = slurm.queue()
        except SlurmError as error:
            for tracker in asked:
                tracker.stale = f"Slurm is not answering ({error})"
            return
        for tracker, number in asked.items():
            tracker.observe(number, queue)


watcher = Watcher()
