"""Everything that this process knows of one run, kept up to date from its files and from the scheduler.

A tracker writes nothing to the run's folder. What it concludes of a job that left no word stays in this process.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from notebook_slurm.backends import followers
from notebook_slurm.backends.interface import Backend, CannotSeeJob
from notebook_slurm.backends.slurm_tools import sbatch
from notebook_slurm.backends.slurm_tools.commands import Queues
from notebook_slurm.backends.table import backend_of
from notebook_slurm.client.outputs import Outputs
from notebook_slurm.client.watching import job_end
from notebook_slurm.client.watching.requeue_hold import RequeueHold
from notebook_slurm.errors import SlurmError, UsageError
from notebook_slurm.lifecycle.states import LIVE, Cause, State
from notebook_slurm.lifecycle.status import JobView, Status, current_status
from notebook_slurm.store.files.lines import Follower
from notebook_slurm.store.folder import RunFolder
from notebook_slurm.store.history import StoredHistory
from notebook_slurm.store.metrics import Metrics, Progress, Series
from notebook_slurm.store.metrics.outlines import Outlines

_SUSPECT_SECONDS = 60
_DELETED = Status(
    State.FAILED, Cause.FOLDER_DELETED, "its folder was deleted; its job may still be running, and Cancel ends it"
)


@dataclass(frozen=True)
class InferredEnd:
    """How a run seems to have ended. It holds only until the run has another submission or attempt."""

    submission: int
    attempts: int
    status: Status
    time: float


class Tracker:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.history = StoredHistory(folder)
        if not self.history.submissions:
            raise UsageError(f"{folder.path} was never submitted.")
        self.lock = self.history.lock
        self.outputs = Outputs(self.history)
        self.handle: object = None  # the Run that users get, once one has asked for it
        self.job: JobView | None = None
        self.listeners: list[Callable[[], bool]] = []  # each returns whether to be called again
        self.was_queried = False
        self.jobs_to_remove: list[Backend] = []  # Slurm did not answer when they were cancelled
        self._inferred_end: InferredEnd | None = None
        self._is_deleted = False
        self._storage_fault: str | None = None
        self._scheduler_fault: str | None = None
        self._hold = RequeueHold(self.history)
        self._progress = Progress(folder.metrics)
        self._metrics = Metrics(folder.metrics, Series)
        self._outlines: Outlines | None = None
        self._reading = threading.Lock()
        self._suspect_until = 0.0
        self._job_log: Follower | None = None
        self._phase = self._current_phase()
        self.needs_query = not self.is_settled  # something has happened whose outcome only Slurm knows

    def _current_phase(self) -> tuple[object, ...]:
        submission, attempt = self.history.submission, self.history.attempt
        return submission.number, submission.job_id, attempt and (attempt.interrupted, bool(attempt.ended))

    @property
    def inferred_end(self) -> InferredEnd | None:
        """How the run seems to have ended, if its job is over and its journals do not say."""
        end, history = self._inferred_end, self.history
        holds = end and (end.submission, end.attempts) == (history.submission.number, len(history.attempts))
        return end if holds and current_status(history).state in LIVE else None

    @property
    def status(self) -> Status:
        with self.lock:
            end = self.inferred_end
            job = self.job if self._phase[0] == self.history.submission.number else None
            inferred = end.status if end else None
            return current_status(self.history, job, _DELETED if self._is_deleted else inferred)

    @property
    def notes(self) -> list[tuple[float, str]]:
        """The lines of the run's history with their times, and last the end that was inferred, if one was."""
        with self.lock:
            end = self.inferred_end
            return self.history.notes + ([(end.time, f"{end.status.state}: {end.status.reason}")] if end else [])

    @property
    def stale(self) -> str | None:
        """Why the status may be out of date."""
        return self._storage_fault or self._scheduler_fault

    @property
    def is_live(self) -> bool:
        return self.status.state in LIVE

    @property
    def is_on_slurm(self) -> bool:
        return not self.history.submission.local

    @property
    def is_settled(self) -> bool:
        """Whether it is running, or waiting in a session, with nothing afoot that Slurm would know more of."""
        attempt = self.history.attempt
        is_calm = not (attempt.interrupted or attempt.ended) if attempt else bool(self.history.submission.session)
        is_steady = self.status.state in (State.RUNNING, State.PENDING)
        return is_calm and is_steady and time.monotonic() > self._suspect_until

    @property
    def awaits_lifting(self) -> bool:
        """Whether we requeued the job, and have yet to lift the hold that Slurm then puts on it."""
        return self.is_on_slurm and self.is_live and self._hold.awaits_lifting

    @contextmanager
    def _reading_files(self) -> Iterator[None]:
        """A failed read says nothing of the run, so what was known stands and is marked as stale."""
        try:
            yield
        except OSError as error:
            self._storage_fault = f"its folder cannot be read at the moment ({error.strerror})"

    def progress(self) -> Progress:
        with self.lock:
            with self._reading_files():
                self._progress.refresh()
            return self._progress

    @contextmanager
    def metrics(self) -> Iterator[Metrics[Series]]:
        """Yield every value. Reading may take seconds, so it has a lock of its own."""
        with self._reading:
            self._metrics.refresh()
            yield self._metrics

    @contextmanager
    def outlines(self) -> Iterator[Outlines]:
        with self._reading:
            self._outlines = self._outlines or Outlines(self.folder)
            with self._reading_files():
                self._outlines.refresh()
            yield self._outlines

    def refresh(self) -> Status:
        """Read what is new in the run's files, and return its status."""
        with self.lock:
            with self._reading_files():
                self._read_files()
                self._is_deleted = (self._is_deleted or self.is_live) and self.folder.is_deleted
                if not self.is_on_slurm and (backend := self.job_to_ask_about()):
                    self.look_at_job(backend, Queues())
            return self.status

    def _read_files(self) -> None:
        self.history.refresh()
        self._storage_fault = None
        if (phase := self._current_phase()) != self._phase:
            if phase[0] != self._phase[0]:
                self.job = self._job_log = None
            self._phase, self.needs_query = phase, self.needs_query or not self.is_settled
        if self.is_live:
            # srun reports a task's death there, which saves waiting for the next query.
            self._job_log = self._job_log or Follower(backend_of(self.history).log_file)
            if b"error" in self._job_log.read(at_most=1 << 12):
                self.needs_query, self._suspect_until = True, time.monotonic() + _SUSPECT_SECONDS

    def job_to_ask_about(self) -> Backend | None:
        """Return the run's job, or None if it has ended or is being submitted, when its absence means nothing."""
        with self.lock:
            submission = self.history.submission
            is_under_way = submission.job_id is None and time.time() - submission.time < sbatch.LONGEST_SECONDS
            return backend_of(self.history) if self.is_live and not is_under_way else None

    def look_at_job(self, backend: Backend, queues: Queues) -> None:
        """Take in what the scheduler says of a job. `queues` must not have been asked before that job was queued."""
        try:
            job = backend.find_job(queues)
        except CannotSeeJob as error:
            self._scheduler_fault = str(error)
            return
        except SlurmError as error:
            self._scheduler_fault = f"Slurm is not answering ({error})"
            return
        with self.lock, self._reading_files():
            self._scheduler_fault, self.was_queried = None, True
            if backend.is_in_slurms_queue or job is None:
                self._read_files()  # the job may have recorded its end just before it left
            if backend.submission.number != self.history.submission.number or not self.is_live:
                return
            self.job = job
            if job is None or job.has_ended:
                self._infer_end(backend, job)
        if job and backend.is_in_slurms_queue and self.is_live:
            followers.release(self.history, job)
            self._hold.lift_if_due(job)

    def _infer_end(self, backend: Backend, job: JobView | None) -> None:
        history = self.history
        history.look_for_cancel_mark()
        self.folder.spec_file.stat()  # where the whole folder is away, its empty journals are no evidence
        if self.is_live and (status := job_end.find(history, backend, job)):
            self._inferred_end = InferredEnd(history.submission.number, len(history.attempts), status, time.time())

    def remove_jobs(self, queues: Queues) -> None:
        """Take cancelled jobs off the queue. Those that Slurm does not answer for are left for the next call."""
        for backend in list(self.jobs_to_remove):
            try:
                backend.remove_job(queues)
            except SlurmError as error:
                if error.is_temporary:
                    continue
            self.jobs_to_remove.remove(backend)
