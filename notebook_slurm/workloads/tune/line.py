"""A trial's connection to the sweep's driver, through which its Lightning fit is saved and resumed."""

import queue
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from notebook_slurm.runtime.agreement import Order
from notebook_slurm.runtime.wire import Wire
from notebook_slurm.shipping.recipe import FAMILIES, family_of
from notebook_slurm.store.folder import whole_file

KEPT = 2


class TrialLine:
    rank, world_size = 0, 1

    def __init__(self, driver: tuple[str, int, str], context: dict[str, Any], iteration: int) -> None:
        self.trial_id = context["trial_id"]
        self.checkpoint_folder = Path(context["trial_dir"], "interrupted")
        self._wire = Wire(socket.create_connection(driver[:2]))
        self._wire.send("hello", token=driver[2], role="worker", rank=self.trial_id)
        messages = iter(self._wire)
        welcome = next(messages)
        self.ordinal: int = welcome["ordinal"]
        self.attempt_number: int = welcome["attempt"]
        self._saved = welcome["saved"] or {}
        self.resumes_from = Path(self._saved["path"]) if self._saved else None
        self.iteration: int = self._saved.get("iteration", iteration)  # how many results it has reported
        self._memos: dict[str, Any] = self._saved.get("memos", {})
        self._orders: queue.SimpleQueue[Order] = queue.SimpleQueue()

        def listen() -> None:
            for message in messages:
                self._orders.put(message)

        threading.Thread(target=listen, daemon=True).start()

    def manage_first_fit(self) -> None:
        """A later one cannot be resumed without doing the first again, so it is left to Lightning."""
        originals = {name: sys.modules[name].Trainer.fit for name in FAMILIES if name in sys.modules}

        def fit(trainer: Any, model: Any, *args: Any, **kwargs: Any) -> None:
            for name, original in originals.items():
                sys.modules[name].Trainer.fit = original
            self._fit(trainer, model, *args, **kwargs)

        for name in originals:
            sys.modules[name].Trainer.fit = fit

    def _fit(self, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        from notebook_slurm.private.lightning import Internals
        from notebook_slurm.workloads.lightning import managed

        self._wire.send("model", module=type(model).__module__, name=type(model).__name__)
        if trainer.world_size > 1 or not (family := family_of(trainer, "Trainer")):
            trainer.fit(model, *args, **kwargs)
            return
        try:
            conductor = managed.fit(self, Internals(trainer, family.__name__), None, model, *args, **kwargs)
            if conductor.verdict == "exit":
                conductor.close_loggers()
        finally:
            self._wire.send("looping", looping=False)
        if conductor.verdict == "exit":
            threading.Event().wait()  # until the job ends: returning would let the trial's function finish

    def announce_loop(self) -> None:
        self._wire.send("looping", looping=True)

    def note(self, text: str) -> None:
        self._wire.send("note", text=f"trial {self.trial_id}: {text}")

    def recall(self, key: str) -> Any:
        return self._memos.get(key)

    def remember(self, key: str, value: object) -> None:
        self._memos[key] = value

    def expected_batch(self) -> str | None:
        return self._saved.get("next_batch")

    def record_next_batch(self, checkpoint: str, digest: str) -> None:
        self._wire.send("next_batch", name=checkpoint, digest=digest)

    def save_order(self) -> Order | None:
        return None if self._orders.empty() else self._orders.get()

    def save(self, order: Order, path: Path, write: Callable[[Path], object] | None, **about: Any) -> str:
        saved, error = {"path": str(path), "iteration": self.iteration, "memos": self._memos}, None
        try:
            path.parent.mkdir(exist_ok=True)
            if write is not None:
                with whole_file(path) as part:
                    write(part)
            for old in sorted(path.parent.glob("*.ckpt"), key=lambda each: each.stat().st_mtime)[:-KEPT]:
                old.unlink()
        except (OSError, RuntimeError) as failure:
            error = str(failure)
        self._wire.send("saved", saved=saved, error=error)
        return "exit" if order["waits"] and not error else "continue"
