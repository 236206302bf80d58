"""How ranks come to act at the same call, with no collective and no cost while nothing is asked.

Each worker counts its passes through a gate. The leader closes all gates and asks for the counts, which a
thread answers even while the rank is inside a step. An order is then due one pass after the highest count:
no rank has been there yet, and every rank will.
"""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from notebook_slurm.runtime.hub import Hub

Order = dict[str, Any]  # "gate" names where it is due
Decision = Callable[[Counter[str]], Order | None]


class Gates:
    """The worker's side."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._closed = False
        self._passes: Counter[str] = Counter()
        self._orders: list[Order] = []

    def close(self) -> dict[str, int]:
        with self._changed:
            self._closed = True
            return dict(self._passes)

    def open(self, orders: list[Order]) -> None:
        with self._changed:
            self._orders += orders
            self._closed = False
            self._changed.notify_all()

    def pass_through(self, gate: str) -> list[Order]:
        with self._changed:
            while self._closed:
                self._changed.wait()
            self._passes[gate] += 1
            if not self._orders:
                return []
            due = [order for order in self._orders if (order["gate"], order["due"]) == (gate, self._passes[gate])]
            for order in due:
                self._orders.remove(order)
            return due


class Rounds:
    """The leader's side."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._decisions: list[Decision] = []
        self._awaited: set[int] = set()
        self._highest: Counter[str] = Counter()

    def call(self, decide: Decision) -> None:
        """`decide` gets the highest counts while all gates are closed."""
        self._decisions.append(decide)
        if len(self._decisions) == 1:
            self._awaited = set(self._hub.members["worker"])
            self._hub.tell("worker", "close")
            self.answered(None, {})

    def answered(self, rank: int | None, passes: dict[str, int]) -> None:
        self._awaited -= {rank}
        self._highest |= Counter(passes)
        if self._decisions and not self._awaited:
            decisions, self._decisions = self._decisions, []
            orders = [order for decide in decisions if (order := decide(self._highest))]
            due = [order | {"due": self._highest[order["gate"]] + 1} for order in orders]
            self._hub.tell("worker", "open", orders=due)
