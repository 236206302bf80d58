"""Tries a fit for `check`: one training batch, one validation batch and a checkpoint, on the CPU, in scratch."""

import importlib
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from notebook_slurm.errors import did_you_mean
from notebook_slurm.frameworks.lightning.managed import prepare_to_load
from notebook_slurm.frameworks.lightning.private import Internals
from notebook_slurm.payload import trainers

# These arguments of a Trainer concern the job's hardware, or would delay the first step, the validation or the end.
_LEFT_OUT = {"strategy", "plugins", "num_nodes", "sync_batchnorm", "profiler", "barebones", "fast_dev_run"}
_LEFT_OUT |= {"min_epochs", "min_steps", "val_check_interval", "check_val_every_n_epoch", "accumulate_grad_batches"}


def _silent_logger(lightning: ModuleType, scratch: Path) -> Any:
    class Silent(importlib.import_module(f"{lightning.__name__}.loggers.logger").DummyLogger):  # type: ignore[misc]
        root_dir = log_dir = save_dir = str(scratch)

    return Silent()


def _arguments(given: dict[str, Any], lightning: ModuleType, scratch: Path) -> dict[str, Any]:
    arguments = {name: value for name, value in given.items() if value is not None and name not in _LEFT_OUT}
    strategy, known = given.get("strategy"), ["auto", *lightning.strategies.StrategyRegistry.available_strategies()]
    if isinstance(strategy, str) and strategy not in known:
        raise ValueError(f"Lightning has no strategy {strategy}.{did_you_mean(strategy, known)}")
    slow = (lightning.callbacks.LearningRateFinder, lightning.callbacks.BatchSizeFinder)
    callbacks = [each for each in trainers.as_list(given.get("callbacks")) if not isinstance(each, slow)]
    if str(arguments.get("precision")).startswith("transformer-engine"):
        del arguments["precision"]
    return arguments | {
        "accelerator": "cpu",
        "devices": 1,
        "default_root_dir": scratch,
        "callbacks": callbacks,
        "logger": given.get("logger") is not False and _silent_logger(lightning, scratch),
        "num_sanity_val_steps": 0,
        "limit_val_batches": int(given.get("limit_val_batches") != 0),
    }


def run(work: dict[str, Any], options: dict[str, Any], scratch: Path) -> str:
    """Try the fit, and return a phrase that says what was tried."""
    lightning, model = importlib.import_module(work["family"]), work["model"]
    tried: dict[str, None] = {}  # an ordered set

    class StopAfterOneBatch(lightning.Callback):  # type: ignore[misc,name-defined]
        def setup(self, trainer: Any, *_: object, **__: object) -> None:
            for callback in trainer.callbacks:
                if getattr(callback, "dirpath", None):
                    callback.dirpath = str(scratch)

        def on_train_batch_end(self, trainer: Any, *_: object) -> None:
            # Unlike a limit on batches, this leaves schedules with the number of steps that they expect.
            trainer.should_stop = True
            tried["one batch"] = None

        def on_validation_batch_end(self, *_: object) -> None:
            tried["one validation batch"] = None

    limits = {name: options[name] for name in ("max_epochs", "max_steps") if name in options}
    arguments = _arguments(work["trainer"] | limits, lightning, scratch)
    arguments["callbacks"].insert(0, StopAfterOneBatch())
    trainer = work.get("trainer_class", lightning.Trainer)(**arguments)
    start = options.get("ckpt_path")
    how_to_load = prepare_to_load(Internals(trainer, work["family"]), start)
    trainer.fit(work.get("compiled", model), **work["data"], ckpt_path=start, **how_to_load)
    if "one batch" not in tried:
        raise ValueError("the fit ended without training on a batch; is its loader empty, or its limit reached?")

    trainer.save_checkpoint(path := scratch / "check.ckpt", weights_only=False)
    checkpoint = torch.load(path, weights_only=False)
    model.on_load_checkpoint(checkpoint)
    trainer.strategy.load_model_state_dict(checkpoint, strict=model.strict_loading)
    trainer.strategy.load_optimizer_state_dict(checkpoint)
    return f"{', '.join(tried)} and a checkpoint, on the CPU"
