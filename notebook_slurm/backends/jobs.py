"""Gives a run a job, whichever the backend."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TypeVar

from notebook_slurm.backends import followers, job_script
from notebook_slurm.backends.interface import Backend, new_submission
from notebook_slurm.backends.session import SessionBackend
from notebook_slurm.backends.slurm_tools import sbatch
from notebook_slurm.backends.slurm_tools.commands import Queues
from notebook_slurm.backends.table import backend_of
from notebook_slurm.config import environment
from notebook_slurm.config.options import Options
from notebook_slurm.errors import NotebookSlurmError, warn
from notebook_slurm.lifecycle.controls import Replacement
from notebook_slurm.lifecycle.events import Event, Note, Queued, Submission, Withdrawn
from notebook_slurm.store.files.patience import patiently
from notebook_slurm.store.history import StoredHistory

_SECONDS_BEFORE_EXPLAINING = 1

Result = TypeVar("Result")


def _wait_through_interrupts(outcome: Future[Result]) -> None:
    while not outcome.done():
        with suppress(KeyboardInterrupt):  # the first one is raised afterwards
            if not wait([outcome], _SECONDS_BEFORE_EXPLAINING).done:
                warn("Waiting for Slurm to say whether it took the job, so that none is left behind.")
                wait([outcome])


def uninterrupted(action: Callable[[], Result]) -> Result:
    """Call `action` so that Ctrl-C finds it either not begun or finished. The KeyboardInterrupt is raised after it."""
    outcome: Future[Result] = Future()

    def call() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(action())
            except BaseException as error:
                outcome.set_exception(error)

    try:
        # Python raises KeyboardInterrupt on the main thread alone.
        threading.Thread(target=call, name="notebook-slurm submission").start()
        return outcome.result()
    finally:
        if not outcome.cancel():
            _wait_through_interrupts(outcome)


def check(history: StoredHistory, options: Options) -> None:
    """Raise if a job with these options would be refused, without queueing anything."""
    script = job_script.text(history.folder, history.spec, options, history.highest_submission + 1)
    if not options.get("local"):
        sbatch.test(script, environment.for_job(history.spec, options), options)


def _record_submission(
    history: StoredHistory,
    options: Options,
    replacement: Replacement | None,
    session: StoredHistory | None,
    earlier_events: Sequence[Event],
) -> Backend | None:
    """Record the submission before the job exists, since the job may start before sbatch returns."""
    if session:
        cluster = session.submission.submitted_on_cluster
    else:
        cluster = None if options.get("local") else sbatch.cluster_to_record()
    with history.changing() as record:
        if replacement and not replacement.is_still_right(history):
            return None
        submission = new_submission(history.folder, history.spec, options, history.highest_submission + 1)
        submission.submitted_on_cluster = cluster
        if replacement and not replacement.is_resume:
            submission.continues = replacement.submission
        if session:
            submission.session = str(session.folder.path)
        backend = SessionBackend(history.folder, submission, session) if session else backend_of(history, submission)
        backend.prepare(history.spec)
        record(*earlier_events, submission)
    return backend


def _is_abandoned(history: StoredHistory, submission: Submission) -> bool:
    """Return whether the user ended the run, and perhaps resumed it, before there was a job to remove."""
    with history.lock:
        if history.submission.number == submission.number:
            return bool(history.declared_end and history.declared_end.by_user)
        # A job that has run may have handed over to the next one by itself.
        return all(attempt.submission != submission.number for attempt in history.attempts)


def _record_job(history: StoredHistory, backend: Backend, job_id: str | None) -> None:
    submission = backend.submission
    submission.job_id = job_id
    events: list[Event] = [Queued(submission.number, job_id)]
    if not submission.session and (missing := [name for name in history.spec.withheld if name not in os.environ]):
        events.append(Note(f"job {job_id} lacks {', '.join(missing)}: not set where it was submitted from"))
    # The job is known by its script and records its own id as it starts, so it does not depend on these events.
    with suppress(OSError), history.changing() as record:
        record(*events)
    is_abandoned = _is_abandoned(history, submission)
    with suppress(NotebookSlurmError):  # a job that is left in the queue ends as soon as it starts
        if is_abandoned:
            backend.remove_job(Queues())
        backend.remove_earlier_jobs(Queues())
    if not is_abandoned and "after" in submission.options and not submission.session:
        followers.follow([history.folder], submission.options)


def submit(
    history: StoredHistory,
    options: Options,
    replacement: Replacement | None = None,
    *,
    session: StoredHistory | None = None,
    earlier_events: Sequence[Event] = (),
    patience: float = 0,
) -> Submission | None:
    """Give the run a job of its own, or a place in `session`. If that raises, the run is as it was.

    Every job but the first needs a `replacement`. If someone else has acted on the run since that was made, nothing is
    submitted and this returns None. `earlier_events` are recorded with the submission, and `patience` is how many
    seconds to wait for the storage in order to record a refusal.
    """

    def record_and_start() -> Submission | None:
        backend = _record_submission(history, options, replacement, session, earlier_events)
        if backend is None:
            return None
        try:
            job_id = backend.start(history.spec)
        except BaseException:
            patiently(lambda: history.folder.add_request(Withdrawn(backend.submission.number)), seconds=patience)
            history.refresh()
            raise
        _record_job(history, backend, job_id)
        return backend.submission

    return uninterrupted(record_and_start)
