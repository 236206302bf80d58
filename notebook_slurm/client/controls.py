"""Asking a run to do something, and waiting for the outcome."""

import os
import time
from collections.abc import Callable
from typing import Any

from notebook_slurm.backends import jobs
from notebook_slurm.backends.choosing import placed
from notebook_slurm.client.watching.tracker import Tracker
from notebook_slurm.client.watching.watcher import TICK_SECONDS, watcher
from notebook_slurm.config import settings
from notebook_slurm.config.options import Options
from notebook_slurm.errors import UsageError
from notebook_slurm.store import states
from notebook_slurm.store.lines import Record
from notebook_slurm.store.states import Status

_STATE_AFTER = {"pause": "paused", "stop": "stopped", "cancel": "cancelled"}


def wait_until(tracker: Tracker, condition: Callable[[], object], timeout: float | None = None) -> bool:
    give_up = None if timeout is None else time.monotonic() + timeout
    watcher.watch(tracker)
    while True:
        with tracker.lock:
            tracker.refresh()
            if condition():
                return True
        if give_up is not None and time.monotonic() >= give_up:
            return False
        time.sleep(TICK_SECONDS / 2)


def _require(tracker: Tracker, action: str) -> str:
    tracker.folder.require_own()
    with tracker.lock:
        state = tracker.refresh().state
        if why := states.refusal(tracker.history, state, action):
            raise UsageError(f"Cannot {action} {tracker.folder.id}: {why}.")
        return state


def ask(tracker: Tracker, action: str, **fields: Any) -> Record | None:
    """Leave a request for the running attempt. Returns its answer, or None if the attempt ended first."""
    history, request = tracker.history, os.urandom(6).hex()
    with tracker.lock:
        _require(tracker, action)
        if (attempt := history.attempt) is None:
            return None
        tracker.folder.add_request("request", id=request, attempt=attempt.number, action=action, **fields)

    def is_over() -> bool:
        state = tracker.status.state
        # The job writes down its successor before it knows whether Slurm takes it.
        is_handing_over = history.submission.continues == attempt.submission and history.submission.job_id is None
        return state in states.FINAL or (not is_handing_over and (history.attempt is not attempt or state != "running"))

    wait_until(tracker, lambda: request in history.answers or is_over())
    answer = history.answers.get(request)
    if answer and answer.get("error"):
        raise UsageError(f"Cannot {action} {tracker.folder.id}: {answer['error']}.")
    return answer


def halt(tracker: Tracker, action: str) -> None:
    """Pause, stop or cancel. A running job is asked, so that it saves; a waiting one is taken off the queue."""
    state = _require(tracker, action)
    while state == "running" and action != "cancel":
        ask(tracker, action)
        # It may have been requeued for another reason at the same moment.
        if (state := tracker.status.state) in states.FINAL:
            return
    take_off(tracker, action)


def take_off(tracker: Tracker, action: str) -> None:
    """End the run without asking its job."""
    with tracker.folder.submitting():
        tracker.refresh()
        if tracker.is_live:
            jobs.require_reachable(tracker.history.submission)
        submission = tracker.history.submission
        tracker.settle(Status(_STATE_AFTER[action], f"{action} asked"), by_user=True)
        watcher.watch(tracker)
        jobs.cancel(tracker.folder, submission)


def _submit_again(tracker: Tracker, options: Options, continues: int | None) -> None:
    folder, history = tracker.folder, tracker.history
    jobs.submit(folder, history.spec, options, history.highest_submission + 1, folder.add_request, continues)
    tracker.refresh()
    watcher.watch(tracker)


def _await_end_of_job(tracker: Tracker) -> None:
    """A cancelled job may still be saving, and two jobs must never write to one folder."""
    history, pause = tracker.history, TICK_SECONDS
    while True:
        tracker.refresh()
        if history.attempt and history.attempt.ended and history.attempt.ended["outcome"] != "requeuing":
            return
        if history.submission.session and (history.attempt is None or history.attempt.ended):
            return
        if not jobs.is_active(tracker.folder, history.submission):
            return
        time.sleep(pause)
        pause = min(pause * 1.5, 2)


def resume(tracker: Tracker, changes: Options, takes_it: Callable[[Options], bool]) -> None:
    """`takes_it` offers the run to a session."""
    _require(tracker, "resume")
    with tracker.folder.submitting():
        options = placed(settings.changed(tracker.history.submission.options, changes))
        _await_end_of_job(tracker)
        _require(tracker, "resume")
        if takes_it(options):
            tracker.refresh()
            watcher.watch(tracker)
        else:
            _submit_again(tracker, options, continues=None)


def requeue(tracker: Tracker, changes: Options) -> None:
    state, history = _require(tracker, "requeue"), tracker.history
    options = None
    if changes:
        options = placed(settings.changed(history.submission.options, changes))
        if options.get("local") != history.submission.options.get("local"):
            raise UsageError("To move a run between this machine and Slurm, pause it and resume(local=...).")
        jobs.check(history, options)
    if state == "running":
        ask(tracker, "requeue", options=options)
    # Under the tracker's lock, or the watcher would take the old job's end for the run's.
    with tracker.folder.submitting(), tracker.lock:
        state, old, attempt = tracker.refresh().state, history.submission, history.attempt
        if state == "paused" and attempt and attempt.ended and attempt.ended["cause"] == "requeue asked":
            _submit_again(tracker, options or old.options, continues=None)  # its node was not allowed to
        elif options and options != old.options and state in states.LIVE:
            jobs.cancel(tracker.folder, old)
            _await_end_of_job(tracker)
            _submit_again(tracker, options, continues=old.number)
