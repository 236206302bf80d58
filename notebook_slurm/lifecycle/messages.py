"""What the processes of an attempt say to each other. Each task's supervisor and worker talk to the leader alone."""

from enum import StrEnum

from msgspec import Struct

from notebook_slurm.lifecycle.events import Event, Request
from notebook_slurm.lifecycle.states import Cause


class Role(StrEnum):
    SUPERVISOR = "supervisor"
    WORKER = "worker"


class Message(Struct, tag=True):
    """Its class's name travels with it."""


class Hello(Message):
    """The first message on every connection."""

    role: Role
    rank: int
    host: str


class Left(Message):
    """The connection has closed. Nobody sends this; the listening side makes it up."""


# Saving


class Gate(StrEnum):
    """A kind of call in the work at which all ranks can act together."""

    STEP = "step"  # a point where the work could be saved
    RECEIVED = "received"  # a call of job.received


class SaveOrder(Struct, frozen=True):
    cause: Cause
    is_last: bool = False  # the ranks then wait to be told what comes after the save
    serial: int | None = None  # None if the work saves of its own accord
    loop: int = 0  # tells such saves apart
    parts: int | None = None  # how many ranks report a part, if not all of them


class DueOrder(Struct, frozen=True):
    """What every rank is to do at its `due`-th pass through a gate."""

    gate: Gate
    due: int
    save: SaveOrder | None = None
    signal: str | None = None


class CheckpointDetails(Struct, frozen=True):
    """What the work knows of a checkpoint. events.Checkpoint explains the fields."""

    step: int
    keep: bool = False
    resumable: bool = True
    loop: int = 0
    replaces: tuple[str, ...] = ()
    outdates: tuple[str, ...] = ()


class AfterSave(StrEnum):
    CONTINUE = "continue"
    EXIT = "exit"
    STOP = "stop"  # leave the loop, and let the work return its result


class LoopBegan(Message):
    """From here on the work passes points where it can be saved."""


class CloseGates(Message):
    pass


class GatesClosed(Message):
    passes: dict[Gate, int]


class OpenGates(Message):
    orders: list[DueOrder]


class PartSaved(Message):
    order: SaveOrder
    name: str
    files: dict[str, int]
    error: str | None
    details: CheckpointDetails


class GoOn(Message):
    """The answer to the parts of a last save."""

    how: AfterSave


# Signals


class Signal(StrEnum):
    """The signals that a supervisor passes on to the leader."""

    TERM = "TERM"
    INT = "INT"
    USR1 = "USR1"  # the user's own, from scancel --signal
    USR2 = "USR2"  # the warning that the time limit is near


class Signalled(Message):
    signal: Signal


class Deliver(Message):
    """Run the work's own handler for a signal."""

    id: int
    name: str
    has_arrived: bool = False  # the scheduler has sent it to the worker too, so only say whether there is a handler


class Delivered(Message):
    id: int
    has_handler: bool


class Handled(Message):
    id: int


# Ending


class Failure(Struct, frozen=True):
    reason: str
    traceback: str = ""
    cause: Cause = Cause.WORK_FAILED
    is_error: bool = False  # the work raised an error, as opposed to exiting or being killed


class WorkEnded(Message):
    """The worker's own word on how the work ended. With neither a failure nor an interruption, it has returned."""

    failure: Failure | None = None
    was_interrupted: bool = False
    handles_sigterm: bool = False
    has_used_a_gpu: bool = False

    @property
    def has_returned(self) -> bool:
        return self.failure is None and not self.was_interrupted


class WorkerExited(Message):
    """The supervisor's word. `failure` is what to make of it if the worker has said nothing."""

    code: int
    failure: Failure


class Kill(Message):
    pass


class Exit(Message):
    status: int


# Everything else


class Report(Message):
    """An event for the run's journal, which only the leader writes."""

    event: Event


class Share(Message):
    """A value for all workers, also those that join later."""

    key: str
    value: str


class Relay(Message):
    """Bytes from one worker for others, which the leader does not look into."""

    ranks: list[int] | None
    body: bytes


class Ask(Message):
    """A request that is the workload's to answer."""

    request: Request


class TakeStacks(Message):
    request: str


class Stacks(Message):
    request: str
    text: str


class Allocated(Message):
    """What the job has on one node."""

    cpus: int
    memory: int


class GpuUsage(Struct, frozen=True):
    """Sums over one node's GPUs."""

    busy: float
    memory_used: float
    memory: float
    in_use: int


class UsageSample(Message):
    """What one task uses."""

    cpus_busy: float
    memory_used: float
    gpus: GpuUsage | None
    has_gpu_driver_open: bool


ToLeader = (
    LoopBegan
    | GatesClosed
    | PartSaved
    | Signalled
    | Delivered
    | Handled
    | WorkEnded
    | WorkerExited
    | Report
    | Share
    | Relay
    | Stacks
    | Allocated
    | UsageSample
)
ToWorker = CloseGates | OpenGates | GoOn | Deliver | Share | Relay | Ask
ToSupervisor = TakeStacks | Kill | Exit
