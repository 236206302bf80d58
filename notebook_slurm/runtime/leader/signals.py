"""The leader's side of the user's signals."""

import time
from contextlib import suppress
from dataclasses import dataclass, field

from notebook_slurm.backends.slurm import commands
from notebook_slurm.errors import SlurmError
from notebook_slurm.runtime.hub import Hub
from notebook_slurm.runtime.wire import Message
from notebook_slurm.runtime.worker.gates import Rounds


@dataclass
class Delivery:
    name: str
    unanswered: set[int]
    handlers: set[int] = field(default_factory=set)  # the ranks that have one
    running: set[int] = field(default_factory=set)
    returned_at: float | None = None

    def describe(self, ranks: int) -> str:
        if not self.handlers:
            return f"{self.name} sent; the work has no handler for it, so only job.received() sees it"
        whose = "" if ranks == 1 else f" on rank {', '.join(map(str, sorted(self.handlers)))}"
        return f"{self.name} sent to its handler{whose}"


class Signals:
    def __init__(self, hub: Hub, rounds: Rounds, is_on_slurm: bool) -> None:
        self._is_on_slurm = is_on_slurm
        self._hub = hub
        self._rounds = rounds
        self._deliveries: list[Delivery] = []

    def deliver_from_slurm(self, name: str, ranks: list[int] | None) -> Delivery:
        """A signal that the supervisors got. At some sites Slurm has sent it to the workers too."""
        has_arrived = False
        with suppress(SlurmError):
            has_arrived = self._is_on_slurm and commands.signals_reach_descendants()
        return self.deliver(name, ranks, has_arrived)

    def deliver(self, name: str, ranks: list[int] | None, has_arrived: bool = False) -> Delivery:
        """Run the handlers of these ranks, or of all, where they have one."""
        reached = {rank for rank in self._hub.members["worker"] if ranks is None or rank in ranks}
        self._hub.tell("worker", "deliver", ranks, id=len(self._deliveries), name=name, has_arrived=has_arrived)
        self._deliveries.append(Delivery(name, reached))
        return self._deliveries[-1]

    def announce(self, name: str) -> None:
        """Make `job.received` true, on every rank at the same call."""
        self._rounds.call(lambda _: {"gate": "received", "name": name})

    def hear(self, rank: int, message: Message) -> None:
        for delivery in self._deliveries if message["type"] == "left" else [self._deliveries[message["id"]]]:
            delivery.unanswered.discard(rank)
            delivery.running.discard(rank)
            if message.get("has_handler"):
                delivery.handlers.add(rank)
                delivery.running.add(rank)
            if not delivery.unanswered and not delivery.running:
                delivery.returned_at = delivery.returned_at or time.monotonic()
