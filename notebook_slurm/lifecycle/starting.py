"""Whether a job that the scheduler has started may begin an attempt."""

from itertools import takewhile

from notebook_slurm.lifecycle.events import Attempt, Checkpoint, DeclaredEnd
from notebook_slurm.lifecycle.history import History
from notebook_slurm.lifecycle.states import Cause, State
from notebook_slurm.lifecycle.status import recorded_end

MOST_ATTEMPTS_WITHOUT_A_SAVE = 3


def is_wanted(history: History, submission: int) -> bool:
    """Return False for a job whose run has ended, or has moved on to another job. Slurm may start it all the same."""
    return history.submission.number == submission and recorded_end(history) is None


def _missed_its_save(history: History, attempt: Attempt) -> bool:
    was_cut_short = attempt.ended is None or attempt.ended.cause in (Cause.NODE_FAILURE, Cause.TIME_LIMIT)
    return was_cut_short and attempt.number not in history.attempts_that_saved


def giving_up(history: History) -> DeclaredEnd | None:
    """Return the end of a run that would otherwise start again and again without getting anywhere."""
    newest_first = reversed(history.attempts_since_resume())
    missed = list(takewhile(lambda attempt: _missed_its_save(history, attempt), newest_first))
    if len(missed) < MOST_ATTEMPTS_WITHOUT_A_SAVE:
        return None
    reason = (
        f"{MOST_ATTEMPTS_WITHOUT_A_SAVE} attempts in a row ended before they saved a checkpoint."
        " Resume it with more time or a shorter checkpoint_every."
    )
    return DeclaredEnd(history.submission.number, State.FAILED, reason, by_user=False)


def checkpoints_to_try(history: History) -> list[Checkpoint]:
    """Return the checkpoints from which a new attempt could go on, the best first."""
    return [checkpoint for checkpoint in reversed(history.checkpoints.values()) if checkpoint.resumable]


def describe_lost_attempt(history: History) -> str | None:
    """Return a line for the history if the last attempt ended without recording it."""
    if not history.attempts or (last := history.attempts[-1]).ended:
        return None
    if last.interrupted:
        why = f"({last.interrupted}): the grace period was too short"
        return f"attempt {last.number} was killed before it could save {why}"
    return f"attempt {last.number} did not record its end: it lost its node, got SIGKILL, or had no storage"


def describe_start(history: History, resumes: Checkpoint | None) -> str:
    """Return the words for where an attempt after the first begins."""
    if resumes and history.traits.counts_steps:
        return f"continuing from the checkpoint of step {resumes.step:,}"
    if resumes:
        return "continuing from its last checkpoint"
    if not history.traits.counts_steps:
        return "it has no checkpoint to continue from"
    if history.submission.save_signal:
        return "starting the work again, to find what it saved"
    return "starting from the beginning"
