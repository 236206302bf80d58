"""Carries out the end of an attempt: has the run go on if it should, and records how the attempt ended."""

import math
import time
from contextlib import suppress
from dataclasses import replace

from notebook_slurm.backends import followers, jobs
from notebook_slurm.backends.interface import Backend, Requeue
from notebook_slurm.backends.slurm_tools import job_logs
from notebook_slurm.errors import NotebookSlurmError, SlurmError
from notebook_slurm.lifecycle import ending as rules
from notebook_slurm.lifecycle.controls import Replacement
from notebook_slurm.lifecycle.ending import AfterSigterm, Ending
from notebook_slurm.lifecycle.events import Attempt, CheckpointDropped
from notebook_slurm.lifecycle.states import Cause, Outcome
from notebook_slurm.runtime.journal import Journal
from notebook_slurm.store import checkpoints, last_words
from notebook_slurm.store.files.patience import PATIENCE_SECONDS, patiently

_ASK_AGAIN_SECONDS = 3
_PATIENCE_AFTER_CANCEL = 3
_SECONDS_TO_REQUEUE = 5


def _with_reason_for_absence(journal: Journal, backend: Backend, ending: Ending, rank: int) -> Ending:
    printed = last_words.of_ranks(journal.history)[rank]
    why = last_words.find(job_logs.of_last_start(backend.read_log()), [printed], has_begun=False)
    return replace(ending, reason=f"{ending.reason}: {why or f'can its node see {backend.folder.path}?'}")


def _submit_successor(journal: Journal, attempt: Attempt, ending: Ending) -> Ending:
    history = journal.history
    options = ending.options or history.submissions[attempt.submission].options
    replacement = Replacement(attempt.submission, len(history.attempts), is_resume=False)
    successor = patiently(lambda: jobs.submit(history, options, replacement, patience=PATIENCE_SECONDS))
    if successor is None:  # the user has ended the run meanwhile
        return replace(ending, outcome=Outcome.TERMINATED)
    journal.note(f"continues as job {successor.job_id}")
    return replace(ending, needs_new_job=True)


def _try_to_go_on(journal: Journal, backend: Backend, attempt: Attempt, ending: Ending) -> Ending:
    if not ending.needs_new_job:
        try:
            requeue = backend.requeue(attempt)
        except SlurmError as error:
            if error.is_temporary:
                raise
            journal.note(f"Slurm would not requeue the job ({error})")
            requeue = Requeue.NEEDS_NEW_JOB
        if requeue is Requeue.DONE:
            return ending
        if requeue is Requeue.JOB_IS_ENDING:
            return replace(ending, outcome=Outcome.TERMINATED)
    return _submit_successor(journal, attempt, ending)


def _go_on(journal: Journal, backend: Backend, attempt: Attempt, ending: Ending) -> Ending:
    """Requeue the job or submit its successor. A controller that is away cannot use the nodes, so it is waited for."""
    has_said_so = False
    while not journal.history.declared_end:
        try:
            return _try_to_go_on(journal, backend, attempt, ending)
        except (NotebookSlurmError, OSError) as error:
            if not (isinstance(error, SlurmError) and error.is_temporary):
                return rules.without_a_successor(ending, str(error))
        if not has_said_so:
            has_said_so = True
            journal.note("Slurm is not answering; the job keeps asking to be requeued")
        time.sleep(_ASK_AGAIN_SECONDS)
        journal.catch_up()
    return replace(ending, outcome=Outcome.TERMINATED)


def conclude(journal: Journal, backend: Backend, attempt: Attempt, ending: Ending) -> int:
    """Requeue or resubmit the run if it goes on, record the attempt's end, and return the tasks' exit status."""
    history = journal.history
    is_unwanted = ending.cause in (Cause.CANCELLED, Cause.UNEXPLAINED_SIGTERM)
    patience = _PATIENCE_AFTER_CANCEL if is_unwanted else PATIENCE_SECONDS
    # The next attempt must find the last checkpoint announced. But a job that waits for the storage until its time is
    # up is killed, and then there is no next attempt.
    deadline = attempt.deadline if attempt.deadline and ending.outcome is Outcome.REQUEUING else math.inf
    journal.wait_until_written(patience, at_latest=deadline - _SECONDS_TO_REQUEUE)
    if history.submission.number != attempt.submission:
        return 0  # the folder is another job's now
    with suppress(OSError):  # neither is needed in order to end the attempt
        checkpoints.delete_unfinished(history.folder)
        if ending.absent_rank is not None:
            ending = _with_reason_for_absence(journal, backend, ending, ending.absent_rank)

    future = AfterSigterm.SCHEDULER_DECIDES
    if ending.outcome is Outcome.TERMINATED:
        future = backend.after_sigterm(history, ending.cause)
    ending = rules.settle(history, ending, future)
    if ending.outcome is Outcome.REQUEUING:
        ending = _go_on(journal, backend, attempt, ending)

    # Slurm may be ending the job by now, but SIGTERM is blocked here and its grace period has just begun.
    events = rules.events_of(history, ending)
    dropped = [history.checkpoints[each.checkpoint] for each in events if isinstance(each, CheckpointDropped)]
    journal.record(*events)
    journal.delete_checkpoint_files(name for checkpoint in dropped for name in checkpoint.files)
    journal.wait_until_written(patience)
    followers.release_followers(history)
    return backend.finish(attempt, ending)
