"""The handle on a session."""

from __future__ import annotations

from notebook_slurm.backends import session_queue
from notebook_slurm.client import controls
from notebook_slurm.client.run import Run
from notebook_slurm.config import settings
from notebook_slurm.errors import RunFailed
from notebook_slurm.store import index, states


class Session(Run):
    """An allocation with the libraries imported, in which a notebook's runs start. Leaving a `with` block stops it."""

    def __repr__(self) -> str:
        self.tracker.refresh()
        summary = self.summary()
        return (
            f"<Session {self.id}: {', '.join(filter(None, (summary.state, f'job {summary.job_id}', summary.reason)))}>"
        )

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def is_open(self) -> bool:
        """Whether it takes runs."""
        self.tracker.refresh()
        return self.tracker.is_live and "closed" not in self._history.memos

    def _is_warm(self) -> bool:
        attempt, activity = self._history.attempt, self._history.memos.get("activity")
        return bool(attempt and activity and activity["attempt"] == attempt.number and self.state == "running")

    def wait(self, timeout: float | None = None) -> Session:
        """Until it is warm."""
        if not controls.wait_until(self.tracker, lambda: self._is_warm() or not self.tracker.is_live, timeout):
            raise TimeoutError(f"{self.id} is not warm after {timeout} s: {self.summary().reason}.")
        if not self.tracker.is_live:
            status = self.tracker.status
            raise RunFailed(f"{self.id} is {status.state}: {status.reason}\n{status.traceback}".rstrip(": \n"))
        return self

    def use(self) -> None:
        """Send this notebook's runs to it."""
        index.set_session(self.path, settings.default_root())

    def stop(self) -> None:
        """Free the nodes. A run that is in it, or waits for it, goes on as a job of its own."""
        if index.session(settings.default_root()) == self.path:
            index.set_session(None, settings.default_root())
        if self.state not in states.LIVE:
            return
        self.tracker.folder.require_own()
        with self.tracker.lock:
            session_queue.close(self._history, "stop asked")
        session_queue.ring(self._history)
        controls.wait_until(self.tracker, lambda: self.tracker.status.state != "running")
        if self.tracker.is_live:
            controls.take_off(self.tracker, "stop")
            for turn in self._history.turns:
                session_queue.hand_over(*turn)
