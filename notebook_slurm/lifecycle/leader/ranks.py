"""What the leader knows of each rank, and which of their failures came first."""

import re
from dataclasses import dataclass, field

from msgspec.structs import replace

from notebook_slurm.lifecycle.leader.interface import Context, Heard
from notebook_slurm.lifecycle.messages import Failure, Hello, Left, Role, WorkEnded, WorkerExited

# What torch raises on the other ranks when one of them has failed.
_CAUSED_BY_ANOTHER_RANK = re.compile(
    r"DistNetworkError|DistBackendError|Connection (closed|reset)|Broken pipe|gloo|NCCL", re.IGNORECASE
)


@dataclass
class Rank:
    host: str = ""
    joined: set[Role] = field(default_factory=set)
    left: set[Role] = field(default_factory=set)
    end: WorkEnded | None = None
    exit: WorkerExited | None = None
    was_killed: bool = False  # on the leader's order

    @property
    def is_gone(self) -> bool:
        """Whether its worker has exited, and all that the worker said has been heard."""
        return self.exit is not None and Role.WORKER in self.left

    @property
    def is_lost(self) -> bool:
        """Whether its supervisor has vanished, as when its node dies."""
        return Role.SUPERVISOR in self.left and self.exit is None


class Ranks:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.each = [Rank() for _ in range(context.setup.tasks)]
        self._failures: list[tuple[int, Failure]] = []

    def hear(self, heard: Heard) -> None:
        rank = self.each[heard.rank]
        match heard.message:
            case Hello(host=host):
                rank.host = host
                rank.joined.add(heard.role)
            case Left():
                rank.left.add(heard.role)
            case WorkerExited() as exited:
                rank.exit = exited
            case WorkEnded() as end:
                self._end(heard.rank, end)
        if Role.WORKER in rank.joined - rank.left:
            self._context.workers.add(heard.rank)
        else:
            self._context.workers.discard(heard.rank)
        if rank.is_gone and rank.exit and rank.end is None and not rank.was_killed:
            has_returned = self._context.setup.traits.may_exit_by_itself and rank.exit.code == 0
            # It has exited without a word of its own, which it may have done in a signal handler.
            self._end(heard.rank, WorkEnded(None if has_returned else rank.exit.failure, handles_sigterm=True))

    def _end(self, number: int, end: WorkEnded) -> None:
        self.each[number].end = end
        if end.failure:
            self._failures.append((number, end.failure))

    @property
    def have_all_joined(self) -> bool:
        return all(rank.joined >= {Role.SUPERVISOR, Role.WORKER} for rank in self.each)

    @property
    def have_all_ended(self) -> bool:
        return all(rank.end for rank in self.each)

    @property
    def have_all_returned(self) -> bool:
        return all(rank.end and rank.end.has_returned for rank in self.each)

    @property
    def may_have_handled_sigterm(self) -> bool:
        return any(rank.end and rank.end.handles_sigterm for rank in self.each)

    def first_own_error(self) -> Failure | None:
        """Return the first error that a rank raised for a reason of its own, and not because another had exited."""
        errors = (failure for _, failure in self._failures if failure.is_error)
        return next((error for error in errors if not _CAUSED_BY_ANOTHER_RANK.search(error.reason)), None)

    def first_failure(self) -> Failure | None:
        """Return the failure that set off the others."""
        if not self._failures:
            return None
        number, failure = min(self._failures, key=lambda each: bool(_CAUSED_BY_ANOTHER_RANK.search(each[1].reason)))
        if len(self.each) > 1 and self._context.setup.traits.tasks_are_ranks:
            return replace(failure, reason=f"rank {number} on {self.each[number].host}: {failure.reason}")
        return failure
