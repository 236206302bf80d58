"""The user's runs for a list that stays on screen: filtered, and looked for again only now and then."""

import threading

from notebook_slurm.client import finding
from notebook_slurm.client.run import Run
from notebook_slurm.store import states
from notebook_slurm.throttle import Throttle

STATES = {
    "all": states.LIVE | states.FINAL,
    "live": states.LIVE,
    "paused": {"paused"},
    "finished": states.SUCCEEDED,
    "failed": {"failed"},
    "cancelled": {"cancelled"},
}


class Listing:
    def __init__(self) -> None:
        self.pace = Throttle(seconds=2, share=0.01)
        self._lock = threading.Lock()
        self._runs: list[Run] = []
        self._opened = 0

    def runs(self) -> list[Run]:
        with self._lock:
            if not self.pace.wait or self._opened != finding.count_opened():
                with self.pace.turn():
                    self._runs = finding.runs()
                self._opened = finding.count_opened()
            return self._runs

    def matching(self, words: str = "", kind: str = "all") -> list[Run]:
        """Live ones first, then the newest. Each word must be in a run's id, name, job id, state or folder."""
        found = []
        for run in reversed(self.runs()):
            state = run.tracker.status.state
            about = f"{run.name} {run.tracker.history.submission.job_id} {state} {run.path}".lower() if words else ""
            if state in STATES[kind] and all(word in about for word in words.lower().split()):
                found.append((state not in states.LIVE, run))
        return [run for _, run in sorted(found, key=lambda pair: pair[0])]
