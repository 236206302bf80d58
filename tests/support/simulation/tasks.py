"""The processes of one start of a job. It follows runtime/supervisor/opening.py and runtime/leader/main.py."""

import math
from collections import deque

from notebook_slurm.lifecycle import messages, starting
from notebook_slurm.lifecycle.controls import LEADERS_ACTIONS
from notebook_slurm.lifecycle.events import Attempt
from notebook_slurm.lifecycle.leader import interface
from notebook_slurm.lifecycle.leader.decisions import Leader
from notebook_slurm.lifecycle.messages import Role
from notebook_slurm.lifecycle.states import Cause
from tests.support.simulation.conclusion import Conclusion
from tests.support.simulation.conditions import Fault, patiently
from tests.support.simulation.ranks import Rank
from tests.support.simulation.scheduler import KILL_WAIT
from tests.support.simulation.storage import Journal, View

_SAVE_GRACE = 3
_QUESTION_SECONDS = 5  # after which a question to a controller that is away is given up


class Tasks:
    def __init__(self, world, job):
        self._world, self._job, self._restart = world, job, job.restarts
        self._history = View(world.folder, is_in_job=True)
        self._journal = Journal(self._history)
        self._stimuli = deque()
        self._pending_signals = []
        self._requests_read = 0
        self._processes = [world.spawn(self._run())]
        self.ranks = []
        self.status = None  # until they have exited

    def signal(self, signal):
        if not self.ranks:  # the signals are blocked until then
            self._pending_signals.append(signal)
        for rank in self.ranks:
            rank.send(messages.Signalled(signal), Role.SUPERVISOR)

    def kill(self):
        self._exit(137)

    def _exit(self, status):
        self.status = status if self.status is None else self.status
        for rank in self.ranks:
            rank.is_at_work = False
        for process in self._processes:
            self._world.stop(process)

    def _run(self):
        is_open = yield from patiently(self._record_attempt)
        if not is_open:
            self._exit(0)
            return
        attempt = self._history.attempts[-1]
        self.ranks = [Rank(self._world, attempt, number, self._stimuli) for number in range(self._world.plan.ranks)]
        self._processes += [self._world.spawn(rank.run()) for rank in self.ranks]
        for signal in self._pending_signals:
            self.signal(signal)
        ending = yield from self._lead(attempt)
        self._world.referee.check_ending(self.ranks, ending)
        self._exit((yield from Conclusion(self._world, self._job, self._journal, attempt).carry_out(ending)))

    def _record_attempt(self):
        history, job, token = self._history, self._job, f"{self._job.id}.{self._restart}"
        history.refresh()
        if history.attempt and history.attempt.token == token:
            return True
        if job.submission not in history.submissions or not starting.is_wanted(history, job.submission):
            return False
        if end := starting.giving_up(history):
            history.add_request(end)
            return False
        resumes = next(iter(starting.checkpoints_to_try(history)), None)
        attempt = Attempt(
            number=len(history.attempts) + 1,
            submission=job.submission,
            restart=self._restart,
            job_id=job.id,
            nodes="node0",
            address="",
            leader_port=0,
            torch_port=0,
            token=token,
            resumes=resumes.name if resumes else None,
            resumes_step=resumes.step if resumes else 0,
            actions=list(LEADERS_ACTIONS),
        )
        history.append(history.folder.events, attempt)
        history.refresh()
        return True

    # The leader's process

    def _lead(self, attempt):
        history, conditions = self._history, self._world.conditions
        setup = interface.Setup(
            attempt=attempt.number,
            tasks=len(self.ranks),
            traits=history.traits,
            can_save=history.can_save,
            checkpoints=tuple(history.checkpoints.values()),
            longest_save=history.longest_save,
            checkpoint_every=self._world.plan.checkpoint_every,
            save_signal=history.submission.save_signal,
            save_grace=_SAVE_GRACE,
        )
        leader = Leader(setup, conditions.now)
        while not leader.is_over:
            yield
            stimuli = [*self._poll(attempt), *self._stimuli, interface.Tick()]
            self._stimuli.clear()
            for stimulus in stimuli:
                for instruction in leader.handle(stimulus, conditions.now):
                    self._carry_out(instruction)
        return leader.ending()[0]

    def _poll(self, attempt):
        history = self._history
        self._journal.catch_up()
        yield from map(interface.Requested, list(history.requests.values())[self._requests_read :])
        self._requests_read = len(history.requests)
        if history.submission.number != attempt.submission:
            yield interface.Superseded()
        elif history.declared_end and history.declared_end.by_user:
            yield interface.EndedByUser()

    def _carry_out(self, instruction):
        match instruction:
            case interface.Record(event):
                self._journal.record(event)
            case interface.DeleteCheckpointFiles(files):
                self._journal.delete(files)
            case interface.Tell(_, message, ranks) | interface.PassOnSignal(message, ranks):
                for number in range(len(self.ranks)) if ranks is None else ranks:
                    self.ranks[number].inbox.append(message)
            case interface.FindCause(after_sigterm):
                self._processes.append(self._world.spawn(self._find_cause(after_sigterm)))
            case interface.FindDeadline() if not self._world.conditions.has(Fault.CONTROLLER_IS_AWAY):
                deadline, now = self._job.deadline, self._world.conditions.now
                found = (None, None) if deadline == math.inf else (deadline, deadline - now)
                self._stimuli.append(interface.DeadlineFound(*found))

    def _find_cause(self, after_sigterm):
        for _ in range(_QUESTION_SECONDS):
            if self._world.conditions.has(Fault.CONTROLLER_IS_AWAY):
                yield
        if self._job.is_in_grace_time and not self._world.conditions.has(Fault.CONTROLLER_IS_AWAY):
            cause = Cause.PREEMPTED
        else:
            cause = self._job.logged_cause if after_sigterm else Cause.TIME_LIMIT
        seconds_to_save = KILL_WAIT - 10 if after_sigterm and cause is Cause.TIME_LIMIT else None
        self._stimuli.append(interface.CauseFound(after_sigterm, cause, seconds_to_save))
