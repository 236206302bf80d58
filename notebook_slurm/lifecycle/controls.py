"""Which controls apply to a run, and when it may be given another job."""

from dataclasses import dataclass

from notebook_slurm.lifecycle.events import DeclaredEnd
from notebook_slurm.lifecycle.history import History
from notebook_slurm.lifecycle.states import LIVE, TRANSITIONS, Action, Cause, State
from notebook_slurm.lifecycle.status import Status, recorded_end

CANNOT_SAVE = "this work has no way to save: loop over job.steps(), or set save_signal"
JOB_IS_TOO_OLD = "its job was started by an older release, which cannot do that; it can from its next attempt on"
NOTHING_TO_KEEP = "it was stopped before its first step, so there is nothing to keep"

# These are requests that the leader of a running attempt answers.
LEADERS_ACTIONS = (
    Action.CHECKPOINT,
    Action.REQUEUE,
    Action.PAUSE,
    Action.STOP,
    Action.SIGNAL,
    Action.STACKS,
    Action.STOP_TRIAL,
)
_NEED_A_SAVE = (Action.CHECKPOINT, Action.REQUEUE, Action.PAUSE, Action.STOP, Action.STOP_TRIAL)
_STATES_FOR = {
    action: frozenset().union(*(row.sources for row in TRANSITIONS if row.trigger is action)) for action in Action
}


def refusal(history: History, status: Status, action: Action) -> str | None:
    """Return why a control does not apply now, or None if it does."""
    state = status.state
    if status.cause is Cause.FOLDER_DELETED:
        return None if action is Action.CANCEL else "its folder was deleted"
    if history.traits.hosts_runs:
        if action not in (Action.STOP, Action.CANCEL):
            return "it is a session, which can only be stopped or cancelled"
        return None if state in LIVE else f"the run is {state}"
    if state not in _STATES_FOR[action]:
        if action is Action.RESUME and state is State.COMPLETED and history.traits.result_is_model:
            return "the run is completed; to train further, fit again with ckpt_path=run.checkpoints[-1]"
        return f"the run is {state}"
    if state is not State.RUNNING or action not in LEADERS_ACTIONS:
        return None
    if action in _NEED_A_SAVE and not history.can_save:
        return CANNOT_SAVE
    if action not in (history.attempts[-1].actions or ()):
        return JOB_IS_TOO_OLD
    return None


def has_something_to_keep(history: History) -> bool:
    """Return whether Stop would leave the user with anything."""
    may_have_saved_by_itself = history.submission.save_signal and history.attempts
    return history.traits.hosts_runs or bool(history.checkpoints or may_have_saved_by_itself)


def end_by_user(history: History, action: Action) -> DeclaredEnd:
    """Return the event by which Pause or Stop ends a run that is not running, or Cancel any run."""
    if action is Action.PAUSE:
        state, cause, reason = State.PAUSED, Cause.PAUSE_ASKED, "pause asked"
    elif action is Action.CANCEL:
        state, cause, reason = State.CANCELLED, Cause.CANCELLED, "cancel asked"
    elif has_something_to_keep(history):
        state, cause, reason = State.STOPPED, Cause.STOP_ASKED, "stop asked"
    else:
        state, cause, reason = State.CANCELLED, Cause.STOP_ASKED, NOTHING_TO_KEEP
    return DeclaredEnd(history.submission.number, state, reason, by_user=True, cause=cause)


@dataclass(frozen=True)
class Replacement:
    """The run as someone saw it when they decided that its attempts were over and that it needs another job.

    The new job is recorded under the run's lock, and only if `is_still_right`. An attempt is recorded under the same
    lock, and only for the current submission. That is why a run never has two jobs at work.
    """

    submission: int
    attempts: int
    is_resume: bool  # otherwise the new job takes over from a live run

    @classmethod
    def of(cls, history: History, is_resume: bool) -> "Replacement":
        return cls(history.submission.number, len(history.attempts), is_resume)

    def is_still_right(self, history: History) -> bool:
        """Return whether nobody has started, replaced or ended the run since. A resume expects it to have ended."""
        if (history.submission.number, len(history.attempts)) != (self.submission, self.attempts):
            return False
        end = recorded_end(history)
        return end is None or (self.is_resume and end.state is not State.COMPLETED)
