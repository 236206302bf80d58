"""What becomes of a run once the ranks of an attempt have exited."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from notebook_slurm.lifecycle import retention
from notebook_slurm.lifecycle.events import AttemptEnded, CheckpointDropped, Event, Note, Options
from notebook_slurm.lifecycle.history import History
from notebook_slurm.lifecycle.states import Cause, Outcome, State
from notebook_slurm.lifecycle.status import after_interruption

# Work that cannot save would only do the same again, side effects included.
_NOT_WORTH_STARTING_AGAIN = (Cause.TIME_LIMIT, Cause.SESSION_ENDED)


@dataclass(frozen=True)
class Ending:
    """How an attempt ended, before that is recorded. `settle` may still change the outcome."""

    attempt: int
    outcome: Outcome
    cause: Cause = Cause.NONE
    reason: str = ""
    traceback: str = ""
    has_saved: bool = False
    options: Options | None = None  # for the next job, if the user has changed them
    needs_new_job: bool = False  # the same job cannot be started again
    absent_rank: int | None = None  # one that never started


class AfterSigterm(Enum):
    """What a backend knows of the future of a job that was sent SIGTERM."""

    SCHEDULER_DECIDES = auto()  # it requeues the job or not, and the run's state follows from that
    REQUEUE = auto()  # the job goes on only if it requeues itself
    NEW_JOB = auto()  # the job is over, but the run should go on
    NOTHING = auto()  # the job is over, and the run with it


def _after_sigterm(history: History, ending: Ending, future: AfterSigterm) -> Ending:
    if future is AfterSigterm.SCHEDULER_DECIDES:
        return ending
    if future is AfterSigterm.NOTHING or (not history.can_save and ending.cause in _NOT_WORTH_STARTING_AGAIN):
        status = after_interruption(history, ending.cause)
        return replace(ending, outcome=Outcome(status.state), reason=status.reason)
    return replace(ending, outcome=Outcome.REQUEUING, needs_new_job=future is AfterSigterm.NEW_JOB)


def _has_used_up_its_requeues(history: History) -> bool:
    earlier = [attempt.ended.cause for attempt in history.attempts_since_resume() if attempt.ended]
    return earlier.count(Cause.TIME_LIMIT) >= history.submission.max_requeues


def settle(history: History, ending: Ending, future: AfterSigterm) -> Ending:
    """Return the ending as it is to be carried out. With the outcome REQUEUING, the caller sees to the next attempt."""
    if (declared := history.declared_end) and ending.outcome.final_state is None:
        return replace(ending, outcome=Outcome.TERMINATED)
    if declared and declared.state is State.CANCELLED and ending.outcome is Outcome.COMPLETED:
        # The user has been told that it is cancelled, and it keeps the checkpoints that a resume needs.
        return replace(ending, outcome=Outcome.TERMINATED, cause=declared.cause, reason=declared.reason)
    if ending.outcome is Outcome.TERMINATED:
        ending = _after_sigterm(history, ending, future)
    if ending.outcome is not Outcome.REQUEUING:
        return ending
    if ending.cause is Cause.TIME_LIMIT and _has_used_up_its_requeues(history):
        reason = f"it reached the time limit after {history.submission.max_requeues} requeues"
        return replace(ending, outcome=Outcome.PAUSED, reason=reason)
    return replace(ending, needs_new_job=ending.needs_new_job or ending.options is not None)


def without_a_successor(ending: Ending, why: str) -> Ending:
    """Return the ending of a run that should go on, but was refused a new job."""
    reason = f"a new job could not be submitted from the node, so resume it. {why}"
    if ending.has_saved:
        reason = f"saved, but {reason}"
    return replace(ending, outcome=Outcome.PAUSED, reason=reason)


def events_of(history: History, ending: Ending) -> list[Event]:
    """Return the last events of an attempt."""
    events: list[Event] = []
    if ending.outcome.final_state:
        events.append(Note(f"{ending.outcome}: {ending.reason}" if ending.reason else str(ending.outcome)))
    events.append(
        AttemptEnded(ending.attempt, ending.outcome, ending.cause, ending.reason, ending.traceback, ending.has_saved)
    )
    # These come after the end, so that a run which could still be resumed never lacks them.
    if ending.outcome is Outcome.COMPLETED:
        events += [CheckpointDropped(each.name) for each in retention.surplus_once_completed(history)]
    return events
