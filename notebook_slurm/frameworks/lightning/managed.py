"""Runs one `Trainer.fit` so that it can be saved between any two steps, and resumed."""

import inspect
import os
import sys
import warnings
from typing import Any

from notebook_slurm.frameworks.lightning.loggers import Loggers
from notebook_slurm.frameworks.lightning.private import Internals
from notebook_slurm.frameworks.lightning.reporting import Reporter
from notebook_slurm.frameworks.lightning.save_channel import Line
from notebook_slurm.frameworks.lightning.saving import rank_states
from notebook_slurm.frameworks.lightning.saving.fit_saver import Conductor
from notebook_slurm.frameworks.lightning.saving.position import DataPosition
from notebook_slurm.frameworks.lightning.saving.snapshot import Snapshots
from notebook_slurm.payload.loading import untrusted
from notebook_slurm.resume import verify


def prepare_to_load(internals: Internals, path: Any) -> dict[str, bool]:
    """Return `Trainer.fit`'s arguments for loading this checkpoint: in full only if one of the user's runs wrote it."""
    if not path:
        return {}
    if untrusted.is_from_own_run(path) or untrusted.trusts_every_file():
        return {"weights_only": False} if "weights_only" in inspect.signature(internals.trainer.fit).parameters else {}
    # A plugin that reads a format of its own is left to do so.
    if os.path.isdir(path) or (internals.saves_one_plain_file() and (os.path.isfile(path) or "://" in str(path))):
        internals.read_checkpoints_with(lambda file: untrusted.load(file, lambda: vars(sys.modules["__main__"])))
    return {}


def _fit(line: Line, internals: Internals, *args: Any, **kwargs: Any) -> None:
    """The arguments are `Trainer.fit`'s. The line's own checkpoint, if it has one, wins over `ckpt_path`."""
    trainer = internals.trainer
    arguments = inspect.signature(trainer.fit).bind(*args, **kwargs).arguments
    path = arguments["ckpt_path"] = line.resumes_from or arguments.get("ckpt_path")
    internals.leave_signals_and_resuming_to_us(path)
    if line.resumes_from or arguments.get("weights_only") is None:  # the user's own word on their file stands
        arguments |= prepare_to_load(internals, path)
    if line.resumes_from:
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
        warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")
    try:
        trainer.fit(**arguments)
    finally:
        internals.release()


def fit(line: Line, internals: Internals, reporter: Reporter | None, *args: Any, **kwargs: Any) -> Conductor:
    conductor = Conductor(line, internals, Loggers(line, internals), reporter)
    _fit(line, internals, *args, **kwargs)
    return conductor


def load_ended(line: Line, internals: Internals, *args: Any, **kwargs: Any) -> None:
    """Leave the model and the Trainer as a fit that has ended left them."""
    states: list[bytes] = []
    snapshots: list[Snapshots] = []
    position = DataPosition(internals, is_resuming=True)
    Loggers(line, internals)
    internals.drop_learning_rate_finders()
    internals.on_checkpoint_read(lambda checkpoint: states.append(rank_states.of_rank(checkpoint, line.rank)))
    internals.before_fit_start(lambda: snapshots.append(Snapshots(internals, position, is_sharded=False)))
    device = internals.trainer.strategy.root_device
    internals.instead_of_training(lambda: snapshots[0].restore_end(verify.thaw(states[0], device)))
    _fit(line, internals, *args, **kwargs)
