"""Turns a LightningModule class or a Ray Train trainer into a function of a config."""

import copy
import dataclasses
import functools
import importlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray import tune

from notebook_slurm.frameworks.ray.work import SweepWork
from notebook_slurm.payload import trainers

CHECKPOINT_FILE = "checkpoint"


def function_of(work: SweepWork) -> Callable[[dict[str, Any]], Any]:
    by_form = {"module": _fit_module, "trainer": _fit_ray_trainer}
    return functools.partial(by_form[work["form"]], work) if work["form"] in by_form else work["trainable"]


def _reporter(lightning: Any) -> Any:
    class Reporter(lightning.callbacks.Checkpoint):  # type: ignore[misc]
        """Reports the metrics and a checkpoint after each validation.

        As a Checkpoint it is called after the model's own hooks, which may log. A validation that ends an epoch is
        reported with the epoch, so that its checkpoint starts the next.
        """

        is_due = False

        def report(self, trainer: Any) -> None:
            with tempfile.TemporaryDirectory() as folder:
                trainer.save_checkpoint(os.path.join(folder, CHECKPOINT_FILE), weights_only=False)
                metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
                tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))

        def on_validation_end(self, trainer: Any, _: object) -> None:
            self.is_due = trainer.is_last_batch and not trainer.sanity_checking
            if not self.is_due and not trainer.sanity_checking:
                self.report(trainer)

        def on_train_epoch_end(self, trainer: Any, _: object) -> None:
            if self.is_due or not trainer.enable_validation:
                self.is_due = False
                self.report(trainer)

    return Reporter()


def _give_own_folders(arguments: dict[str, Any], trial_id: str) -> None:
    """Give a trial's callbacks and loggers folders of their own, since all trials get the same ones."""
    from notebook_slurm.frameworks.lightning import private

    for callback in trainers.as_list(arguments.get("callbacks")):
        if getattr(callback, "dirpath", None):
            callback.dirpath = os.path.join(callback.dirpath, trial_id)
    for logger in trainers.as_list(arguments.get("logger")):
        if not private.has_version(logger):
            private.set_logger_version(logger, trial_id)


class _NewHyperparameters:
    """Keeps the values that PBT has changed, which the optimizer's state in the checkpoint would undo."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._numbers = {name: float(value) for name, value in config.items() if isinstance(value, int | float)}
        self._have_changed = False

    @staticmethod
    def _groups(trainer: Any) -> list[dict[str, Any]]:
        return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]

    def on_save_checkpoint(self, trainer: Any, model: object, checkpoint: dict[str, Any]) -> None:
        checkpoint["trial_config"] = self._numbers

    def on_load_checkpoint(self, trainer: Any, model: object, checkpoint: dict[str, Any]) -> None:
        self._have_changed = checkpoint.get("trial_config") != self._numbers

    def on_fit_start(self, trainer: Any, model: object) -> None:
        self._fresh = [dict(group) for group in self._groups(trainer)]
        self._base_rates = [getattr(each.scheduler, "base_lrs", None) for each in trainer.lr_scheduler_configs]

    def on_train_start(self, trainer: Any, model: object) -> None:
        if not self._have_changed:
            return
        for group, fresh in zip(self._groups(trainer), self._fresh, strict=True):
            # A schedule goes on from where it was, on the new scale.
            rate = group["lr"] * fresh["initial_lr"] / group["initial_lr"] if "initial_lr" in fresh else fresh["lr"]
            group.update(fresh, lr=rate, params=group["params"])
        for each, rates in zip(trainer.lr_scheduler_configs, self._base_rates, strict=True):
            if rates is not None:
                each.scheduler.base_lrs = rates

    def as_callback(self, lightning: Any) -> Any:
        return lightning.callbacks.LambdaCallback(
            **{name: getattr(self, name) for name in dir(self) if name.startswith("on_")}
        )


def _fit_module(work: SweepWork, config: dict[str, Any]) -> None:
    lightning = importlib.import_module(work["family"])
    quiet = dict.fromkeys(("enable_progress_bar", "enable_model_summary"), False)
    given = trainers.as_list(work["trainer"].get("callbacks"))
    _give_own_folders(work["trainer"], tune.get_context().get_trial_id())
    callbacks = [*given, _NewHyperparameters(config).as_callback(lightning), _reporter(lightning)]
    logger = lightning.loggers.CSVLogger(tune.get_context().get_trial_dir(), name="", version="logs")
    trainer = lightning.Trainer(
        **quiet | {"logger": logger} | work["trainer"] | {"callbacks": callbacks, "enable_checkpointing": True}
    )
    checkpoint = tune.get_checkpoint()
    path = str(Path(checkpoint.path, CHECKPOINT_FILE)) if checkpoint else None
    trainer.fit(trainers.build_model(work["trainable"], config), **work["data"], ckpt_path=path)


def _keeping_last_and_best(given: Any, work: SweepWork) -> Any:
    """Return a CheckpointConfig with a limit, unless the user's has one. Ray Train also keeps the last checkpoint."""
    if given.num_to_keep is not None:
        return given
    limited = copy.copy(given)
    limited.num_to_keep = 1
    if given.checkpoint_score_attribute is None and work["metric"]:
        limited.checkpoint_score_attribute, limited.checkpoint_score_order = work["metric"], work["mode"]
    return limited


def _fit_ray_trainer(work: SweepWork, config: dict[str, Any]) -> None:
    """Run the trainer in the trial's folder, where Ray Train finds its checkpoints after a requeue."""
    from ray.tune.integration.ray_train import TuneReportCallback

    trainer = work["trainable"]
    run_config = copy.copy(trainer.run_config)
    vars(run_config).pop("storage_context", None)
    run_config.storage_path, run_config.name = tune.get_context().get_trial_dir(), "train"
    run_config.callbacks = [*run_config.callbacks, TuneReportCallback()]
    run_config.checkpoint_config = _keeping_last_and_best(run_config.checkpoint_config, work)
    loop_config = config.get("train_loop_config", config)
    if loop_config or trainer.train_loop_config is not None:
        trainer.train_loop_config = (trainer.train_loop_config or {}) | loop_config
    trainer.run_config = run_config
    trainer.train_run_context = dataclasses.replace(
        trainer.train_run_context, run_config=run_config, train_loop_config=trainer.train_loop_config
    )
    trainer.fit()
