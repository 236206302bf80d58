"""What goes into the leader's decisions, and what comes out."""

from dataclasses import dataclass, field

from notebook_slurm.lifecycle.events import Checkpoint, Event, Note, Request
from notebook_slurm.lifecycle.kinds import Traits
from notebook_slurm.lifecycle.messages import Deliver, Hello, Left, Role, ToLeader, ToSupervisor, ToWorker
from notebook_slurm.lifecycle.states import Cause


@dataclass(frozen=True)
class Setup:
    """What is known as the attempt begins."""

    attempt: int
    tasks: int
    traits: Traits
    can_save: bool
    checkpoints: tuple[Checkpoint, ...] = ()
    longest_save: float = 0
    checkpoint_every: float = 0  # in seconds; 0 means never
    save_signal: str | None = None
    save_grace: float = 0
    sigterm_follows_cancel: bool = True


# Stimuli: what has happened


@dataclass(frozen=True)
class Heard:
    role: Role
    rank: int
    message: ToLeader | Hello | Left


@dataclass(frozen=True)
class Requested:
    request: Request


@dataclass(frozen=True)
class EndedByUser:
    """The user has cancelled the run."""


@dataclass(frozen=True)
class Superseded:
    """The run has been given another job by someone who took this one for dead."""


@dataclass(frozen=True)
class CauseFound:
    """The answer to FindCause. It always comes, with None if the cause could not be found out."""

    after_sigterm: bool
    cause: Cause | None
    seconds_to_save: float | None = None  # after which the leader must kill the ranks, to have time for its own part


@dataclass(frozen=True)
class DeadlineFound:
    """The answer to FindDeadline, if the scheduler gives one. None means that the job has no time limit."""

    deadline: float | None  # as a time of day, for the history
    seconds_left: float | None


@dataclass(frozen=True)
class Tick:
    """Time has passed."""


Stimulus = Heard | Requested | EndedByUser | Superseded | CauseFound | DeadlineFound | Tick


# Instructions: what to do, in order


@dataclass(frozen=True)
class Record:
    event: Event


@dataclass(frozen=True)
class DeleteCheckpointFiles:
    """To be done only once every event before it is in the journal, so that no announced checkpoint is missing."""

    files: tuple[str, ...]


@dataclass(frozen=True)
class Tell:
    role: Role
    message: ToWorker | ToSupervisor
    ranks: list[int] | None = None  # None means all


@dataclass(frozen=True)
class PassOnSignal:
    """Tell workers of a signal that their supervisors got. At some sites the scheduler has sent it to them too."""

    message: Deliver
    ranks: list[int] | None


@dataclass(frozen=True)
class FindCause:
    """Ask the backend why the job was sent SIGTERM, or otherwise the warning."""

    after_sigterm: bool


@dataclass(frozen=True)
class FindDeadline:
    """Ask the backend when the time limit ends the attempt."""


Instruction = Record | DeleteCheckpointFiles | Tell | PassOnSignal | FindCause | FindDeadline


@dataclass
class Context:
    """What the parts of the leader share while one stimulus is handled."""

    setup: Setup
    now: float  # in seconds, by any clock that does not jump
    workers: set[int] = field(default_factory=set)  # the ranks whose workers are connected
    instructions: list[Instruction] = field(default_factory=list)

    def do(self, instruction: Instruction) -> None:
        self.instructions.append(instruction)

    def record(self, event: Event) -> None:
        self.do(Record(event))

    def note(self, text: str) -> None:
        self.record(Note(text))

    def tell_workers(self, message: ToWorker, ranks: list[int] | None = None) -> None:
        self.do(Tell(Role.WORKER, message, ranks))

    def tell_supervisors(self, message: ToSupervisor) -> None:
        self.do(Tell(Role.SUPERVISOR, message))
