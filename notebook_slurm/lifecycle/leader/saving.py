"""The two ways to have the work saved: between two steps, or through the work's own signal handler."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, field

from notebook_slurm.lifecycle import retention
from notebook_slurm.lifecycle.events import Checkpoint, CheckpointDropped
from notebook_slurm.lifecycle.leader.agreement import Agreement
from notebook_slurm.lifecycle.leader.interface import Context, DeleteCheckpointFiles
from notebook_slurm.lifecycle.leader.signals import Delivery, Signals
from notebook_slurm.lifecycle.messages import DueOrder, Gate, PartSaved, SaveOrder
from notebook_slurm.lifecycle.states import Cause


@dataclass
class Save:
    cause: Cause
    began: float
    is_last: bool = False  # the attempt ends with it
    requests: list[str] = field(default_factory=list)  # the ids of the checkpoint requests that it answers
    is_done: bool = False
    was_needless: bool = False  # the work had not begun, so there was nothing to save
    error: str | None = None
    name: str | None = None
    step: int | None = None
    seconds: float = 0

    @property
    def has_succeeded(self) -> bool:
        return self.is_done and not self.error and not self.was_needless

    def describe(self, counts_steps: bool) -> str | None:
        """Return a line for the history, or None for a periodic save that went well."""
        when = f"{self.cause} at step {self.step:,}" if counts_steps and self.step is not None else str(self.cause)
        if self.error:
            return f"{when}: the save failed ({self.error}); the previous checkpoint stands"
        if self.was_needless:
            return f"{self.cause} before the first step, with nothing to save"
        if self.name is None:
            return f"{when}: its handler was given {self.seconds:.1f} s"
        return None if self.cause is Cause.PERIODIC else f"{when}: saved in {self.seconds:.1f} s"


class Saver(ABC):
    """A way to save. It makes one save at a time, and sets `current.is_done` when that is over."""

    current: Save | None = None
    has_made_work_exit = False  # some rank exited while `may_make_work_exit`

    @abstractmethod
    def begin(self, save: Save) -> None: ...

    @abstractmethod
    def advance(self) -> None:
        """See whether the current save is done."""

    @property
    @abstractmethod
    def may_make_work_exit(self) -> bool:
        """Whether work that exits now has saved and stopped, rather than finished or failed."""


class StepSaver(Saver):
    """Saves between two steps. It also announces the checkpoints that the work saves of its own accord."""

    def __init__(self, context: Context, agreement: Agreement) -> None:
        self._context = context
        self._agreement = agreement
        self._serial = 0
        self._parts: dict[SaveOrder, dict[int, PartSaved]] = {}
        self.checkpoints = {checkpoint.name: checkpoint for checkpoint in context.setup.checkpoints}
        self.longest_save = context.setup.longest_save
        self.last_error: str | None = None

    def begin(self, save: Save) -> None:
        self.current = save
        self._serial += 1
        order = SaveOrder(save.cause, save.is_last, self._serial)

        def decide(passes: Counter[Gate]) -> DueOrder | None:
            if len(self._context.workers) < self._context.setup.tasks:
                return None  # a worker has exited, so the others would wait for its part for ever
            if save.is_last and not passes[Gate.STEP]:
                save.is_done = save.was_needless = True
                return None
            return DueOrder(Gate.STEP, passes[Gate.STEP] + 1, save=order)

        self._agreement.reach(decide)

    def advance(self) -> None:
        """There is nothing to see, because a save here is done when its last part is heard."""

    @property
    def may_make_work_exit(self) -> bool:
        return False

    def hear(self, rank: int, part: PartSaved) -> None:
        """Take in one rank's part. A checkpoint counts only once every rank has reported its own."""
        order, context = part.order, self._context
        parts = self._parts.setdefault(order, {})
        parts[rank] = part
        if len(parts) < (order.parts or context.setup.tasks):
            return
        del self._parts[order]
        save = self.current if self.current and order.serial == self._serial else Save(order.cause, context.now)
        files = {name: size for rank in sorted(parts) for name, size in parts[rank].files.items()}
        save.is_done, save.step, save.seconds = True, parts[0].details.step, context.now - save.began
        save.error = next((part.error for part in parts.values() if part.error is not None), None)
        if save.error is None:
            save.name = parts[0].name
            self._announce(save, parts[0], files)
            return
        self.last_error = save.error
        context.do(DeleteCheckpointFiles(tuple(files)))
        if save is not self.current:
            context.note(f"the checkpoint of step {save.step:,} could not be saved: {save.error}")

    def _announce(self, save: Save, first: PartSaved, files: dict[str, int]) -> None:
        context, details = self._context, first.details
        checkpoint = self.checkpoints[first.name] = Checkpoint(
            name=first.name,
            attempt=context.setup.attempt,
            step=details.step,
            cause=save.cause,
            seconds=round(save.seconds, 3),
            files=files,
            keep=details.keep or bool(save.requests),
            resumable=details.resumable,
            loop=details.loop,
            replaces=list(details.replaces),
            outdates=list(details.outdates),
        )
        self.longest_save = max(self.longest_save, save.seconds)
        context.record(checkpoint)
        for surplus in retention.surplus(self.checkpoints.values()):
            del self.checkpoints[surplus.name]
            context.record(CheckpointDropped(surplus.name))
            context.do(DeleteCheckpointFiles(tuple(surplus.files)))


class SignalSaver(Saver):
    """Saves by sending the work its `save_signal`.

    A handler may save, or only set a flag. So once it has returned, the work still gets `save_grace`.
    """

    def __init__(self, context: Context, signals: Signals, signal_name: str) -> None:
        self._context = context
        self._signals = signals
        self._signal_name = signal_name
        self._deliveries: list[Delivery] = []

    def begin(self, save: Save) -> None:
        self.current = save
        self._deliveries.append(self._signals.deliver(self._signal_name))

    def _ranks_in_grace(self) -> set[int]:
        """Return the ranks whose handler is running, or has returned less than `save_grace` ago."""
        since = self._context.now - self._context.setup.save_grace
        recent = [each for each in self._deliveries if each.returned_at is None or each.returned_at > since]
        return {rank for delivery in recent for rank in delivery.handlers}

    @property
    def may_make_work_exit(self) -> bool:
        return bool(self._ranks_in_grace())

    def advance(self) -> None:
        # This is remembered, because the other ranks may take longer than the grace to follow.
        if self._ranks_in_grace() - self._context.workers:
            self.has_made_work_exit = True
        if (save := self.current) is None or (delivery := self._deliveries[-1]).unanswered:
            return
        if not delivery.handlers:
            save.is_done, save.was_needless = True, save.is_last
            if not save.is_last:
                save.error = f"the work has no handler for {self._signal_name} yet"
            return
        is_over = not self.may_make_work_exit if save.is_last else delivery.returned_at is not None
        if is_over or not self._context.workers:
            save.is_done, save.seconds = True, self._context.now - save.began
