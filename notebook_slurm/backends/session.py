"""A run inside a session's job. The session's journal of requests is its queue of runs."""

import socket
import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from notebook_slurm.backends.interface import Backend, Requeue
from notebook_slurm.backends.local import LocalBackend
from notebook_slurm.backends.slurm.backend import SlurmBackend, was_written_lately
from notebook_slurm.backends.slurm_tools import job_logs, preemption
from notebook_slurm.backends.slurm_tools.commands import Queues
from notebook_slurm.errors import NotebookSlurmError
from notebook_slurm.lifecycle.ending import AfterSigterm
from notebook_slurm.lifecycle.events import Attempt, RunAbandoned, RunHandedIn, SessionClosed, Submission
from notebook_slurm.lifecycle.history import History
from notebook_slurm.lifecycle.states import Cause
from notebook_slurm.lifecycle.status import JobView, recorded_end
from notebook_slurm.store import last_words
from notebook_slurm.store.folder import RunFolder, Spec
from notebook_slurm.store.history import StoredHistory

_NOTICE_SECONDS = 3  # Slurm's signal may come a moment before its notice in the job's log
_HANDOVER_SECONDS = 5


class SessionHasEnded(NotebookSlurmError):
    """The session takes no more runs."""


def wake(session: History) -> None:
    """Have the session look at its queue now. A firewall may drop this, and then it looks a moment later."""
    if address := session.session.address:
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as sender:
            sender.sendto(b"", (address.host, address.port))


def close(session: StoredHistory, reason: str, unless_more_runs_than: float = float("inf")) -> None:
    """Have the session take no more runs, and end once those that it has are handed on.

    An idle session gives `unless_more_runs_than`, so that it stays open if a run has just been handed in.
    """
    with session.changing() as record:
        if not session.session.closed_because and len(session.session.queue) <= unless_more_runs_than:
            record(SessionClosed(reason))


def why_ending(session: StoredHistory) -> Cause | None:
    """Return why the session has told its runs to end, or None if it has not."""
    give_up_at = time.monotonic() + _NOTICE_SECONDS
    while True:
        session.refresh()
        log = last_words.tail(session.folder.job_log(session.submission.number))
        if session.declared_end:
            return Cause.CANCELLED
        if job_logs.cause_of_end(log):
            return preemption.cause_of_sigterm(str(session.submission.job_id), log)
        if session.session.closed_because:
            return Cause.SESSION_ENDED
        if time.monotonic() >= give_up_at:
            is_preempted = not session.submission.local and preemption.is_in_grace_time(str(session.submission.job_id))
            return Cause.PREEMPTED if is_preempted else None
        time.sleep(0.05)


class SessionBackend(Backend):
    sends_sigterm_on_cancel = False

    def __init__(self, folder: RunFolder, submission: Submission, session: StoredHistory | None = None) -> None:
        """`session` saves reading the session's history again, where the caller has it."""
        super().__init__(folder, submission)
        self._session = session
        # A session is never resumed, so its job is that of its first submission.
        host_type = LocalBackend if submission.local else SlurmBackend
        self._host = host_type(
            RunFolder(Path(str(submission.session))), replace(submission, number=1, session=None, folder=None)
        )
        self.is_in_slurms_queue = self._host.is_in_slurms_queue

    def _read_session(self) -> StoredHistory:
        return self._session or StoredHistory(self._host.folder)

    @property
    def log_file(self) -> Path:
        return self._host.log_file

    def prepare(self, spec: Spec) -> None:
        """It needs no job script."""

    def start(self, spec: Spec) -> str | None:
        session = self._read_session()
        with session.changing() as record:
            if session.session.closed_because or recorded_end(session):
                raise SessionHasEnded("it has just ended")
            record(RunHandedIn(str(self.folder.path), self.submission.number))
        wake(session)
        return session.submission.job_id

    def find_job(self, queues: Queues) -> JobView | None:
        return self._host.find_job(queues)

    def may_be_at_work(self, attempt: Attempt, queues: Queues) -> bool:
        """The session's job outlives the run's processes, and the session reports when those are gone."""
        if not super().may_be_at_work(attempt, queues):
            return False
        activity = self._read_session().session.activity
        return not (activity and activity.time > attempt.time and activity.running != self.job_folder.id)

    def remove_job(self, queues: Queues) -> None:
        """The job is the session's. The run's leader, or the session, reads from its folder that it has ended."""
        if self.job_folder.is_deleted and not self._host.folder.is_deleted:  # then they cannot
            self._host.folder.add_request(RunAbandoned(str(self.job_folder.path)))

    def may_report_late(self, history: History, job: JobView | None) -> bool:
        if history.attempt and history.attempt.ended:
            return self.is_in_slurms_queue and was_written_lately(self.folder, self, job)
        return bool(job and job.end and time.time() - job.end < _HANDOVER_SECONDS)

    def deadline(self, attempt: Attempt) -> float | None:
        return self._read_session().attempts[-1].deadline

    def cause_of_sigterm(self, attempt: Attempt) -> Cause | None:
        return why_ending(self._read_session())

    def seconds_to_save(self, cause: Cause | None) -> float | None:
        return self._host.seconds_to_save(cause)

    def after_sigterm(self, history: History, cause: Cause) -> AfterSigterm:
        is_for_good = cause in (Cause.CANCELLED, Cause.UNEXPLAINED_SIGTERM)
        return AfterSigterm.NOTHING if is_for_good else AfterSigterm.NEW_JOB

    def requeue(self, attempt: Attempt) -> Requeue:
        return Requeue.NEEDS_NEW_JOB
