"""Asks a run to do something, and waits for the outcome. lifecycle/controls.py says what applies when."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from notebook_slurm.backends import jobs
from notebook_slurm.backends.choosing import placed
from notebook_slurm.backends.interface import Backend, CannotSeeJob
from notebook_slurm.backends.session import SessionHasEnded
from notebook_slurm.backends.slurm_tools.commands import Queues
from notebook_slurm.backends.table import backend_of
from notebook_slurm.client.submit import session_choice
from notebook_slurm.client.watching.tracker import Tracker
from notebook_slurm.client.watching.watcher import TICK_SECONDS, watcher
from notebook_slurm.config import settings
from notebook_slurm.config.options import Options
from notebook_slurm.errors import SlurmError, UsageError, warn
from notebook_slurm.lifecycle.controls import Replacement, end_by_user, refusal
from notebook_slurm.lifecycle.events import Answer, DeclaredEnd, Event, Note, Request
from notebook_slurm.lifecycle.states import FINAL, LIVE, WAITING, Action, Cause, State
from notebook_slurm.store.files.patience import FULL_DISK, PATIENCE_SECONDS, patiently

_ASK_AGAIN_SECONDS = 3
_LONGEST_WAIT_TO_RECORD_CANCEL = 3600

Result = TypeVar("Result")


def wait_until(tracker: Tracker, condition: Callable[[], object], timeout: float | None = None) -> bool:
    """Return True once the condition holds, or False after `timeout` seconds."""
    give_up_at = None if timeout is None else time.monotonic() + timeout
    watcher.watch(tracker)
    while True:
        with tracker.lock:
            tracker.refresh()
            if condition():
                return True
        if give_up_at is not None and time.monotonic() >= give_up_at:
            return False
        time.sleep(TICK_SECONDS / 2)


def _cannot(tracker: Tracker, action: Action, why: str) -> UsageError:
    return UsageError(f"Cannot {action} {tracker.folder.id}: {why}.")


@contextmanager
def explaining_storage_faults(tracker: Tracker, action: Action) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        way_out = "Try again in a moment"
        if error.errno in FULL_DISK:
            way_out = "Free space first, for example with `nbslurm clean`; only Cancel works without it"
        raise _cannot(tracker, action, f"its folder cannot be used ({error.strerror}). {way_out}") from None


def _require(tracker: Tracker, action: Action) -> State:
    """Return the run's state, or raise UsageError if the control does not apply in it."""
    tracker.folder.require_own()
    with tracker.lock:
        status = tracker.refresh()
        if why := refusal(tracker.history, status, action):
            raise _cannot(tracker, action, why)
        return status.state


def ask(
    tracker: Tracker,
    action: Action,
    *,
    options: Options | None = None,
    signal: str | None = None,
    rank: int | None = None,
    trial: str | None = None,
) -> Answer | None:
    """Leave a request for the running attempt. Return its answer, or None if the attempt ended first."""
    history, request = tracker.history, os.urandom(6).hex()
    with explaining_storage_faults(tracker, action):
        with tracker.lock:
            _require(tracker, action)
            if (attempt := history.attempt) is None:
                return None
            if (first := backend_of(history).job_folder) is not tracker.folder:
                raise _cannot(tracker, action, f"its job still uses {first.path}; move the folder back, or cancel it")
        tracker.folder.add_request(Request(request, attempt.number, action, options, signal, rank, trial))

    def is_over() -> bool:
        state = tracker.status.state
        # The job records its successor before it knows whether Slurm takes it.
        is_handing_over = history.submission.continues == attempt.submission and history.submission.job_id is None
        has_moved_on = history.attempt is not attempt or state is not State.RUNNING
        return state in FINAL or (has_moved_on and not is_handing_over)

    wait_until(tracker, lambda: request in history.answers or is_over())
    answer = history.answers.get(request)
    if answer and answer.error:
        raise _cannot(tracker, action, answer.error)
    return answer


def _warn_in_cell(tracker: Tracker, text: str) -> None:
    if threading.current_thread() is threading.main_thread():  # a button's thread would print into another cell
        warn(f"{tracker.folder.id}: {text}.")


def _remove_job(tracker: Tracker, backend: Backend) -> None:
    """Remove a job that the run no longer needs. A failure is only a warning, since such a job ends by itself."""
    try:
        backend.remove_job(Queues())
    except (SlurmError, CannotSeeJob) as error:
        text = (
            f"job {backend.submission.job_id} could not be removed ({error}). If it is running it ends by itself,"
            " and if it starts it exits at once"
        )
        with suppress(OSError):  # the warning says it too
            tracker.folder.add_request(Note(text))
        _warn_in_cell(tracker, text)
        if isinstance(error, SlurmError):
            tracker.jobs_to_remove.append(backend)
    watcher.watch(tracker)


def end_if_waiting(tracker: Tracker, action: Action) -> bool:
    """Pause or stop a run that has no attempt to ask. Return False if it has one."""
    history = tracker.history
    with explaining_storage_faults(tracker, action), history.changing() as record:
        state = tracker.status.state
        if state is State.RUNNING:
            return False
        if refusal(history, tracker.status, action):  # it has ended in another way meanwhile
            return True
        record(end_by_user(history, action))
        backend = backend_of(history)
    if state in LIVE:
        _remove_job(tracker, backend)
    return True


def pause_or_stop(tracker: Tracker, action: Action) -> None:
    """A running job is asked, so that it saves. A waiting one is taken off the queue."""
    _require(tracker, action)
    while not end_if_waiting(tracker, action):
        ask(tracker, action)
        # It may have been requeued for another reason at the same moment.
        if tracker.status.state in FINAL:
            return


def _job_if_cancelled(tracker: Tracker) -> Backend | None:
    with tracker.lock:
        declared = tracker.history.declared_end
        is_cancelled = declared and declared.by_user and tracker.status.state is State.CANCELLED
        return backend_of(tracker.history) if is_cancelled else None


def _record_cancel(tracker: Tracker) -> Backend | None:
    """Return the job to remove. It is noted under the lock, because a resume may give the run another at any moment."""
    history = tracker.history
    try:
        tracker.folder.require_own()
        with history.changing() as record:
            if not refusal(history, tracker.status, Action.CANCEL):
                record(end_by_user(history, Action.CANCEL))
            return _job_if_cancelled(tracker)
    except OSError as error:
        try:
            tracker.folder.cancel_mark(history.submission.number).touch()  # which needs no space
            history.look_for_cancel_mark()
        except OSError:
            _cancel_without_the_folder(tracker, error)
    return _job_if_cancelled(tracker)


def _cancel_without_the_folder(tracker: Tracker, fault: OSError) -> None:
    backend = backend_of(tracker.history)
    if not backend.sends_sigterm_on_cancel:
        why = f"its folder cannot be used ({fault.strerror}). Cancelling its session ends it"
        raise _cannot(tracker, Action.CANCEL, why) from None
    backend.remove_job(Queues())
    with tracker.lock:
        end = end_by_user(tracker.history, Action.CANCEL)
        end.time = time.time()
        tracker.history.apply(end)

    def record_once_possible() -> None:
        with suppress(OSError):  # other processes then see only that the job has died
            patiently(lambda: tracker.folder.add_request(end), seconds=_LONGEST_WAIT_TO_RECORD_CANCEL)

    threading.Thread(target=record_once_possible, name="notebook-slurm cancel", daemon=True).start()


def cancel(tracker: Tracker) -> None:
    """End the run whatever else is going on: that needs neither the job, nor Slurm, nor room on the disk."""
    status = tracker.refresh()
    if status.cause is Cause.FOLDER_DELETED:
        backend_of(tracker.history).remove_job(Queues())
        return
    has_ended = refusal(tracker.history, status, Action.CANCEL)
    # The job is also removed if the run had been cancelled before, since Slurm may not have answered then.
    if backend := _job_if_cancelled(tracker) if has_ended else _record_cancel(tracker):
        _remove_job(tracker, backend)


def _replacement_once_attempt_is_over(tracker: Tracker) -> Replacement:
    """Wait for the last attempt to end. A cancelled job may still be saving, and two must never share a folder."""
    history, pause = tracker.history, TICK_SECONDS
    while True:
        with tracker.lock:
            _require(tracker, Action.RESUME)
            replacement = Replacement.of(history, is_resume=True)
            attempt, backend = history.attempt, backend_of(history)
            if attempt is None or attempt.ended:
                return replacement
        try:
            if not backend.may_be_at_work(attempt, Queues()):
                return replacement
        except (SlurmError, CannotSeeJob) as error:
            why = f"its last attempt may still be running, and that cannot be found out now ({error})"
            raise _cannot(tracker, Action.RESUME, why) from None
        time.sleep(pause)
        pause = min(pause * 1.5, 2)


def _record_of_inferred_end(tracker: Tracker) -> list[Event]:
    """Return the event that keeps, for the history, how the job before ended."""
    if (end := tracker.inferred_end) is None:
        return []
    status = end.status
    return [
        DeclaredEnd(end.submission, status.state, status.reason, False, status.traceback, status.cause, time=end.time)
    ]


def resume(tracker: Tracker, changes: Options) -> None:
    history = tracker.history
    with explaining_storage_faults(tracker, Action.RESUME):
        _require(tracker, Action.RESUME)
        options = placed(settings.with_changes(history.submission.options, changes))
        session = session_choice.for_resume(history, changes, options)
        submission = None
        while submission is None:  # someone else has acted on the run, so see whether it can still be resumed
            replacement, earlier = _replacement_once_attempt_is_over(tracker), _record_of_inferred_end(tracker)
            try:
                submission = jobs.submit(
                    history, options, replacement, session=session.history if session else None, earlier_events=earlier
                )
            except SessionHasEnded as error:
                if session:
                    session_choice.say_why_not(session, str(error))
                session = None
    tracker.refresh()
    watcher.watch(tracker)


def _once_slurm_answers(tracker: Tracker, action: Callable[[], Result]) -> Result:
    """Call `action` until it no longer fails for an outage. The run stays as it is meanwhile, and loses nothing."""
    give_up_at, has_said_so = time.monotonic() + PATIENCE_SECONDS, False
    while True:
        try:
            return action()
        except SlurmError as error:
            if not error.is_temporary or time.monotonic() >= give_up_at or not tracker.is_live:
                raise
        if not has_said_so:
            has_said_so = True
            _warn_in_cell(tracker, "Slurm is not answering; the requeue waits for it")
        time.sleep(_ASK_AGAIN_SECONDS)


def _move_waiting_run(tracker: Tracker, changes: Options) -> bool:
    """Give a waiting run a job with these changes. Return False if it has started meanwhile."""
    history = tracker.history
    with tracker.lock:
        state = tracker.refresh().state
        # They apply to the options as they are now, which another requeue may have changed meanwhile.
        options = placed(settings.with_changes(history.submission.options, changes))
        if state in FINAL or history.submission.options == options:
            return True
        replacement, old = Replacement.of(history, is_resume=False), backend_of(history)
    if state not in WAITING or jobs.submit(history, options, replacement) is None:
        return False
    _remove_job(tracker, old)
    return True


def requeue(tracker: Tracker, changes: Options) -> None:
    """Have a running attempt save and requeue. A waiting run is only given another job if the options change."""
    history, options = tracker.history, None
    with explaining_storage_faults(tracker, Action.REQUEUE):
        state = _require(tracker, Action.REQUEUE)
        if changes:
            options = placed(settings.with_changes(history.submission.options, changes))
            if options.get("local") != history.submission.options.get("local"):
                raise UsageError("To move a run between this machine and Slurm, pause it and resume(local=...).")
            _once_slurm_answers(tracker, partial(jobs.check, history, options))
        if state is State.RUNNING:
            ask(tracker, Action.REQUEUE, options=options)
        while options and not _once_slurm_answers(tracker, partial(_move_waiting_run, tracker, changes)):
            if tracker.refresh().state is State.RUNNING:
                options = placed(settings.with_changes(history.submission.options, changes))
                ask(tracker, Action.REQUEUE, options=options)
        with tracker.lock:
            status, replacement = tracker.refresh(), Replacement.of(history, is_resume=True)
        if (status.state, status.cause) == (State.PAUSED, Cause.REQUEUE_ASKED):  # its node may not submit
            jobs.submit(history, options or history.submission.options, replacement)
    tracker.refresh()
    watcher.watch(tracker)
