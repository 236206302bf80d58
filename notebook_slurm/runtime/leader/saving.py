"""The leader's two ways to have the work saved: at a step boundary, or through the user's signal."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from notebook_slurm.config import values
from notebook_slurm.runtime.leader.journal import Journal
from notebook_slurm.runtime.leader.signals import Delivery, Signals
from notebook_slurm.runtime.wire import Message
from notebook_slurm.runtime.worker.gates import Order, Rounds
from notebook_slurm.store import checkpoints


@dataclass
class Save:
    cause: str
    ends: bool  # the attempt ends with it
    requests: list[str] = field(default_factory=list)  # the ids of checkpoint requests that it answers
    began: float = field(default_factory=time.monotonic)
    done: bool = False
    needless: bool = False  # the work had not begun, so there was nothing to save
    error: str | None = None
    name: str | None = None
    step: int | None = None
    seconds: float = 0


class Saver(ABC):
    """One save at a time; `current.done` tells the leader that it is over."""

    current: Save | None = None

    @abstractmethod
    def begin(self, save: Save) -> None: ...

    @abstractmethod
    def tick(self) -> None: ...


class StepSaver(Saver):
    def __init__(self, journal: Journal, rounds: Rounds) -> None:
        self._journal = journal
        self._rounds = rounds
        self._serial = 0
        self._parts: dict[str, dict[int, Message]] = {}

    def begin(self, save: Save) -> None:
        self.current = save
        self._serial += 1

        def decide(passes: Counter[str]) -> Order | None:
            if save.ends and not passes["step"]:
                save.done = save.needless = True
                return None
            return {"gate": "step", "waits": save.ends, "serial": self._serial, "cause": save.cause}

        self._rounds.call(decide)

    def tick(self) -> None:
        """Everything here happens when a worker reports."""

    def saved(self, rank: int, message: Message) -> None:
        """A checkpoint counts once every rank has reported its part."""
        history, order = self._journal.history, message["order"]
        parts = self._parts.setdefault(str(order), {})
        parts[rank] = message
        if len(parts) < order.get("parts", history.submission.tasks):
            return
        del self._parts[str(order)]
        ordered = self.current is not None and order.get("serial") == self._serial
        save = self.current if self.current and ordered else Save(order["cause"], ends=False)
        files = {name: size for rank in sorted(parts) for name, size in parts[rank]["files"].items()}
        about = parts[0]["about"]
        save.done, save.step = True, about["step"]
        save.seconds = time.monotonic() - save.began
        save.error = next((part["error"] for part in parts.values() if part["error"]), None)
        if save.error:
            checkpoints.delete(history.folder, files)
            if not ordered:
                self._journal.note(f"the checkpoint of step {save.step:,} could not be saved: {save.error}")
            return
        save.name = parts[0]["name"]
        about["keep"] = about.get("keep") or bool(save.requests)
        self._journal(
            "checkpoint",
            name=save.name,
            attempt=history.attempts[-1].number,
            cause=save.cause,
            seconds=round(save.seconds, 3),
            files=files,
            **about,
        )
        for checkpoint in checkpoints.surplus(history.checkpoints.values()):
            self._journal("dropped", checkpoint=checkpoint.name)
            checkpoints.delete(history.folder, checkpoint.files)


class SignalSaver(Saver):
    """A handler may save, or only set a flag. So once it has returned, the work still gets `save_grace`."""

    def __init__(self, journal: Journal, signals: Signals, anyone_running: Callable[[], bool]) -> None:
        options = journal.history.submission.options
        self.signal_name: str = options["save_signal"]
        self._grace = values.seconds(options["save_grace"])
        self._signals = signals
        self._anyone_running = anyone_running
        self._delivery: Delivery | None = None

    def begin(self, save: Save) -> None:
        self.current = save
        self._delivery = self._signals.deliver(self.signal_name, ranks=None)

    @property
    def may_be_saving(self) -> bool:
        """If so, a script that exits now has saved and stopped, rather than finished."""
        delivery = self._delivery
        if delivery is None or not delivery.handlers:
            return False
        return delivery.returned_at is None or time.monotonic() - delivery.returned_at < self._grace

    def tick(self) -> None:
        save, delivery = self.current, self._delivery
        if save is None or delivery is None or delivery.unanswered:
            return
        if not delivery.handlers:
            save.done, save.needless = True, save.ends
            save.error = None if save.ends else f"the work has no handler for {self.signal_name} yet"
        elif not self._anyone_running() or (not self.may_be_saving if save.ends else delivery.returned_at):
            save.done, save.seconds = True, time.monotonic() - save.began
