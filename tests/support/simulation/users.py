"""A kernel that watches the run and uses its controls. It follows client/controls.py and client/watching/tracker.py."""

from contextlib import suppress

from notebook_slurm.errors import SlurmError, UsageError
from notebook_slurm.lifecycle.controls import Replacement, end_by_user, refusal
from notebook_slurm.lifecycle.events import DeclaredEnd, Request
from notebook_slurm.lifecycle.states import FINAL, LIVE, WAITING, Action, Cause, State
from notebook_slurm.lifecycle.status import current_status, infer_end
from tests.support.simulation.conditions import Fault, sleep
from tests.support.simulation.storage import View
from tests.support.simulation.submitting import submit


class User:
    def __init__(self, world, seconds_between_queries):
        self._world = world
        self._seconds_between_queries = seconds_between_queries
        self._jobs = {}  # the scheduler's last word, by submission
        self._inferred_ends = {}  # by the submission and the number of attempts for which each holds
        self.history = View(world.folder, is_in_job=False)
        self.calls_under_way = 0

    # Watching

    @property
    def _phase(self):
        return self.history.submission.number, len(self.history.attempts)

    @property
    def status(self):
        job = self._jobs.get(self.history.submission.number)
        return current_status(self.history, job, self._inferred_ends.get(self._phase))

    def _refresh(self):
        with suppress(OSError):
            self.history.refresh()
        return self.status

    def watch(self):
        while True:
            yield from sleep(self._seconds_between_queries)
            with suppress(OSError, SlurmError):
                self._look_at_job()

    def _look_at_job(self):
        world, history = self._world, self.history
        history.refresh()
        number = history.submission.number
        if self.status.state in FINAL or number in world.submissions_under_way:
            return
        job = self._jobs[number] = world.scheduler.squeue(number)
        if job is None or job.has_ended:
            may_be_late = world.conditions.has(Fault.USERS_SEE_OLD_FILES)
            self._inferred_ends[self._phase] = infer_end(
                history, job, world.scheduler.logged_cause(number), may_be_late
            )

    # Controls

    def call(self, action, changes=None):
        """Use a control. The errors that it may raise are those that a user is shown."""
        self.calls_under_way += 1
        with suppress(UsageError, SlurmError, OSError):
            state = self._require(action)
            yield
            options = changes and self.history.submission.options | changes
            if action is Action.CANCEL:
                yield from self._cancel()
            elif action is Action.RESUME:
                yield from self._resume()
            elif action is Action.REQUEUE:
                yield from self._requeue(state, options)
            elif action is Action.CHECKPOINT:
                yield from self._ask(action)
            else:
                yield from self._pause_or_stop(action)
        self.calls_under_way -= 1

    def _require(self, action):
        status = self._refresh()
        if why := refusal(self.history, status, action):
            raise UsageError(why)
        return status.state

    def _ask(self, action, options=None):
        history = self.history
        self._require(action)
        if (attempt := history.attempt) is None:
            return
        request = f"request {len(history.folder.requests)}"
        history.add_request(Request(request, attempt.number, action, options))
        while request not in history.answers:
            yield
            state, submission = self._refresh().state, history.submission
            is_handing_over = submission.continues == attempt.submission and submission.job_id is None
            has_moved_on = history.attempt is not attempt or state is not State.RUNNING
            if state in FINAL or (has_moved_on and not is_handing_over):
                return
        if error := history.answers[request].error:
            raise UsageError(error)

    def _remove_job(self, submission):
        """A job that Slurm does not answer for is left to end by itself."""
        yield
        with suppress(SlurmError):
            self._world.scheduler.scancel(submission)

    def _pause_or_stop(self, action):
        history = self.history
        while True:
            history.refresh(is_locked=True)
            if (status := self.status).state is not State.RUNNING:
                break
            yield from self._ask(action)
            if self.status.state in FINAL:
                return
        if not refusal(history, status, action):
            history.record_under_lock(end_by_user(history, action))
            if status.state in LIVE:
                yield from self._remove_job(history.submission.number)

    def _cancel(self):
        history = self.history
        history.refresh(is_locked=True)
        if not refusal(history, self.status, Action.CANCEL):
            history.record_under_lock(end_by_user(history, Action.CANCEL))
            yield from self._remove_job(history.submission.number)

    def _replacement_once_attempt_is_over(self):
        history = self.history
        while True:
            self._require(Action.RESUME)
            replacement, attempt = Replacement.of(history, is_resume=True), history.attempt
            if attempt is None or attempt.ended:
                return replacement
            job = self._world.scheduler.squeue(attempt.submission)
            if job is None or job.has_ended or job.has_been_requeued_after(attempt):
                return replacement
            yield

    def _resume(self):
        history, submission = self.history, None
        while submission is None:
            replacement, earlier = (yield from self._replacement_once_attempt_is_over()), []
            if (end := self._inferred_ends.get(self._phase)) and current_status(history).state in LIVE:
                earlier = [DeclaredEnd(replacement.submission, end.state, end.reason, False, cause=end.cause)]
            yield
            submission = yield from submit(self._world, history, history.submission.options, replacement, earlier)

    def _move_waiting_run(self, options):
        history, state = self.history, self._refresh().state
        if state in FINAL or history.submission.options == options:
            return True
        replacement = Replacement.of(history, is_resume=False)
        yield
        if state not in WAITING or (yield from submit(self._world, history, options, replacement)) is None:
            return False
        yield from self._remove_job(replacement.submission)
        return True

    def _requeue(self, state, options):
        history = self.history
        if state is State.RUNNING:
            yield from self._ask(Action.REQUEUE, options)
        while options and not (yield from self._move_waiting_run(options)):
            if self._refresh().state is State.RUNNING:
                yield from self._ask(Action.REQUEUE, options)
        status, replacement = self._refresh(), Replacement.of(history, is_resume=True)
        if (status.state, status.cause) == (State.PAUSED, Cause.REQUEUE_ASKED):
            yield from submit(self._world, history, options or history.submission.options, replacement)
