"""What the leader knows of each rank, and which of their failures came first."""

import re
import time
from dataclasses import dataclass, field

from notebook_slurm.runtime.wire import Message

# What the other ranks see when one of them fails.
_ECHO = re.compile(r"DistNetworkError|DistBackendError|Connection (closed|reset)|Broken pipe|gloo|NCCL", re.I)


@dataclass
class Rank:
    host: str = ""
    joined: set[str] = field(default_factory=set)
    left: set[str] = field(default_factory=set)
    outcome: Message | None = None  # the worker's own word
    outcome_time: float = 0
    exit: Message | None = None  # its supervisor's
    killed: bool = False

    @property
    def gone(self) -> bool:
        return self.exit is not None and "worker" in self.left

    @property
    def lost(self) -> bool:
        return "supervisor" in self.left and self.exit is None


class Ranks:
    def __init__(self, count: int, may_just_exit: bool, names_rank: bool) -> None:
        self.each = [Rank() for _ in range(count)]
        self._may_just_exit = may_just_exit
        self._names_rank = names_rank and count > 1
        self._failures: list[tuple[int, Message]] = []
        self.failed_at: float | None = None

    def hear(self, role: str, number: int, message: Message) -> None:
        rank = self.each[number]
        match message["type"]:
            case "hello":
                rank.host = message["host"]
                rank.joined.add(role)
            case "left":
                rank.left.add(role)
            case "exited":
                rank.exit = message
            case "outcome":
                self._conclude(number, message)
        # Only when both wires are done is it certain that the worker said nothing.
        if rank.gone and rank.exit and rank.outcome is None and not rank.killed:
            fine = self._may_just_exit and rank.exit["code"] == 0
            self._conclude(number, {**rank.exit, "how": "returned" if fine else "died"})

    def _conclude(self, number: int, outcome: Message) -> None:
        self.each[number].outcome, self.each[number].outcome_time = outcome, time.monotonic()
        if outcome["how"] in ("failed", "died"):
            self._failures.append((number, outcome))
            self.failed_at = self.failed_at or time.monotonic()

    @property
    def all_joined(self) -> bool:
        return all(len(rank.joined) == 2 for rank in self.each)

    @property
    def all_returned(self) -> bool:
        return all(rank.outcome and rank.outcome["how"] == "returned" for rank in self.each)

    @property
    def may_have_handled_sigterm(self) -> bool:
        """One that exited without a word of its own may have done so in a handler."""
        return any(rank.outcome and rank.outcome.get("handles_sigterm", True) for rank in self.each)

    def first_failure(self) -> tuple[str, str] | None:
        """The cause and traceback of the failure that set off the others."""
        if not self._failures:
            return None
        number, failure = min(self._failures, key=lambda each: bool(_ECHO.search(each[1]["cause"])))
        who = f"rank {number} on {self.each[number].host}: " if self._names_rank else ""
        return who + failure["cause"], failure["traceback"]
