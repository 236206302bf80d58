"""Everything that can be done to a run. Each has an `upon(world)`."""

from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto

from notebook_slurm.errors import SlurmError
from notebook_slurm.lifecycle.messages import Signal
from notebook_slurm.lifecycle.states import Action, Cause
from notebook_slurm.lifecycle.status import JobState
from tests.support.simulation.conditions import Fault
from tests.support.simulation.scheduler import GRACE_TIME

_WARNING_SECONDS = 12


@dataclass(frozen=True)
class Control:
    action: Action
    user: int = 0
    changes_options: bool = False  # for REQUEUE

    def upon(self, world):
        world.referee.actions_asked.add(self.action)
        changes = {"comment": f"changed at {world.conditions.now}"} if self.changes_options else None
        world.spawn(world.users[self.user].call(self.action, changes))


@dataclass(frozen=True)
class Outage:
    fault: Fault
    seconds: int

    def upon(self, world):
        world.conditions.begin(self.fault, self.seconds)


class Mishap(Enum):
    """What befalls the run's job. All but SCANCEL pass by a job that is not running."""

    TIME_LIMIT_NEARS = auto()
    TIME_LIMIT_WITHOUT_WARNING = auto()
    PREEMPTION = auto()
    GRACE_TIME_BY_SIGTERM = auto()
    GRACE_TIME_BY_USR2 = auto()
    REQUEUE_FROM_OUTSIDE = auto()
    SCANCEL = auto()
    STRAY_SIGTERM = auto()
    SIGKILL = auto()
    FIRST_NODE_IS_LOST = auto()
    LAST_NODE_IS_LOST = auto()
    WORKER_IS_KILLED = auto()
    WORK_RAISES = auto()

    def upon(self, world):
        number = world.referee.history.submission.number
        job = world.scheduler.jobs.get(number)
        if self is Mishap.SCANCEL:
            with suppress(SlurmError):
                world.scheduler.scancel(number)
        elif job and job.state is JobState.RUNNING and job.tasks.status is None:
            self._upon_running(job, world.scheduler, world.conditions.now)

    def _upon_running(self, job, scheduler, now):
        ranks = job.tasks.ranks
        match self:
            case Mishap.TIME_LIMIT_NEARS:
                job.deadline = min(job.deadline, now + _WARNING_SECONDS)
                job.tasks.signal(Signal.USR2)
            case Mishap.TIME_LIMIT_WITHOUT_WARNING:
                job.deadline = now
            case Mishap.PREEMPTION:
                scheduler.preempt(job)
            case Mishap.GRACE_TIME_BY_SIGTERM | Mishap.GRACE_TIME_BY_USR2:
                job.grace_ends_at = min(job.grace_ends_at, now + GRACE_TIME)
                job.tasks.signal(Signal.TERM if self is Mishap.GRACE_TIME_BY_SIGTERM else Signal.USR2)
            case Mishap.REQUEUE_FROM_OUTSIDE:
                scheduler.end(job, JobState.PENDING, Cause.REQUEUED_FROM_OUTSIDE)
            case Mishap.STRAY_SIGTERM:
                job.tasks.signal(Signal.TERM)
            case Mishap.SIGKILL:
                job.tasks.kill()
            case Mishap.LAST_NODE_IS_LOST if len(ranks) > 1:
                ranks[-1].vanish()
            case Mishap.FIRST_NODE_IS_LOST | Mishap.LAST_NODE_IS_LOST:
                job.tasks.kill()
                scheduler.fail_node(job)
            case Mishap.WORKER_IS_KILLED if ranks:
                ranks[-1].exit(-9)
            case Mishap.WORK_RAISES if ranks:
                ranks[0].will_raise = True
