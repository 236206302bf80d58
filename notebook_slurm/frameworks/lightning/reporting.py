"""Sends every logged value, and the progress, to the run's metrics."""

import math
import time
from numbers import Real
from typing import Any

import torch

from notebook_slurm.frameworks.lightning.private import Internals
from notebook_slurm.runtime.task import cpus_of_task
from notebook_slurm.runtime.worker.link import Link
from notebook_slurm.store.metrics import frozen_number

_SECONDS_BETWEEN_LINES = 1


def _is_number(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1


class Reporter:
    def __init__(self, link: Link, internals: Internals, steps_before: int = 0) -> None:
        """A cell's fits count their steps on from one to the next."""
        self._steps_before = steps_before
        self._link = link
        self._internals = internals
        self._trainer = internals.trainer
        self._of_epoch: dict[str, torch.Tensor] = {}
        self._totals: dict[str, int | None] = {}
        self._epoch = -1
        self._printed = 0.0
        self._best = ""
        self._has_spoken_of_cpus = link.attempt_number > 1
        link.counts_steps = True
        if link.rank == 0:
            internals.on_values_logged(self._logged)
            internals.on_logger_called_directly(self._logged_directly)

    @property
    def _step(self) -> int:
        return self._steps_before + int(self._trainer.global_step)

    def _logged(self, values: dict[str, torch.Tensor], of_validation: bool) -> None:
        if of_validation:
            self._of_epoch.update(values)
        step = self._step + (not of_validation and self._internals.is_accumulating)
        self._link.metrics.add(step, {name: value.detach() for name, value in values.items() if _is_number(value)})

    def _logged_directly(self, values: dict[str, Any]) -> None:
        numbers = {
            name: frozen_number(value) for name, value in values.items() if isinstance(value, Real) or _is_number(value)
        }
        numbers.pop("hp_metric", None)  # TensorBoardLogger's placeholder
        self._link.metrics.add(self._step, numbers)

    def _count_totals(self) -> dict[str, int | None]:
        trainer = self._trainer
        epochs = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else None
        limits = [trainer.max_steps] if trainer.max_steps >= 0 else []
        batches = trainer.num_training_batches
        if epochs and math.isfinite(batches) and trainer.lightning_module.automatic_optimization:
            limits.append(epochs * math.ceil(batches / trainer.accumulate_grad_batches))
        return {"total_epochs": epochs, "total_steps": self._steps_before + min(limits) if limits else None}

    def progress(self) -> None:
        if self._link.rank != 0:
            return
        trainer = self._trainer
        if trainer.current_epoch != self._epoch:
            self._epoch, self._totals = trainer.current_epoch, self._count_totals()
            self.announce_best()
            self._say_if_cpus_are_short()
        self._link.step = self._step
        self._link.metrics.progress = {"step": self._link.step, "epoch": self._epoch + 1, **self._totals}

    def _say_if_cpus_are_short(self) -> None:
        workers = sum(getattr(loader, "num_workers", 0) for loader in self._internals.training_loaders)
        cpus = cpus_of_task(self._link.history.submission)
        if cpus and workers > cpus and not self._has_spoken_of_cpus:
            self._has_spoken_of_cpus = True
            self._link.note(
                f"each task has {cpus} CPU{'s' if cpus > 1 else ''} for training and {workers} loader workers;"
                f" requeue(cpus_per_task={workers + 1}) gives each its own"
            )

    def validated(self) -> None:
        has_bar = self._trainer.progress_bar_callback is not None
        if self._of_epoch and not has_bar and time.monotonic() - self._printed > _SECONDS_BETWEEN_LINES:
            self._printed = time.monotonic()
            values = ", ".join(
                f"{name} {float(value):.4g}" for name, value in self._of_epoch.items() if _is_number(value)
            )
            print(f"epoch {self._trainer.current_epoch + 1}, step {self._trainer.global_step:,}: {values}")
        self.announce_best()

    def announce_best(self) -> None:
        for callback in self._trainer.checkpoint_callbacks if self._link.rank == 0 else []:
            if getattr(callback, "monitor", None) and callback.best_model_path:
                if callback.best_model_path != self._best:
                    self._best = callback.best_model_path
                    self._link.remember("best", self._best)
                return
