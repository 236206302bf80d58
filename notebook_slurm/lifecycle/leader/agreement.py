"""How ranks come to act at the same call, with no collective and at no cost while nothing is asked.

Each worker counts its passes through a gate. The leader closes all gates and asks for the counts, which a thread
answers even while the rank is inside a step. An order is then due one pass after the highest count: no rank has been
there yet, and every rank will. runtime/worker/gates.py is the worker's side.
"""

from collections import Counter
from collections.abc import Callable, Mapping

from notebook_slurm.lifecycle.leader.interface import Context
from notebook_slurm.lifecycle.messages import CloseGates, DueOrder, Gate, OpenGates

# It is given the highest count of each gate, while all gates are closed.
Decision = Callable[[Counter[Gate]], DueOrder | None]


class Agreement:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._decisions: list[Decision] = []
        self._awaited: set[int] = set()
        self._highest: Counter[Gate] = Counter()

    def reach(self, decide: Decision) -> None:
        """Close the gates, and call `decide` once every worker has given its counts."""
        self._decisions.append(decide)
        if len(self._decisions) == 1:
            self._awaited = set(self._context.workers)
            self._context.tell_workers(CloseGates())
            self._decide_if_all_have_answered()

    def hear(self, rank: int, passes: Mapping[Gate, int]) -> None:
        """Take in a rank's counts. A worker that has left counts as having answered with none."""
        self._awaited.discard(rank)
        self._highest |= Counter(passes)
        self._decide_if_all_have_answered()

    def _decide_if_all_have_answered(self) -> None:
        if self._decisions and not self._awaited:
            decisions, self._decisions = self._decisions, []
            orders = [order for decide in decisions if (order := decide(self._highest))]
            self._context.tell_workers(OpenGates(orders))
