"""A sweep's checkpoints: Tune's snapshot, the scheduler, and where each Lightning trial has saved itself."""

import json
import pickle
import random
import shutil
import socket
import threading
import time
import zipfile
from pathlib import Path
from typing import Any

import numpy

from notebook_slurm.config import values
from notebook_slurm.frameworks.ray import private
from notebook_slurm.frameworks.ray.trial_link import FOLDER
from notebook_slurm.payload import kernel_state
from notebook_slurm.runtime.hub import Hub
from notebook_slurm.runtime.wire import Message
from notebook_slurm.runtime.worker.gates import Order
from notebook_slurm.runtime.worker.link import Link

_OURS, _SCHEDULER, _RANDOM = "trials.json", "scheduler.pickle", "random.pickle"


class Saving:
    def __init__(self, link: Link) -> None:
        self._link = link
        listener = socket.create_server((link.attempt.address if link.world_size == 1 else "", 0), backlog=1024)
        self.address = (link.attempt.address, listener.getsockname()[1], link.attempt.token)
        self._hub = Hub(listener, link.attempt.token)
        self._lock = threading.Lock()
        self.ordinals: dict[str, int] = {}
        self.stopped_early: list[str] = []
        self._saved: dict[str, dict[str, Any]] = {}  # by trial
        self.scheduler: bytes | None = None
        self._random: bytes | None = None
        self._looping: set[str] = set()
        self._awaited: set[str] = set()
        self._order: Order | None = None
        self._give_up = 0.0
        self._count = 0
        threading.Thread(target=self._listen, name="trials", daemon=True).start()

    def restore(self) -> bool:
        """Put Tune's files back as the checkpoint has them. Returns whether there is a sweep to resume."""
        experiment = self._link.folder.experiment
        if self._link.resumes_from is None:
            shutil.rmtree(experiment, ignore_errors=True)
            return False
        for newer in private.state_files_in(experiment):
            newer.unlink()
        with zipfile.ZipFile(self._link.resumes_from) as archive:
            archive.extractall(experiment, set(archive.namelist()) - {_OURS, _SCHEDULER, _RANDOM})
            ours, self.scheduler = json.loads(archive.read(_OURS)), archive.read(_SCHEDULER)
            self._random = archive.read(_RANDOM) if _RANDOM in archive.namelist() else None
        self.ordinals, self.stopped_early = ours["ordinals"], ours["stopped_early"]
        self._saved = {
            trial: saved
            for trial, saved in ours["saved"].items()
            if all(Path(fit["path"]).exists() for fit in saved["fits"])
        }
        return True

    def restore_random_streams(self) -> None:
        """Tune draws configs and PBT's changes from the global streams, which each attempt starts from the kernel's."""
        if self._random is None:  # format 2 did not save them, so they can only be made not to repeat
            kernel_state.branch(self._link.attempt_number)
            return
        of_python, of_numpy = pickle.loads(self._random)
        random.setstate(of_python)
        numpy.random.set_state(of_numpy)

    def forget(self, trial: str) -> None:
        """It has ended, or PBT has given it another trial's checkpoint."""
        with self._lock:
            self._saved.pop(trial, None)
        shutil.rmtree(self._link.folder.experiment / trial / FOLDER, ignore_errors=True)

    def _listen(self) -> None:
        while True:
            for _, trial, message in self._hub.listen(60):
                with self._lock:
                    self._hear(str(trial), message)

    def _hear(self, trial: Any, message: Message) -> None:
        match message["type"]:
            case "hello":
                welcome = {"ordinal": self.ordinals[trial], "saved": self._saved.get(trial)}
                self._hub.tell("worker", "welcome", [trial], attempt=self._link.attempt_number, **welcome)
            case "looping" if message["looping"]:
                self._looping.add(trial)
                if self._is_ending:
                    self._ask([trial])
            case "looping" | "left":
                self._looping.discard(trial)
                self._awaited.discard(trial)
            case "saved":
                if message["error"]:
                    self._link.note(f"trial {trial} could not be saved: {message['error']}")
                else:
                    self._saved[trial] = message["saved"]
                if message["error"] or not self._is_ending:
                    self._awaited.discard(trial)
            case "next_batch" if trial in self._saved:
                self._saved[trial]["fits"] = message["fits"]
            case "model" if self._link.recall("model") is None:
                self._link.history.memos["model"] = [message["module"], message["name"]]
                self._link.remember("model", [message["module"], message["name"]])
            case "note":
                self._link.note(message["text"])

    @property
    def _is_ending(self) -> bool:
        return bool(self._order and self._order["waits"])

    def _ask(self, trials: list[Any]) -> None:
        self._awaited.update(trials)
        self._hub.tell("worker", "save", trials, waits=self._is_ending)

    def advance(self, controller: private.Controller) -> str:
        """Between two of Tune's steps, which must go on meanwhile: a trial may be waiting to report."""
        with self._lock:
            if self._order is None and (order := self._link.save_order()):
                self._order = order
                self._give_up = time.monotonic() + values.seconds(self._link.options["save_grace"])
                self._ask(list(self._looping))
            if self._order is None:
                return "continue"
            is_busy = self._awaited or any(trial.is_saving for trial in controller.trials)
            if is_busy and time.monotonic() < self._give_up:
                return "continue"
            for trial in self._awaited:
                self._link.note(f"trial {trial} did not save within save_grace, so it goes back to its last save")
            order, self._order, self._awaited = self._order, None, set()
        controller.sync_results()
        return self.write(controller, order)

    def write(self, controller: private.Controller, order: Order) -> str:
        def archive_to(path: Path) -> None:
            with zipfile.ZipFile(path, "w") as archive, self._lock:
                ours = {"ordinals": self.ordinals, "stopped_early": self.stopped_early, "saved": self._saved}
                archive.writestr(_OURS, json.dumps(ours))
                archive.writestr(_SCHEDULER, controller.capture_scheduler())
                archive.writestr(_RANDOM, pickle.dumps((random.getstate(), numpy.random.get_state())))
                for file in controller.state_files():
                    archive.write(file, file.name)

        self._count += 1
        finished = sum(trial.is_finished() for trial in controller.trials)
        path = self._link.checkpoint_folder / f"trials-{finished}-a{self._link.attempt_number}.{self._count}.zip"
        return self._link.save(order | {"parts": 1}, path, archive_to, step=finished)
