"""A trial's connection to the sweep's driver, through which its Lightning fits are saved and resumed.

A resumed trial runs its function from the top. A fit that had ended is loaded instead of run, the one that was
interrupted goes on, and whatever the function reports before that point has been reported already.
"""

import queue
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from notebook_slurm.frameworks.lightning import takeover
from notebook_slurm.runtime.wire import Wire
from notebook_slurm.runtime.worker.gates import Order
from notebook_slurm.store.folder import whole_file

FOLDER = "interrupted"


class TrialLine:
    rank, world_size = 0, 1

    def __init__(self, driver: tuple[str, int, str], context: dict[str, Any], iteration: int, checkpoint: str | None):
        self.trial_id = context["trial_id"]
        self.checkpoint_folder = Path(context["trial_dir"], FOLDER)
        self._wire = Wire(socket.create_connection(driver[:2]))
        self._wire.send("hello", token=driver[2], role="worker", rank=self.trial_id)
        messages = iter(self._wire)
        welcome = next(messages)
        self.ordinal: int = welcome["ordinal"]
        self.attempt_number: int = welcome["attempt"]
        saved = welcome["saved"] or {}
        self._fits: list[dict[str, Any]] = saved.get("fits", [])  # how each was last saved
        self._fits_to_pass = len(self._fits)
        self.is_resumed = bool(self._fits)
        self._index = -1
        self._memos: dict[str, Any] = saved.get("memos", {})
        self.iteration: int = saved.get("iteration", iteration)  # how many results it has reported
        self.score: dict[str, float] = saved.get("score", {})  # the sweep's metric, as last reported
        # What `tune.get_checkpoint()` gave the first time, so that the function takes the same way again.
        self.started_from: str | None = saved.get("started_from", checkpoint)
        self.resumes_from: Path | None = None
        self._orders: queue.SimpleQueue[Order] = queue.SimpleQueue()

        def listen() -> None:
            for order in messages:
                self._orders.put(order)

        threading.Thread(target=listen, daemon=True).start()

    @property
    def is_catching_up(self) -> bool:
        return self._index + 1 < self._fits_to_pass

    def manage_fits(self) -> None:
        takeover.route_fits_through(self._fit)

    def _fit(self, trainer: Any, family: str, model: Any, *args: Any, **kwargs: Any) -> None:
        from notebook_slurm.frameworks.lightning import managed
        from notebook_slurm.frameworks.lightning.loggers import Loggers
        from notebook_slurm.frameworks.lightning.private import Internals

        self._wire.send("model", module=type(model).__module__, name=type(model).__name__)
        internals = Internals(trainer, family)
        if trainer.world_size > 1 or internals.is_only_a_search():
            Loggers(self, internals)  # it opens the versions that later fits write to
            trainer.fit(model, *args, **kwargs)
            return
        self._index += 1
        saved = self._fits[self._index] if self._index < self._fits_to_pass else {}
        self.resumes_from, self.is_resumed = Path(saved["path"]) if saved else None, bool(saved)
        if saved.get("has_ended"):
            managed.load_ended(self, internals, model, *args, **kwargs)
            return
        try:
            conductor = managed.fit(self, internals, None, model, *args, **kwargs)
            conductor.close_loggers() if conductor.verdict == "exit" else conductor.save_result(for_later_code=True)
        finally:
            self._wire.send("looping", looping=False)
        if conductor.verdict == "exit":
            threading.Event().wait()  # until the job ends: returning would let the trial's function finish

    def announce_loop(self) -> None:
        self._wire.send("looping", looping=True)

    def note(self, text: str) -> None:
        self._wire.send("note", text=f"trial {self.trial_id}: {text}")

    def recall(self, key: str) -> Any:
        return self._memos.get(f"{self._index} {key}")

    def remember(self, key: str, value: object) -> None:
        self._memos[f"{self._index} {key}"] = value

    def expected_batch(self) -> str | None:
        return self._fits[self._index].get("next_batch")

    def record_next_batch(self, checkpoint: str, digest: str) -> None:
        if self._fits[self._index :] and self._fits[self._index]["path"].endswith(checkpoint):
            self._fits[self._index]["next_batch"] = digest
            self._wire.send("next_batch", fits=self._fits)

    def save_order(self) -> Order | None:
        return None if self._orders.empty() else self._orders.get()

    def save(self, order: Order, path: Path, write: Callable[[Path], object] | None, **about: Any) -> str:
        path, error = path.with_name(f"fit{self._index}-{path.name}"), None
        try:
            path.parent.mkdir(exist_ok=True)
            with whole_file(path) as part:
                if write is not None:
                    write(part)
            # The one before stays, since the sweep's last checkpoint may name it.
            kept = {str(path), *(each["path"] for each in self._fits)}
            for old in path.parent.glob("*.ckpt"):
                if str(old) not in kept:
                    old.unlink()
            self._fits[self._index :] = [{"path": str(path), "has_ended": order.get("cause") == "result"}]
        except (OSError, RuntimeError) as failure:
            error = str(failure)
        saved = {"fits": self._fits, "iteration": self.iteration, "memos": self._memos, "score": self.score}
        self._wire.send("saved", saved=saved | {"started_from": self.started_from}, error=error)
        return "exit" if order["waits"] and not error else "continue"
