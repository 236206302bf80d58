"""The user's runs for a list that stays on screen: filtered, and looked for again only now and then."""

import threading

from notebook_slurm.client import api
from notebook_slurm.client.run import Run
from notebook_slurm.client.watching import trackers
from notebook_slurm.lifecycle import states
from notebook_slurm.lifecycle.states import State
from notebook_slurm.throttle import Throttle

STATES = {
    "all": states.LIVE | states.FINAL,
    "live": states.LIVE,
    "paused": {State.PAUSED},
    "finished": states.SUCCEEDED,
    "failed": {State.FAILED},
    "cancelled": {State.CANCELLED},
}


class Listing:
    def __init__(self) -> None:
        self.throttle = Throttle(seconds=2, share=0.01)
        self._lock = threading.Lock()
        self._runs: list[Run] = []
        self._opened = 0

    def runs(self) -> list[Run]:
        with self._lock:
            if not self.throttle.seconds_until_due or self._opened != trackers.count_opened():
                with self.throttle.measure():
                    self._runs = api.runs()
                self._opened = trackers.count_opened()
            return self._runs

    def matching(self, words: str = "", kind: str = "all") -> list[Run]:
        """Return the runs whose id, name, job id, state or folder has each word: live ones first, then the newest."""
        found = []
        for run in reversed(self.runs()):
            state = run.tracker.status.state
            about = f"{run.name} {run.tracker.history.submission.job_id} {state} {run.path}".lower() if words else ""
            if state in STATES[kind] and all(word in about for word in words.lower().split()):
                found.append((state not in states.LIVE, run))
        return [run for _, run in sorted(found, key=lambda pair: pair[0])]
