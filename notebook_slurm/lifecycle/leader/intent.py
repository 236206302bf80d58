"""The leader's reason to end an attempt, and which reason counts when there are several."""

from dataclasses import dataclass

from notebook_slurm.lifecycle.events import Options, Request
from notebook_slurm.lifecycle.states import Action, Cause, Outcome

_PRECEDENCE = (Outcome.REQUEUING, Outcome.TERMINATED, Outcome.PAUSED, Outcome.STOPPED)  # the later in this list wins
_ASKED_FOR = {
    Action.REQUEUE: (Outcome.REQUEUING, Cause.REQUEUE_ASKED),
    Action.PAUSE: (Outcome.PAUSED, Cause.PAUSE_ASKED),
    Action.STOP: (Outcome.STOPPED, Cause.STOP_ASKED),
}


@dataclass(frozen=True)
class Intent:
    """The attempt is to end, once the work is saved."""

    outcome: Outcome
    cause: Cause
    options: Options | None = None  # for the next job
    is_users: bool = False

    @classmethod
    def of_request(cls, request: Request) -> "Intent":
        return cls(*_ASKED_FOR[request.action], request.options, is_users=True)

    def outranks(self, other: "Intent") -> bool:
        return _PRECEDENCE.index(self.outcome) > _PRECEDENCE.index(other.outcome)
