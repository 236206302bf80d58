"""Sends every logged value, and the progress, to the run's metrics."""

import math
import time
from collections.abc import Iterator
from numbers import Real
from typing import Any

import torch

from notebook_slurm.private.lightning import Internals
from notebook_slurm.runtime.link import Link

_SECONDS_BETWEEN_LINES = 1


class Reporter:
    def __init__(self, link: Link, internals: Internals) -> None:
        self._link = link
        self._internals = internals
        self._trainer = internals.trainer
        self._seen: dict[str, torch.Tensor] = {}
        self._of_epoch: dict[str, torch.Tensor] = {}
        self._totals: dict[str, int | None] = {}
        self._epoch = -1
        self._printed = 0.0
        self._best = ""
        if link.rank == 0:
            internals.on_values_logged(self._logged)
            internals.on_logger_called_directly(self._logged_directly)

    def _logged(self, values: Iterator[tuple[str, torch.Tensor]]) -> None:
        # Lightning offers a value again and again until it is logged anew, as another tensor.
        fresh = {name: value for name, value in values if self._seen.get(name) is not value}
        if fresh:
            self._seen.update(fresh)
            if self._trainer.validating:
                self._of_epoch.update(fresh)
            step = self._trainer.global_step + (self._trainer.training and self._internals.is_accumulating)
            self._link.metrics.add(step, {name: value.detach() for name, value in fresh.items() if value.numel() == 1})

    def _logged_directly(self, values: dict[str, Any]) -> None:
        numbers = {
            name: float(value)
            for name, value in values.items()
            if isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.numel() == 1)
        }
        numbers.pop("hp_metric", None)  # TensorBoardLogger's placeholder
        self._link.metrics.add(self._trainer.global_step, numbers)

    def _count_totals(self) -> dict[str, int | None]:
        trainer = self._trainer
        epochs = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else None
        limits = [trainer.max_steps] if trainer.max_steps >= 0 else []
        batches = trainer.num_training_batches
        if epochs and math.isfinite(batches) and trainer.lightning_module.automatic_optimization:
            limits.append(epochs * math.ceil(batches / trainer.accumulate_grad_batches))
        return {"total_epochs": epochs, "total_steps": min(limits, default=None)}

    def progress(self) -> None:
        if self._link.rank != 0:
            return
        trainer = self._trainer
        if trainer.current_epoch != self._epoch:
            self._epoch, self._totals = trainer.current_epoch, self._count_totals()
            self.announce_best()
        self._link.step, self._link.counts_steps = trainer.global_step, True
        self._link.metrics.progress = {"step": self._link.step, "epoch": self._epoch + 1, **self._totals}

    def validated(self) -> None:
        if self._of_epoch and time.monotonic() - self._printed > _SECONDS_BETWEEN_LINES:
            self._printed = time.monotonic()
            values = ", ".join(
                f"{name} {float(value):.4g}" for name, value in self._of_epoch.items() if value.numel() == 1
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
