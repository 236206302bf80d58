"""Sees everything as it happens, and asserts what must always hold."""

from copy import copy

from notebook_slurm.lifecycle import starting
from notebook_slurm.lifecycle.events import Attempt, Checkpoint, DeclaredEnd, Submission, Withdrawn
from notebook_slurm.lifecycle.history import History
from notebook_slurm.lifecycle.states import RESUMABLE, TRANSITIONS, Action, Cause, Happening, Outcome, State
from notebook_slurm.lifecycle.status import Status, current_status, infer_end
from tests.support.simulation.conditions import Work


class Referee:
    def __init__(self, world, traits):
        self._world = world
        self._announced = {}  # every checkpoint, also those that have been dropped
        self._state_before = {}  # by submission
        self._has_work_finished = self._has_finished_before_cancel = False
        self._inferred_ends = {}
        self._state_by_journals = State.PENDING
        self.history = History(traits)
        self.status = Status(State.PENDING)
        self.actions_asked = set()
        self.rows_taken = set()

    def see(self, event):
        """Take in an event at the moment at which it is written."""
        history = self.history
        if isinstance(event, Attempt) and event.number > len(history.attempts):
            assert event.resumes == self._newest_announced(), "an attempt passed over the newest checkpoint"
        if isinstance(event, Checkpoint):
            self._announced.setdefault(event.name, event)
        if isinstance(event, Submission):
            self._state_before[event.number] = self.status.state
        history.apply(copy(event))
        self._check_change_of_state(event)

    def look(self):
        self._check_change_of_state()
        self._check_one_job_at_work()
        self._check_checkpoints()
        if self.status.state is State.COMPLETED:
            self._check_result()

    def _true_status(self):
        """Like a user's tracker, it holds on to an end that it has inferred, since Slurm soon forgets a job."""
        history, scheduler = self.history, self._world.scheduler
        number, phase = history.submission.number, (history.submission.number, len(history.attempts))
        job = scheduler.view_of(number)
        is_over = (job is None or job.has_ended) and not self._world.is_being_submitted(history.submission)
        if is_over and phase not in self._inferred_ends:
            self._inferred_ends[phase] = infer_end(history, job, scheduler.logged_cause(number), may_be_late=False)
        self._state_by_journals = current_status(history, job).state
        return current_status(history, job, self._inferred_ends.get(phase))

    def _check_change_of_state(self, event=None):
        before = self.status.state
        is_resume = isinstance(event, Submission) and event.continues is None and event.number > 1
        if is_resume:
            assert before in RESUMABLE, f"a run that was {before} was given a second job"
        elif isinstance(event, DeclaredEnd | Submission):
            before = self._state_by_journals  # its writer may not have heard yet that the job is over
        self.status = self._true_status()
        after = self.status.state
        if after is before or (isinstance(event, Withdrawn) and after is self._state_before[event.submission]):
            return
        if before is State.CANCELLED:
            was_too_late = after is State.COMPLETED and self._has_finished_before_cancel
            assert is_resume or was_too_late, f"a cancelled run became {after} without a resume"
        triggers = {Action.RESUME} if is_resume else self._possible_triggers()
        rows = [row for row in TRANSITIONS if before in row.sources and row.target is after and row.trigger in triggers]
        assert rows, f"no row of TRANSITIONS leads from {before} to {self.status}"
        self.rows_taken.update(rows)

    def _possible_triggers(self):
        match self.status.state, self.status.cause:
            case State.STOPPED | State.CANCELLED, Cause.STOP_ASKED:
                return {Action.STOP}
            case State.PAUSED, Cause.PAUSE_ASKED:
                return {Action.PAUSE}
            case _:
                return {*Happening, *self.actions_asked & {Action.CANCEL, Action.REQUEUE}}

    def _check_one_job_at_work(self):
        queue = self._world.scheduler.queue
        at_work = [job.id for job in queue if job.tasks and any(rank.is_at_work for rank in job.tasks.ranks)]
        assert len(at_work) <= 1, f"the jobs {at_work} are at work at once"

    def _newest_announced(self):
        return next((each.name for each in reversed(self._announced.values()) if each.resumable), None)

    def _check_checkpoints(self):
        history, files, plan = self.history, self._world.folder.files, self._world.plan
        for checkpoint in history.checkpoints.values():
            steps = [files.get(name) for name in checkpoint.files]
            parts = 1 if plan.work is Work.SWEEP else plan.ranks
            assert steps == [checkpoint.step] * parts, f"the checkpoint {checkpoint.name} is not whole"
        assert all(name in history.checkpoints for name, each in self._announced.items() if each.keep), (
            "a checkpoint that was to be kept is gone"
        )
        if self.status.state is not State.COMPLETED and (newest := self._newest_announced()):
            assert [each.name for each in starting.checkpoints_to_try(history)][:1] == [newest], (
                "the newest checkpoint is lost"
            )

    def _check_result(self):
        world = self._world
        assert self._has_work_finished, "it is completed, but the work never finished"
        if self.history.traits.must_leave_result:
            parts = range(world.plan.ranks if world.plan.work is Work.FIT else 1)
            steps = {world.folder.files.get(f"{self.history.result}/{rank}") for rank in parts}
            assert steps == {world.plan.steps}, "it is completed, but its result does not exist"

    def check_ending(self, ranks, ending):
        """Work that has finished is never thrown away. A script that was told to save may exit for that reason."""
        if all(rank.has_finished for rank in ranks):
            self._has_work_finished = True
            self._has_finished_before_cancel = self.status.state is not State.CANCELLED
            if not self._world.plan.work.has_save_signal:
                is_accounted_for = ending.outcome is Outcome.COMPLETED or ending.cause is Cause.RESULT_NOT_SAVED
                assert is_accounted_for, f"the work finished, but the attempt ended as {ending}"
