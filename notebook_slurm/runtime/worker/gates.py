"""The worker's side of how ranks come to act at the same call. lifecycle/leader/agreement.py explains it."""

import threading
from collections import Counter

from notebook_slurm.lifecycle.messages import DueOrder, Gate


class Gates:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._are_closed = False
        self._passes: Counter[Gate] = Counter()
        self._orders: list[DueOrder] = []

    def close(self) -> dict[Gate, int]:
        """Hold the work at its next gate, and return how often it has passed each."""
        with self._changed:
            self._are_closed = True
            return dict(self._passes)

    def open(self, orders: list[DueOrder]) -> None:
        with self._changed:
            self._orders += orders
            self._are_closed = False
            self._changed.notify_all()

    def pass_through(self, gate: Gate) -> list[DueOrder]:
        """Count a pass, and return the orders that are due at it."""
        with self._changed:
            while self._are_closed:
                self._changed.wait()
            self._passes[gate] += 1
            if not self._orders:
                return []
            due = [order for order in self._orders if order.gate is gate and order.due == self._passes[gate]]
            for order in due:
                self._orders.remove(order)
            return due
