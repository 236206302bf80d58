"""The handle on a session."""

from __future__ import annotations

from typing import Self

from notebook_slurm.backends import session as sessions
from notebook_slurm.backends import session_queue
from notebook_slurm.client import controls
from notebook_slurm.client.run import Run
from notebook_slurm.client.submit import session_choice
from notebook_slurm.config import settings
from notebook_slurm.errors import RunFailed
from notebook_slurm.lifecycle.states import LIVE, Action, State
from notebook_slurm.store import index


class Session(Run):
    """An allocation with the libraries imported, in which a notebook's runs start without queueing.

    `ns.session` and `%slurm_session` return one. It takes runs one at a time, each in a fresh process. Of a `Run`'s
    controls, only `stop()` and `cancel()` apply. Leaving a `with` block stops it.
    """

    def __repr__(self) -> str:
        self.tracker.refresh()
        summary = self.summary()
        about = ", ".join(filter(None, (summary.state, f"job {summary.job_id}", summary.reason)))
        return f"<Session {self.id}: {about}>"

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def is_open(self) -> bool:
        """Whether the session still takes runs."""
        return session_choice.is_open(self.tracker)

    def _is_warm(self) -> bool:
        attempt, activity = self._history.attempt, self._history.session.activity
        is_current = attempt is not None and activity is not None and activity.attempt == attempt.number
        return is_current and self.tracker.status.state is State.RUNNING

    def wait(self, timeout: float | None = None) -> Self:
        """Wait until the session has its nodes and has imported the libraries, and return it.

        This raises TimeoutError after `timeout` seconds, and RunFailed if the session ends first.
        """
        if not controls.wait_until(self.tracker, lambda: self._is_warm() or not self.tracker.is_live, timeout):
            raise TimeoutError(f"{self.id} is not warm after {timeout} s: {self.summary().reason}.")
        if not self.tracker.is_live:
            status = self.tracker.status
            raise RunFailed(f"{self.id} is {status.state}: {status.reason}\n{status.traceback}".rstrip(": \n"))
        return self

    def use(self) -> None:
        """Send this notebook's later runs to this session."""
        index.set_session(self.path, settings.default_root())

    def stop(self) -> None:
        """Free the nodes.

        Runs that are waiting go on as jobs of their own, and so does the running one if it can save. One that cannot
        save fails, and `resume()` starts it again from the top.
        """
        if index.session(settings.default_root()) == self.path:
            index.set_session(None, settings.default_root())
        if self.tracker.refresh().state not in LIVE:
            return
        with controls.explaining_storage_faults(self.tracker, Action.STOP):
            self.tracker.folder.require_own()
            sessions.close(self._history, "stop asked")
            sessions.wake(self._history)
            while not controls.end_if_waiting(self.tracker, Action.STOP):
                controls.wait_until(self.tracker, lambda: self.tracker.status.state is not State.RUNNING)
            declared = self._history.declared_end
            if declared and declared.state is State.STOPPED:  # it never started, so it has not handed its runs on
                for path, submission in self._history.session.queue:
                    session_queue.hand_over(path, submission)
