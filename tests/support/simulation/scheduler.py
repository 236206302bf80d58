"""Slurm, as far as a run can tell."""

import math
from dataclasses import dataclass

from notebook_slurm.errors import SlurmError
from notebook_slurm.lifecycle.messages import Signal
from notebook_slurm.lifecycle.states import Cause
from notebook_slurm.lifecycle.status import JobState, JobView
from tests.support.simulation.conditions import Fault, sleep

KILL_WAIT = 16
GRACE_TIME = 10
_QUEUE_SECONDS = 2
_LISTED_SECONDS = 10  # after its end
_LOST_REPLY_SECONDS = 6


@dataclass
class Job:
    id: str
    submission: int
    starts_at: float
    state: JobState = JobState.PENDING
    restarts: int = 0
    tasks: object = None  # while it has any processes
    deadline: float = math.inf
    grace_ends_at: float = math.inf
    kill_at: float = math.inf
    ended_at: float = math.inf
    next_state: JobState | None = None  # once it is no longer COMPLETING
    logged_cause: Cause | None = None

    @property
    def is_in_grace_time(self):
        return self.state is JobState.RUNNING and self.grace_ends_at < math.inf


class Scheduler:
    def __init__(self, conditions, site_requeues, start_tasks):
        self._conditions = conditions
        self._start_tasks = start_tasks
        self.site_requeues = site_requeues
        self.jobs = {}  # by submission

    @property
    def queue(self):
        return [job for job in self.jobs.values() if job.ended_at == math.inf]

    def view_of(self, submission):
        job = self.jobs.get(submission)
        if job is None or self._conditions.now > job.ended_at + _LISTED_SECONDS:
            return None
        return JobView(job.id, job.state, restarts=job.restarts)

    def logged_cause(self, submission):
        return self.jobs[submission].logged_cause if submission in self.jobs else None

    # Commands

    def require_controller(self):
        if self._conditions.has(Fault.CONTROLLER_IS_AWAY):
            raise SlurmError("Slurm is not answering", is_temporary=True)

    def squeue(self, submission):
        self.require_controller()
        return self.view_of(submission)

    def sbatch(self, submission):
        self.require_controller()
        if self._conditions.has(Fault.SBATCH_REFUSES):
            raise SlurmError("Slurm refused the job")
        job = self.jobs[submission] = Job(str(100 + submission), submission, self._conditions.now + _QUEUE_SECONDS)
        if self._conditions.has(Fault.SBATCH_REPLIES_ARE_LOST):
            yield from sleep(_LOST_REPLY_SECONDS)
            raise SlurmError("sbatch timed out", is_temporary=True)
        yield
        return job.id

    def scancel(self, submission):
        self.require_controller()
        if (job := self.jobs.get(submission)) in self.queue:
            self.end(job, JobState.CANCELLED, Cause.CANCELLED)

    def requeue(self, job):
        if self._conditions.has(Fault.SLURM_WILL_NOT_REQUEUE):
            raise SlurmError("Requested operation is presently disabled")
        self.end(job, JobState.PENDING, Cause.REQUEUED_FROM_OUTSIDE)

    # What it does by itself

    def end(self, job, next_state, cause):
        """Send SIGTERM, and SIGKILL after KillWait. With PENDING as its next state, the job is requeued."""
        job.next_state = next_state
        job.restarts += next_state is JobState.PENDING
        if job.state is JobState.RUNNING:
            job.state, job.logged_cause = JobState.COMPLETING, cause
            job.kill_at = self._conditions.now + KILL_WAIT
            job.tasks.signal(Signal.TERM)
        elif job.state is JobState.PENDING:
            self._release(job)

    def preempt(self, job):
        self.end(job, JobState.PENDING if self.site_requeues else JobState.PREEMPTED, Cause.PREEMPTED)

    def fail_node(self, job):
        self.end(job, JobState.PENDING if self.site_requeues else JobState.NODE_FAIL, Cause.NODE_FAILURE)

    def _release(self, job):
        now = self._conditions.now
        job.state = job.next_state or (JobState.FAILED if job.tasks.status else JobState.COMPLETED)
        job.tasks = job.next_state = None
        job.deadline = job.grace_ends_at = job.kill_at = math.inf
        if job.state is JobState.PENDING:
            job.starts_at = now + _QUEUE_SECONDS
        else:
            job.ended_at = now

    def advance(self):
        now = self._conditions.now
        for job in self.queue:
            if job.tasks and now >= job.kill_at:
                job.tasks.kill()
            if self._conditions.has(Fault.CONTROLLER_IS_AWAY):
                continue
            if job.tasks and job.tasks.status is not None:
                self._release(job)
            elif job.state is JobState.PENDING and now >= job.starts_at:
                job.state, job.logged_cause = JobState.RUNNING, None
                job.tasks = self._start_tasks(job)
            elif job.state is JobState.RUNNING and now >= job.deadline:
                self.end(job, JobState.TIMEOUT, Cause.TIME_LIMIT)
            elif job.state is JobState.RUNNING and now >= job.grace_ends_at:
                self.preempt(job)
