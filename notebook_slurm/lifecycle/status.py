"""Works out a run's state from its history, and from what the scheduler last said of its job."""

from dataclasses import dataclass
from enum import StrEnum

from notebook_slurm.lifecycle.events import Attempt
from notebook_slurm.lifecycle.history import History
from notebook_slurm.lifecycle.states import Cause, Outcome, State

MORE_MEMORY_NEEDED = "out of memory: ask for more with --mem"


class JobState(StrEnum):
    """Slurm's words for a job's state. A job on this machine is RUNNING for as long as it exists."""

    PENDING = "PENDING"
    CONFIGURING = "CONFIGURING"
    RUNNING = "RUNNING"
    SUSPENDED = "SUSPENDED"
    STOPPED = "STOPPED"
    COMPLETING = "COMPLETING"
    COMPLETED = "COMPLETED"
    CANCELLED = "CANCELLED"
    FAILED = "FAILED"
    TIMEOUT = "TIMEOUT"
    PREEMPTED = "PREEMPTED"
    NODE_FAIL = "NODE_FAIL"
    BOOT_FAIL = "BOOT_FAIL"
    OUT_OF_MEMORY = "OUT_OF_MEMORY"
    DEADLINE = "DEADLINE"
    REVOKED = "REVOKED"
    OTHER = "OTHER"

    @classmethod
    def _missing_(cls, value: object) -> "JobState":
        """Slurm has many passing states, such as RESIZING, and none of them is an ending."""
        return cls.OTHER


_CAUSE_OF_END = {
    JobState.COMPLETED: None,
    JobState.FAILED: None,
    JobState.REVOKED: None,
    JobState.CANCELLED: Cause.CANCELLED,
    JobState.TIMEOUT: Cause.TIME_LIMIT,
    JobState.DEADLINE: Cause.DEADLINE,
    JobState.PREEMPTED: Cause.PREEMPTED,
    JobState.NODE_FAIL: Cause.NODE_FAILURE,
    JobState.BOOT_FAIL: Cause.NODE_FAILURE,
    JobState.OUT_OF_MEMORY: Cause.OUT_OF_MEMORY,
}


@dataclass(frozen=True)
class JobView:
    """A job as the scheduler sees it."""

    id: str
    state: JobState
    reason: str = ""  # Slurm's word for why it waits
    restarts: int = 0
    start: float | None = None  # an estimate while it is pending
    end: float | None = None

    @property
    def has_ended(self) -> bool:
        return self.state in _CAUSE_OF_END

    def has_been_requeued_after(self, attempt: Attempt) -> bool:
        """Return whether the job has been requeued and this attempt is over.

        Slurm counts a requeue as it sends SIGTERM, but the attempt may save for as long as the job is COMPLETING.
        """
        may_be_at_work = self.state is JobState.COMPLETING and attempt.ended is None
        return self.restarts > attempt.restart and not may_be_at_work


@dataclass(frozen=True)
class Status:
    state: State
    cause: Cause = Cause.NONE
    reason: str = ""  # only ever shown
    traceback: str = ""


def recorded_end(history: History) -> Status | None:
    """Return how the run ended, if its journals say so."""
    declared = history.declared_end
    ended = history.attempt.ended if history.attempt else None
    if ended and (state := ended.outcome.final_state):
        # The leader's word beats what others concluded, even if it arrives late. The user's word beats the
        # leader's, unless the leader recorded a completion without having heard it, for that drops checkpoints.
        is_overruled = declared and declared.by_user and state is not State.COMPLETED
        if not is_overruled:
            return Status(state, ended.cause, ended.reason, ended.traceback)
    if declared:
        return Status(declared.state, declared.cause, declared.reason, declared.traceback)
    return None


def current_status(history: History, job: JobView | None = None, inferred_end: Status | None = None) -> Status:
    """Return the run's status. `job` is None if the scheduler has not been asked, or does not list it."""
    if end := recorded_end(history) or inferred_end:
        return end
    attempt = history.attempt
    if attempt is None:
        return Status(State.REQUEUING if history.attempts_since_resume() else State.PENDING)
    if attempt.ended and attempt.ended.outcome is Outcome.REQUEUING:
        return Status(State.REQUEUING, attempt.ended.cause, attempt.ended.reason)
    cause = attempt.interrupted or Cause.NONE
    if job and job.has_been_requeued_after(attempt):
        return Status(State.REQUEUING, cause, str(cause) or "requeued by Slurm")
    if job and job.state in (JobState.SUSPENDED, JobState.STOPPED):
        return Status(State.RUNNING, reason="suspended by Slurm")
    return Status(State.RUNNING, cause, str(cause))


def after_interruption(history: History, cause: Cause) -> Status:
    """Return the status of a run whose job was ended for this cause, and does not start again."""
    if cause is Cause.CANCELLED:
        return Status(State.CANCELLED, cause, "by scancel")
    if cause is Cause.OUT_OF_MEMORY:
        return Status(State.FAILED, cause, MORE_MEMORY_NEEDED)
    if history.traits.hosts_runs:
        return Status(State.STOPPED, cause, str(cause))
    if history.can_save or cause is Cause.UNEXPLAINED_SIGTERM:
        return Status(State.PAUSED, cause, f"{cause}, and it was not requeued; resume it to go on")
    return Status(State.FAILED, cause, f"{cause}, with no way to save")


def infer_end(history: History, job: JobView | None, logged_cause: Cause | None, may_be_late: bool) -> Status | None:
    """Return how a run ended whose job is over and has not said so, or None while its own word may still arrive.

    `job` has ended, or is None if the scheduler no longer lists it. `logged_cause` is what the job's log gives as the
    reason for its end. `may_be_late` says that the job's last lines may not have reached this host yet.
    The result is never written down by someone who only looks at the run, so a wrong guess cannot last.
    """
    ended = history.attempt.ended if history.attempt else None
    if history.submission.session and ended is None:
        # A session hands its runs on before it ends, so this is one that it could not.
        reason = "its session ended before it could go on; resume it"
        return None if may_be_late else Status(State.PAUSED, Cause.SESSION_ENDED, reason)
    if job and (cause := _CAUSE_OF_END[job.state]):
        return after_interruption(history, cause)
    if ended and ended.outcome is Outcome.TERMINATED:
        return after_interruption(history, logged_cause or ended.cause)
    if may_be_late and not (job and job.state is JobState.FAILED):
        return None
    if job is None and logged_cause:
        return after_interruption(history, logged_cause)
    if ended:
        reason = "its job left the queue while it waited to continue; resume it to go on"
        return Status(State.PAUSED, Cause.JOB_DIED, reason)
    return Status(State.FAILED, Cause.JOB_DIED if history.attempt else Cause.NEVER_STARTED)
