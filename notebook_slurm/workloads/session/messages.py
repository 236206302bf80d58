"""What reaches a session's worker: from another node's, from a signal, or from its own warm process."""

from notebook_slurm.lifecycle.messages import Message


class StartRun(Message):
    """To each node that the run uses."""

    path: str
    submission: int
    tasks_per_node: int
    nodes: str  # their names, for the run's history


class RunStarted(Message):
    """To the first node: one node has started its tasks."""


class NodeIsFree(Message):
    """To the first node."""

    rank: int


class SignalRun(Message):
    number: int


class EndSession(Message):
    pass


BetweenNodes = StartRun | RunStarted | NodeIsFree | SignalRun | EndSession


class TasksStarted(Message):
    """From the warm process."""

    pids: list[int]


class Ready(Message):
    """From the warm process: it has imported the libraries, or the last run's processes are gone."""


class ImportStartsGpu(Message):
    """From the warm process, which then exits."""

    library: str


class WarmProcessDied(Message):
    pass


class Signalled(Message):
    number: int


class LookAtQueue(Message):
    pass
