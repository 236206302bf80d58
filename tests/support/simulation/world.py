"""Puts the parts together, and lets time pass."""

from random import Random

from notebook_slurm.lifecycle.kinds import TRAITS
from notebook_slurm.lifecycle.states import FINAL
from notebook_slurm.lifecycle.status import recorded_end
from tests.support.simulation.conditions import Conditions
from tests.support.simulation.referee import Referee
from tests.support.simulation.scheduler import Scheduler
from tests.support.simulation.storage import Folder, View
from tests.support.simulation.submitting import submit
from tests.support.simulation.tasks import Tasks
from tests.support.simulation.users import User

_LONGEST_UNREST = 600


class World:
    """A run that has just been submitted, with two users who watch it."""

    def __init__(self, plan):
        traits = TRAITS[plan.work.kind]
        self.plan = plan
        self.conditions = Conditions()
        self.referee = Referee(self, traits)
        self.folder = Folder(self.conditions, traits, on_write=self.referee.see)
        self.scheduler = Scheduler(self.conditions, plan.site_requeues, lambda job: Tasks(self, job))
        self.users = [User(self, seconds_between_queries=2), User(self, seconds_between_queries=7)]
        self.submissions_under_way = set()
        self._random = Random(plan.seed)
        self._processes = []

        options = {"max_requeues": plan.max_requeues, "save_signal": "USR1" if plan.work.has_save_signal else None}
        for _ in submit(self, self.users[0].history, options):
            pass
        for user in self.users:
            user.history.refresh()
            self.spawn(user.watch())

    def spawn(self, process):
        self._processes.append(process)
        return process

    def stop(self, process):
        if process in self._processes:
            self._processes.remove(process)
            if not process.gi_running:
                process.close()

    def is_being_submitted(self, submission):
        return submission.number in self.submissions_under_way or submission.time == self.conditions.now

    def pass_time(self, seconds):
        for _ in range(seconds):
            self.conditions.now += 1
            self.scheduler.advance()
            self.referee.look()
            for process in self._random.sample(self._processes, len(self._processes)):
                if next(process, StopIteration) is StopIteration:
                    self.stop(process)
            self.referee.look()

    def _unrest(self):
        """Return what has not come to rest yet, or None."""
        state = self.referee.status.state
        if not self.conditions.are_calm:
            return "a fault lasts"
        if state not in FINAL:
            return f"the run is {state}"
        if self.scheduler.queue:
            return "a job is in the queue"
        if any(user.calls_under_way for user in self.users):
            return "a control has not returned"
        # An end that nobody recorded is inferred, and a user who looks after Slurm has forgotten the job may differ.
        seen = {user.status.state for user in self.users}
        if not seen <= ({state} if recorded_end(self.referee.history) else FINAL):
            return f"the run is {state}, but its users see {seen}"
        return None

    def come_to_rest(self):
        """Let time pass until nothing more happens, and return the run's status."""
        for _ in range(_LONGEST_UNREST):
            self.pass_time(1)
            if self._unrest() is None:
                break
        assert self._unrest() is None, self._unrest()
        newcomer = View(self.folder, is_in_job=False)
        newcomer.read()
        for name in ("submission", "attempts", "declared_end", "checkpoints"):
            assert getattr(newcomer, name) == getattr(self.referee.history, name), f"a later reader differs on {name}"
        return self.referee.status
