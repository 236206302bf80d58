"""Has the workers run the work's own signal handlers, and follows what becomes of that."""

from dataclasses import dataclass, field

from notebook_slurm.lifecycle.events import Answer
from notebook_slurm.lifecycle.leader.agreement import Agreement
from notebook_slurm.lifecycle.leader.interface import Context, PassOnSignal
from notebook_slurm.lifecycle.messages import Deliver, Delivered, DueOrder, Gate, Handled, Left

_SAME_SIGNAL_SECONDS = 1  # scancel --signal reaches every task, and counts once


@dataclass
class Delivery:
    name: str
    unanswered: set[int]
    handlers: set[int] = field(default_factory=set)  # the ranks that have one
    running: set[int] = field(default_factory=set)
    returned_at: float | None = None

    def describe(self, tasks: int) -> str:
        if not self.handlers:
            return f"{self.name} sent; the work has no handler for it, so only job.received() sees it"
        if tasks == 1:
            return f"{self.name} sent to its handler"
        return f"{self.name} sent to its handler on rank {', '.join(map(str, sorted(self.handlers)))}"


class Signals:
    def __init__(self, context: Context, agreement: Agreement) -> None:
        self._context = context
        self._agreement = agreement
        self._deliveries: list[Delivery] = []
        self._to_report: list[tuple[Delivery, str | None]] = []  # each with the request that it answers
        self._last_from_outside = -float("inf")

    def deliver(self, name: str, ranks: list[int] | None = None, is_from_scheduler: bool = False) -> Delivery:
        """Run the handlers of these ranks, or of all, where they have one."""
        message = Deliver(len(self._deliveries), name)
        if is_from_scheduler:
            self._context.do(PassOnSignal(message, ranks))
        else:
            self._context.tell_workers(message, ranks)
        reached = {rank for rank in self._context.workers if ranks is None or rank in ranks}
        self._deliveries.append(delivery := Delivery(name, reached))
        return delivery

    def send_for_user(self, request: str, name: str, rank: int | None) -> None:
        self._to_report.append((self.deliver(name, None if rank is None else [rank]), request))
        self._make_received(name)

    def pass_on_from_outside(self, name: str, rank: int) -> None:
        self._to_report.append((self.deliver(name, [rank], is_from_scheduler=True), None))
        if self._context.now - self._last_from_outside > _SAME_SIGNAL_SECONDS:
            self._last_from_outside = self._context.now
            self._make_received(name)

    def _make_received(self, name: str) -> None:
        """Make `job.received` true, on every rank at the same call."""
        self._agreement.reach(lambda passes: DueOrder(Gate.RECEIVED, passes[Gate.RECEIVED] + 1, signal=name))

    def hear(self, rank: int, message: Delivered | Handled | Left) -> None:
        for delivery in self._deliveries if isinstance(message, Left) else [self._deliveries[message.id]]:
            delivery.unanswered.discard(rank)
            delivery.running.discard(rank)
            if isinstance(message, Delivered) and message.has_handler:
                delivery.handlers.add(rank)
                delivery.running.add(rank)
            if not delivery.unanswered and not delivery.running and delivery.returned_at is None:
                delivery.returned_at = self._context.now

    def report(self) -> None:
        """Tell the user of each signal that all of its ranks have answered."""
        for delivery, request in self._to_report:
            if not delivery.unanswered:
                self._context.note(text := delivery.describe(self._context.setup.tasks))
                if request:
                    self._context.record(Answer(request, value=text))
        self._to_report = [each for each in self._to_report if each[0].unanswered]
