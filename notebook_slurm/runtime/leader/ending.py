"""The one place that requeues: it records how an attempt ended and, if it is to go on, sees to that."""

from dataclasses import dataclass

from notebook_slurm.backends import followers, local, session_queue
from notebook_slurm.backends.slurm import commands, preemption
from notebook_slurm.config.options import Options
from notebook_slurm.errors import NotebookSlurmError, SlurmError
from notebook_slurm.runtime.leader.journal import Journal
from notebook_slurm.store import checkpoints, states
from notebook_slurm.store.history import History


@dataclass
class Ending:
    attempt: int  # by the time it is recorded, its successor may have started
    outcome: str  # a run's state, or "terminated", when Slurm's next move decides
    cause: str = ""
    reason: str = ""
    traceback: str = ""
    options: Options | None = None  # for the next job, if they change


def cause_in_session(history: History, patience: float = 0) -> str | None:
    """Why a run in a session was told to end; None if it was not for the session's sake or the user's."""
    return (
        "cancelled"
        if history.verdict
        else session_queue.why_ending(History(history.submission.job_of(history.folder)[0]), patience)
    )


def _within_max_requeues(journal: Journal) -> bool:
    history = journal.history
    earlier = [attempt.ended["cause"] for attempt in history.attempts_since_resume() if attempt.ended]
    return bool(earlier.count("time limit") < history.submission.options["max_requeues"])


def _resubmit(journal: Journal, ending: Ending) -> None:
    from notebook_slurm.backends import jobs

    history = journal.history
    options, old = ending.options or history.submission.options, history.submission.number
    try:
        job_id = jobs.submit(history.folder, history.spec, options, history.highest_submission + 1, journal, old)
        journal.note(f"continues as job {job_id}")
    except (NotebookSlurmError, OSError) as error:
        ending.outcome = "paused"
        ending.reason = f"saved, but a new job could not be submitted from the node, so resume it. {error}"


def _requeue(journal: Journal, ending: Ending) -> None:
    job_id = journal.history.attempts[-1].job_id
    try:
        # scontrol would also revive a job that has just been cancelled.
        if commands.own_job(job_id).state == "RUNNING":
            commands.command("scontrol", "requeue", job_id)
        else:
            ending.outcome = "terminated"
    except SlurmError as error:
        journal.note(f"Slurm would not requeue the job ({error})")
        _resubmit(journal, ending)


def _end_within_grace_time(history: History, ending: Ending) -> None:
    """Do now what Slurm would do once the grace time is over, since it may take an earlier exit for completion."""
    job_id = history.attempts[-1].job_id
    if not preemption.is_in_grace_time(job_id):
        return
    if preemption.will_be_requeued(job_id):
        ending.outcome = "requeuing"
    else:
        status = states.after_interruption(history, ending.cause)
        ending.outcome, ending.reason = status.state, status.reason


def record(journal: Journal, ending: Ending) -> None:
    if ending.outcome not in ("requeuing", "terminated"):
        journal.note(f"{ending.outcome}: {ending.reason}".removesuffix(": "))
    journal("ended", **{name: value for name, value in vars(ending).items() if name != "options"})


def conclude(journal: Journal, ending: Ending) -> int:
    """Returns the status that the tasks exit with."""
    history = journal.history
    submission = history.submission
    checkpoints.delete_unfinished(history.folder)
    if submission.session and ending.outcome == "terminated":
        if (cause := cause_in_session(history, session_queue.NOTICE_SECONDS)) is None:
            ending.outcome, ending.reason = "paused", "SIGTERM, and it was not requeued; resume it to go on"
        elif cause != "cancelled":
            ending.outcome = "requeuing"
    elif ending.outcome == "terminated" and ending.cause == preemption.PREEMPTED and history.spec.kind != "session":
        _end_within_grace_time(history, ending)
    if ending.outcome == "requeuing" and history.verdict:
        ending.outcome = "terminated"
    if ending.outcome == "requeuing" and ending.cause == "time limit" and not _within_max_requeues(journal):
        ending.outcome = "paused"
        ending.reason = f"it reached the time limit after {submission.options['max_requeues']} requeues"
    gets_new_job = ending.options or submission.session
    if ending.outcome == "requeuing" and gets_new_job:
        _resubmit(journal, ending)
    elif ending.outcome == "requeuing" and not submission.local:
        _requeue(journal, ending)
    # Slurm may be ending the job by now, but SIGTERM is blocked here and its grace period has just begun.
    record(journal, ending)
    followers.release_followers(history)
    attempt = history.attempts[ending.attempt - 1]
    is_last_start = ending.outcome in states.FINAL or history.submission.number != attempt.submission
    if (
        is_last_start
        and (attempt.restart or ending.cause == preemption.PREEMPTED)
        and not submission.local
        and not submission.session
    ):
        preemption.forbid_requeue(attempt.job_id)
    if ending.outcome == "requeuing" and submission.local and not gets_new_job:
        return local.REQUEUE_STATUS
    return int(ending.outcome == "failed")
