"""A real leader, with the test in the place of its ranks, its backend and its clock."""

from notebook_slurm.lifecycle import messages
from notebook_slurm.lifecycle.events import Answer, Note, Request
from notebook_slurm.lifecycle.kinds import TRAITS, Kind
from notebook_slurm.lifecycle.leader import interface
from notebook_slurm.lifecycle.leader.decisions import Leader
from notebook_slurm.lifecycle.messages import CheckpointDetails, Failure, Gate, Role, Signal


class LedAttempt:
    def __init__(self, kind=Kind.FIT, tasks=1, attempt=1, absent=(), **setup):
        setup.setdefault("can_save", TRAITS[kind].always_saves or "save_signal" in setup)
        self.now = 0
        self.instructions = []
        self._attempt = attempt
        self._ranks = [rank for rank in range(tasks) if rank not in absent]
        self.leader = Leader(interface.Setup(attempt, tasks, TRAITS[kind], **setup), self.now)
        for role in Role:
            self.hear(messages.Hello(role, 0, "node"), role=role)

    # What happens

    def happen(self, *stimuli):
        for stimulus in (*stimuli, interface.Tick()):
            self.instructions += self.leader.handle(stimulus, self.now)

    def wait(self, seconds):
        self.now += seconds
        self.happen()

    def hear(self, message, ranks=None, role=Role.WORKER):
        self.happen(*(interface.Heard(role, rank, message) for rank in ranks or self._ranks))

    def ask(self, action, **details):
        """Make a request, whose id is the action's name."""
        self.happen(interface.Requested(Request(str(action), self._attempt, action, **details)))

    def signal(self, signal, cause=None, seconds_to_save=None):
        """Signal every task. With a cause, the backend answers the leader's question at once."""
        self.hear(messages.Signalled(signal), role=Role.SUPERVISOR)
        if cause:
            self.happen(interface.CauseFound(signal is Signal.TERM, cause, seconds_to_save))

    def count_steps(self, steps):
        self.hear(messages.GatesClosed({Gate.STEP: steps}))

    def report_parts(self, ranks=None, error=None):
        [order] = self.told(messages.OpenGates)[-1].orders
        name = f"step-{order.due}"
        for rank in ranks or self._ranks:
            part = messages.PartSaved(order.save, name, {f"{name}/{rank}": 1}, error, CheckpointDetails(order.due))
            self.hear(part, [rank])

    def save_at(self, step, error=None):
        self.count_steps(step - 1)
        self.report_parts(error=error)

    def run_handler(self, ranks=None, has_handler=True):
        delivery = self.told(messages.Deliver)[-1].id
        self.hear(messages.Delivered(delivery, has_handler), ranks)
        if has_handler:
            self.hear(messages.Handled(delivery), ranks)

    def exit(self, end=None, ranks=None, code=0):
        if end:
            self.hear(end, ranks)
        self.hear(messages.Left(), ranks)
        self.hear(messages.WorkerExited(code, Failure(f"it exited with status {code}")), ranks, Role.SUPERVISOR)

    # What the leader made of it

    def told(self, kind):
        sent = [each for each in self.instructions if isinstance(each, interface.Tell | interface.PassOnSignal)]
        return [each.message for each in sent if isinstance(each.message, kind)]

    def recorded(self, kind):
        events = [each.event for each in self.instructions if isinstance(each, interface.Record)]
        return [event for event in events if isinstance(event, kind)]

    @property
    def notes(self):
        return [note.text for note in self.recorded(Note)]

    @property
    def answers(self):
        return {answer.id: answer for answer in self.recorded(Answer)}

    @property
    def after_saves(self):
        return [message.how for message in self.told(messages.GoOn)]

    @property
    def ending(self):
        assert self.leader.is_over
        return self.leader.ending()[0]

    @property
    def outcome_and_cause(self):
        return self.ending.outcome, self.ending.cause
