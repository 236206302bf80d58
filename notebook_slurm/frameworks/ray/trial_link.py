"""A trial's connection to the sweep's driver, through which its Lightning fits are saved and resumed.

A resumed trial runs its function from the top. A fit that had ended is loaded instead of run, the one that was
interrupted goes on, and whatever the function reports before that point has been reported already.
"""

import queue
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from notebook_slurm.frameworks.lightning import takeover
from notebook_slurm.frameworks.ray.messages import Start
from notebook_slurm.frameworks.ray.saving import conversation
from notebook_slurm.frameworks.ray.saving.snapshots import SAVED_FITS_FOLDER, SavedFit, SavedTrial
from notebook_slurm.lifecycle.events import TrialModel
from notebook_slurm.lifecycle.messages import AfterSave, CheckpointDetails, SaveOrder
from notebook_slurm.lifecycle.states import Cause
from notebook_slurm.runtime import wire
from notebook_slurm.store.folder import whole_file


class TrialLink:
    """Stands in for the worker's link in a trial's fits, so that the sweep's driver orders their saves."""

    rank, world_size = 0, 1

    def __init__(self, start: Start) -> None:
        self.trial_id = start.context.trial_id
        self.checkpoint_folder = Path(start.context.trial_dir, SAVED_FITS_FOLDER)
        driver, hello = start.driver, conversation.TrialHello(self.trial_id)
        self._wire = wire.connect((driver.host, driver.port), driver.token, hello, conversation.ToTrial)
        messages = iter(self._wire)
        welcome: conversation.Welcome = next(messages)
        self.ordinal, self.attempt_number = welcome.ordinal, welcome.attempt
        if welcome.saved:
            self.state = welcome.saved
        else:
            self.state = SavedTrial([], start.iteration, memos={}, score={}, started_from=start.checkpoint)
        self._fits = self.state.fits
        self._fits_saved_earlier = len(self._fits)
        self.is_resumed = bool(self._fits)
        self._fit_index = -1  # of the fit that the function has come to
        self.resumes_from: Path | None = None
        self._orders: queue.SimpleQueue[SaveOrder] = queue.SimpleQueue()

        def listen() -> None:
            for message in messages:
                self._orders.put(message.order)

        threading.Thread(target=listen, daemon=True).start()

    @property
    def is_catching_up(self) -> bool:
        """Whether the function has yet to come back to the fit in which it was saved."""
        return self._fit_index + 1 < self._fits_saved_earlier

    def manage_fits(self) -> None:
        takeover.route_fits_through(self._fit)

    def _fit(self, trainer: Any, family: str, model: Any, *args: Any, **kwargs: Any) -> None:
        from notebook_slurm.frameworks.lightning import managed
        from notebook_slurm.frameworks.lightning.loggers import Loggers
        from notebook_slurm.frameworks.lightning.private import Internals

        self._wire.send(conversation.ModelSeen(TrialModel(type(model).__module__, type(model).__name__)))
        internals = Internals(trainer, family)
        if trainer.world_size > 1 or internals.is_only_a_search():
            Loggers(self, internals)  # it opens the versions that later fits write to
            trainer.fit(model, *args, **kwargs)
            return
        self._fit_index += 1
        saved = self._fits[self._fit_index] if self._fit_index < self._fits_saved_earlier else None
        self.is_resumed = saved is not None
        self.resumes_from = Path(saved.path) if saved else None
        if saved and saved.has_ended:
            managed.load_ended(self, internals, model, *args, **kwargs)
            return
        try:
            saver = managed.fit(self, internals, None, model, *args, **kwargs)
            if saver.after_save is AfterSave.EXIT:
                saver.close_loggers()
            else:
                saver.save_result(for_later_code=True)
        finally:
            self._wire.send(conversation.Fitting(False))
        if saver.after_save is AfterSave.EXIT:
            threading.Event().wait()  # until the job ends: returning would let the trial's function finish

    def announce_loop(self) -> None:
        self._wire.send(conversation.Fitting(True))

    def note(self, text: str) -> None:
        self._wire.send(conversation.TrialNote(f"trial {self.trial_id}: {text}"))

    def recall(self, key: str) -> Any:
        return self.state.memos.get(f"{self._fit_index} {key}")

    def remember(self, key: str, value: object) -> None:
        self.state.memos[f"{self._fit_index} {key}"] = value

    def expected_batch(self) -> str | None:
        return self._fits[self._fit_index].next_batch

    def record_next_batch(self, checkpoint: str, digest: str) -> None:
        if self._fit_index < len(self._fits) and self._fits[self._fit_index].path.endswith(checkpoint):
            self._fits[self._fit_index].next_batch = digest
            self._wire.send(conversation.FitsChanged(self._fits))

    def save_order(self) -> SaveOrder | None:
        return None if self._orders.empty() else self._orders.get()

    def save(
        self, order: SaveOrder, path: Path, write: Callable[[Path], object] | None, details: CheckpointDetails
    ) -> AfterSave:
        path, error = path.with_name(f"fit{self._fit_index}-{path.name}"), None
        try:
            path.parent.mkdir(exist_ok=True)
            with whole_file(path) as part:
                if write is not None:
                    write(part)
            # The one before stays, since the sweep's last checkpoint may name it.
            kept = {str(path), *(fit.path for fit in self._fits)}
            for old in path.parent.glob("*.ckpt"):
                if str(old) not in kept:
                    old.unlink()
            self._fits[self._fit_index :] = [SavedFit(str(path), has_ended=order.cause is Cause.RESULT)]
        except (OSError, RuntimeError) as failure:
            error = str(failure)
        self._wire.send(conversation.TrialSaved(self.state, error))
        return AfterSave.EXIT if order.is_last and not error else AfterSave.CONTINUE
