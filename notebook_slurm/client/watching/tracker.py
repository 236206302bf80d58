"""Everything that this process knows of one run, kept up to date from its files and from the scheduler."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from notebook_slurm.backends import followers, jobs
from notebook_slurm.backends.slurm import commands
from notebook_slurm.client.watching import verdicts
from notebook_slurm.errors import SlurmError, UsageError
from notebook_slurm.store import states
from notebook_slurm.store.folder import RunFolder
from notebook_slurm.store.history import History
from notebook_slurm.store.lines import Follower
from notebook_slurm.store.metrics import Metrics, Progress, Series
from notebook_slurm.store.metrics.outlines import Outlines
from notebook_slurm.store.states import JobView, Status

_LONGEST_REQUEUE_HOLD = 600
_SUSPECT_SECONDS = 60


class Tracker:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.lock = threading.RLock()
        self.history = History(folder)
        if not self.history.submissions:
            raise UsageError(f"{folder.path} was never submitted.")
        self.job: JobView | None = None
        self.stale: str | None = None  # why the state may be out of date
        self.listeners: list[Callable[[], bool]] = []  # each returns whether to be called again
        self.was_queried = False
        self._lifted = 0  # the attempt
        self._requeue_seen: dict[int, float] = {}
        self._progress = Progress(folder.metrics)
        self._metrics = Metrics(folder.metrics, Series)
        self._outlines: Outlines | None = None
        self._reading = threading.Lock()
        self._suspect_until = 0.0
        self._job_log = Follower(self.history.submission.job_log(folder))
        self._phase = self._current_phase()
        self.needs_query = not self.is_settled  # something happened whose outcome only Slurm knows

    def _current_phase(self) -> tuple[object, ...]:
        submission, attempt = self.history.submission, self.history.attempt
        return submission.number, submission.job_id, attempt and (attempt.interrupted, bool(attempt.ended))

    @property
    def status(self) -> Status:
        with self.lock:
            return states.status(self.history, self.job)

    @property
    def is_live(self) -> bool:
        return self.status.state in states.LIVE

    @property
    def is_on_slurm(self) -> bool:
        return not self.history.submission.local

    @property
    def is_settled(self) -> bool:
        """Running or waiting in a session, with nothing afoot that Slurm would know more of."""
        attempt = self.history.attempt
        is_calm = not (attempt.interrupted or attempt.ended) if attempt else bool(self.history.submission.session)
        return is_calm and self.status.state in ("running", "pending") and time.monotonic() > self._suspect_until

    def progress(self) -> Progress:
        with self.lock:
            self._progress.refresh()
            return self._progress

    @contextmanager
    def metrics(self) -> Iterator[Metrics[Series]]:
        """Every value. Reading may take seconds, so it has a lock of its own."""
        with self._reading:
            self._metrics.refresh()
            yield self._metrics

    @contextmanager
    def outlines(self) -> Iterator[Outlines]:
        with self._reading:
            self._outlines = self._outlines or Outlines(self.folder)
            self._outlines.refresh()
            yield self._outlines

    def refresh(self) -> Status:
        with self.lock:
            self._read_files()
            if self.is_live and not self.folder.spec_file.exists():
                self.history.verdicts[self.history.submission.number] = {
                    **vars(Status("failed", states.DELETED)),
                    "by_user": False,
                }
            if self.is_live and not self.is_on_slurm:
                self._check_local_job()
            return self.status

    def _read_files(self) -> None:
        self.history.refresh()
        if (phase := self._current_phase()) != self._phase:
            if phase[0] != self._phase[0]:
                self.job, self._job_log = None, Follower(self.history.submission.job_log(self.folder))
            self._phase, self.needs_query = phase, self.needs_query or not self.is_settled
        # srun reports a task's death there, which saves waiting for the next query.
        if self.is_live and b"error" in self._job_log.read(at_most=1 << 12):
            self.needs_query, self._suspect_until = True, time.monotonic() + _SUSPECT_SECONDS

    def _check_local_job(self) -> None:
        submission = self.history.submission
        if submission.host != socket.gethostname():
            self.stale = f"it runs on {submission.host}"
        elif self.submission_to_ask_about() and not jobs.is_active(self.folder, submission):
            self._job_is_over(submission.number, None)

    def submission_to_ask_about(self) -> int | None:
        """None while the job is being submitted, when its absence means nothing."""
        with self.lock:
            submission = self.history.submission
            if submission.job_id is None and time.time() - submission.time < verdicts.LATE_SECONDS:
                return None
            return submission.number

    def observe(self, number: int, queue: dict[Path, JobView]) -> None:
        """Take in a query that began when submission `number` was the current one."""
        with self.lock:
            self._read_files()
            self.stale, self.was_queried = None, True
            if number != self.history.submission.number or not self.is_live:
                return
            self.job = job = queue.get(self.history.submission.job_key(self.folder))
            if job is None or job.state in commands.ENDED:
                self._job_is_over(number, job)
            attempt = self.history.attempt
        followers.release(self.history, job)
        if self.awaits_lifting and attempt and job and job.restarts > attempt.restart:
            self._lift_hold(job, attempt.number)

    def _lift_hold(self, job: JobView, attempt: int) -> None:
        seen = self._requeue_seen.setdefault(attempt, time.monotonic())
        # While the job is still COMPLETING, Slurm accepts the change and then loses it.
        if job.state != "PENDING":
            return
        # A job that restarts within the second in which it was killed fails: "Job credential revoked".
        time.sleep(max(0, seen + 1 - time.monotonic()))
        with suppress(SlurmError):
            # Any other reason, or a much later start, is a hold that somebody asked for.
            if job.reason == "BeginTime" and (job.start or 0) < time.time() + _LONGEST_REQUEUE_HOLD:
                commands.lift_requeue_hold(job.id, self.history.submission.cluster)
            self._lifted = attempt

    @property
    def awaits_lifting(self) -> bool:
        """Whether we requeued the job, and have yet to lift the hold that Slurm then puts on it."""
        attempt = self.history.attempt
        if not (self.is_on_slurm and self.history.submission.options["lift_requeue_hold"] and self.is_live):
            return False
        return bool(
            attempt and attempt.ended and attempt.ended["outcome"] == "requeuing" and attempt.number != self._lifted
        )

    def _job_is_over(self, number: int, job: JobView | None) -> None:
        self._read_files()
        if number != self.history.submission.number or not self.is_live:
            return
        if verdict := verdicts.conclude(self.history, job):
            self.settle(verdict, by_user=False)

    def settle(self, verdict: Status, by_user: bool) -> None:
        with self.lock:
            fields = {**vars(verdict), "submission": self.history.submission.number, "by_user": by_user}
            try:
                self.folder.add_request("verdict", **fields)
            except OSError:
                if by_user:
                    raise
                self.history.verdicts[fields["submission"]] = fields  # a folder that is full, or not ours
            self.history.refresh()
