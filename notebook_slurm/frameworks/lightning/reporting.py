"""Sends a fit's logged values and its progress to the run's metrics."""

import math
import time
import weakref
from collections.abc import Mapping
from numbers import Real
from typing import Any, SupportsFloat

import torch

from notebook_slurm.errors import UsageError
from notebook_slurm.frameworks.lightning.private import Internals
from notebook_slurm.lifecycle.events import BestCheckpoint
from notebook_slurm.runtime.task import cpus_of_task
from notebook_slurm.runtime.worker.link import Link
from notebook_slurm.store.metrics import ProgressReport, frozen_number

_SECONDS_BETWEEN_LINES = 1
_REFUSED_A_METRIC = "refused a metric"
# A memo can only be recalled by a later attempt, and a cell may run many fits in this one.
_links_that_refused: weakref.WeakSet[Link] = weakref.WeakSet()


def _is_number(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1


class Reporter:
    """Reports on one fit. Only rank 0's values and progress are recorded."""

    def __init__(self, link: Link, internals: Internals, steps_before: int = 0) -> None:
        """`steps_before` is how many steps a cell's earlier fits took, since each fit counts on from the last."""
        self._steps_before = steps_before
        self._link = link
        self._internals = internals
        self._trainer = internals.trainer
        self._validation_values: dict[str, torch.Tensor] = {}
        self._total_steps: int | None = None
        self._total_epochs: int | None = None
        self._epoch = -1
        self._last_print_time = 0.0
        self._best_path = ""
        self._has_noted_cpus = link.attempt_number > 1
        link.counts_steps = True
        if link.rank == 0:
            internals.on_values_logged(self._logged)
            internals.on_logger_called_directly(self._logged_directly)

    @property
    def _step(self) -> int:
        return self._steps_before + int(self._trainer.global_step)

    def _logged(self, values: dict[str, torch.Tensor], of_validation: bool) -> None:
        if of_validation:
            self._validation_values.update(values)
        step = self._step
        if not of_validation and self._internals.is_accumulating:
            step += 1  # this batch belongs to the optimizer step that is still to come
        self._add(step, {str(name): value.detach() for name, value in values.items() if _is_number(value)})

    def _logged_directly(self, values: dict[str, Any]) -> None:
        numbers = {
            str(name): frozen_number(value)
            for name, value in values.items()
            if isinstance(value, Real) or _is_number(value)
        }
        numbers.pop("hp_metric", None)  # TensorBoardLogger's placeholder
        self._add(self._step, numbers)

    def _add(self, step: int, values: Mapping[str, SupportsFloat]) -> None:
        """Record the values. A name past the limits is left out, as it is no reason to end the training."""
        try:
            self._link.metrics.add(step, values)
        except UsageError:
            for name, value in values.items():
                try:
                    self._link.metrics.add(step, {name: value})
                except UsageError as refusal:
                    self._note_once(refusal)

    def _note_once(self, refusal: UsageError) -> None:
        if self._link not in _links_that_refused and not self._link.recall(_REFUSED_A_METRIC):
            _links_that_refused.add(self._link)
            self._link.remember(_REFUSED_A_METRIC, True)
            self._link.note(f"training goes on, but some metrics are left out of run.metrics. {refusal}")

    def _count_totals(self) -> None:
        trainer = self._trainer
        epochs = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else None
        limits = [trainer.max_steps] if trainer.max_steps >= 0 else []
        batches = trainer.num_training_batches
        if epochs and math.isfinite(batches) and trainer.lightning_module.automatic_optimization:
            limits.append(epochs * math.ceil(batches / trainer.accumulate_grad_batches))
        self._total_epochs = epochs
        self._total_steps = self._steps_before + min(limits) if limits else None

    def progress(self) -> None:
        """Report the current step and epoch."""
        if self._link.rank != 0:
            return
        trainer = self._trainer
        if trainer.current_epoch != self._epoch:
            self._epoch = trainer.current_epoch
            self._count_totals()
            self.announce_best()
            self._say_if_cpus_are_short()
        self._link.step = self._step
        self._link.metrics.progress = ProgressReport(
            step=self._link.step, total_steps=self._total_steps, epoch=self._epoch + 1, total_epochs=self._total_epochs
        )

    def _say_if_cpus_are_short(self) -> None:
        workers = sum(getattr(loader, "num_workers", 0) for loader in self._internals.training_loaders)
        cpus = cpus_of_task(self._link.history.submission)
        if cpus and workers > cpus and not self._has_noted_cpus:
            self._has_noted_cpus = True
            self._link.note(
                f"each task has {cpus} CPU{'s' if cpus > 1 else ''} for training and {workers} loader workers;"
                f" requeue(cpus_per_task={workers + 1}) gives each its own"
            )

    def validated(self) -> None:
        """Print a line with the validation's values, unless a progress bar shows them."""
        has_bar = self._trainer.progress_bar_callback is not None
        if (
            self._validation_values
            and not has_bar
            and time.monotonic() - self._last_print_time > _SECONDS_BETWEEN_LINES
        ):
            self._last_print_time = time.monotonic()
            values = ", ".join(
                f"{name} {float(value):.4g}" for name, value in self._validation_values.items() if _is_number(value)
            )
            print(f"epoch {self._trainer.current_epoch + 1}, step {self._trainer.global_step:,}: {values}")
        self.announce_best()

    def announce_best(self) -> None:
        """Record the path of the best checkpoint, according to the first ModelCheckpoint that monitors a metric."""
        if self._link.rank != 0:
            return
        for callback in self._trainer.checkpoint_callbacks:
            if getattr(callback, "monitor", None) and callback.best_model_path:
                if callback.best_model_path != self._best_path:
                    self._best_path = callback.best_model_path
                    self._link.record(BestCheckpoint(str(self._best_path)))
                return
