"""Saves a sweep: asks the trials' Lightning fits to save themselves, waits for them, and writes a snapshot."""

import shutil
import socket
import threading
import time
from pathlib import Path

import msgspec

from notebook_slurm.config import values
from notebook_slurm.frameworks.ray import private
from notebook_slurm.frameworks.ray.messages import DriverAddress
from notebook_slurm.frameworks.ray.saving import conversation, snapshots
from notebook_slurm.frameworks.ray.saving.pruning import Pruner
from notebook_slurm.frameworks.ray.saving.resuming import capture_random_streams
from notebook_slurm.frameworks.ray.saving.snapshots import SAVED_FITS_FOLDER, Ledger, Snapshot
from notebook_slurm.lifecycle.messages import AfterSave, CheckpointDetails, Left, SaveOrder
from notebook_slurm.runtime.hub import Hub
from notebook_slurm.runtime.worker.link import Link


class Saver:
    """The driver's end of every `TrialLink`. A thread listens to the trials, and the driver calls the rest."""

    def __init__(self, link: Link, ledger: Ledger) -> None:
        self._link, self._ledger = link, ledger
        listener = socket.create_server((link.attempt.address if link.world_size == 1 else "", 0), backlog=1024)
        self.address = DriverAddress(link.attempt.address, listener.getsockname()[1], link.attempt.token)
        self._hub: Hub[conversation.ToDriver] = Hub(listener, link.attempt.token, conversation.ToDriver)
        self._is_model_known = link.history.trial_model is not None
        self._lock = threading.Lock()
        self._started_from: dict[str, str] = {}  # the checkpoint that each running trial was given
        self._fitting: set[str] = set()  # the trials that are in a fit, and so can save
        self._awaited: set[str] = set()  # the trials that were asked to save, and have not yet
        self._order: SaveOrder | None = None
        self._give_up_at = 0.0
        self._snapshots_written = 0
        threading.Thread(target=self._listen, name="trials", daemon=True).start()

    def begin(self, controller: private.Controller, metric: str | None, mode: str | None) -> None:
        self._controller = controller
        self._pruner = Pruner(controller, self._link.checkpoint_folder, metric, mode)

    def trial_started(self, trial: private.RayTrial, place: int) -> None:
        with self._lock:
            self._ledger.ordinals.setdefault(trial.trial_id, place)
            if trial.checkpoint:
                self._started_from[trial.trial_id] = trial.checkpoint.path

    def forget(self, trial_id: str) -> None:
        """Drop a trial's saved fits, because it has ended or will start again from a checkpoint."""
        with self._lock:
            self._ledger.saved.pop(trial_id, None)
            self._started_from.pop(trial_id, None)
        try:
            shutil.rmtree(self._link.folder.experiment / trial_id / SAVED_FITS_FOLDER)
        except FileNotFoundError:
            pass  # it never saved a fit
        except OSError as error:
            self._link.note(f"the saved fits of trial {trial_id} could not be deleted: {error}")

    def _listen(self) -> None:
        while True:
            for hello, message in self._hub.listen(60):
                if isinstance(hello, conversation.TrialHello):
                    with self._lock:
                        self._handle(hello.trial_id, message)

    def _tell(self, trial_ids: list[str], message: conversation.ToTrial) -> None:
        for wire, hello in list(self._hub.members.items()):
            if isinstance(hello, conversation.TrialHello) and hello.trial_id in trial_ids:
                wire.send(message)

    def _handle(self, trial_id: str, message: conversation.ToDriver | Left) -> None:
        ledger = self._ledger
        match message:
            case conversation.TrialHello():
                saved = ledger.saved.get(trial_id)
                self._tell(
                    [trial_id], conversation.Welcome(self._link.attempt_number, ledger.ordinals[trial_id], saved)
                )
            case conversation.Fitting(is_fitting=True):
                self._fitting.add(trial_id)
                if self._is_ending:
                    self._ask_to_save([trial_id])
            case conversation.Fitting() | Left():
                self._fitting.discard(trial_id)
                self._awaited.discard(trial_id)
            case conversation.TrialSaved(error=None):
                ledger.saved[trial_id] = message.saved
                if not self._is_ending:  # otherwise it is awaited until it has left its fit
                    self._awaited.discard(trial_id)
            case conversation.TrialSaved():
                self._link.note(f"trial {trial_id} could not be saved: {message.error}")
                self._awaited.discard(trial_id)
            case conversation.FitsChanged(fits) if trial_id in ledger.saved:
                ledger.saved[trial_id].fits = fits
            case conversation.ModelSeen(model) if not self._is_model_known:
                self._is_model_known = True
                self._link.record(model)
            case conversation.TrialNote(text):
                self._link.note(text)

    @property
    def _is_ending(self) -> bool:
        return bool(self._order and self._order.is_last)

    def _ask_to_save(self, trial_ids: list[str]) -> None:
        if self._order:
            self._awaited.update(trial_ids)
            self._tell(trial_ids, conversation.SaveNow(self._order))

    def advance(self) -> AfterSave:
        """Take a save that the leader has ordered one step further, and return what the sweep is to do next.

        This never waits for the trials. Tune must keep stepping meanwhile, since a trial may be waiting to report.
        """
        with self._lock:
            if self._order is None and (order := self._link.save_order()):
                self._order = order
                self._give_up_at = time.monotonic() + values.seconds(self._link.options["save_grace"])
                self._ask_to_save(list(self._fitting))
            if self._order is None:
                return AfterSave.CONTINUE
            is_busy = self._awaited or any(trial.is_saving for trial in self._controller.trials)
            if is_busy and time.monotonic() < self._give_up_at:
                return AfterSave.CONTINUE
            for trial_id in self._awaited:
                self._link.note(f"trial {trial_id} did not save within save_grace, so it goes back to its last save")
            order, self._order, self._awaited = self._order, None, set()
        return self.write_snapshot(order)

    def _checkpoints_in_use(self) -> list[str]:
        """Return the checkpoints that unfinished trials started from. A function may read its own at any time."""
        with self._lock:
            of_saved_fits = [saved.started_from for saved in self._ledger.saved.values() if saved.started_from]
            return [*self._started_from.values(), *of_saved_fits]

    def prune(self) -> None:
        self._pruner.prune(self._checkpoints_in_use())

    def write_snapshot(self, order: SaveOrder) -> AfterSave:
        """Save the sweep as it is now, and return what the sweep is to do next."""
        controller, link = self._controller, self._link

        def write(path: Path) -> None:
            self.prune()
            tune_files = {file.name: file.read_bytes() for file in controller.save_state()}
            self._ledger.checkpoints = self._pruner.keep_for_snapshot(self._checkpoints_in_use())
            snapshot = Snapshot(self._ledger, controller.capture_scheduler(), capture_random_streams(), tune_files)
            with self._lock:
                snapshot.write(path)

        self._snapshots_written += 1
        finished = sum(trial.is_finished() for trial in controller.trials)
        name = f"trials-{finished}-a{link.attempt_number}.{self._snapshots_written}{snapshots.SUFFIX}"
        return link.save(
            msgspec.structs.replace(order, parts=1), link.checkpoint_folder / name, write, CheckpointDetails(finished)
        )
