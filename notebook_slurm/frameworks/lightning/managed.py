"""Runs one `Trainer.fit` so that it can be saved between any two steps, and resumed."""

import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from notebook_slurm.frameworks.lightning.loggers import Loggers
from notebook_slurm.frameworks.lightning.private import Internals
from notebook_slurm.frameworks.lightning.reporting import Reporter
from notebook_slurm.frameworks.lightning.save_channel import SaveChannel
from notebook_slurm.frameworks.lightning.saving import rank_states
from notebook_slurm.frameworks.lightning.saving.fit_saver import FitSaver
from notebook_slurm.frameworks.lightning.saving.position import DataPosition
from notebook_slurm.frameworks.lightning.saving.snapshot import Snapshots
from notebook_slurm.payload.loading import untrusted
from notebook_slurm.resume import verify
from notebook_slurm.store.files.patience import SERVER_FAULTS, patiently


def prepare_to_load(internals: Internals, path: str | Path | None) -> dict[str, bool]:
    """Return `Trainer.fit`'s arguments for loading this checkpoint: in full only if one of the user's runs wrote it."""
    if not path:
        return {}
    if patiently(lambda: untrusted.is_trusted(path), only=SERVER_FAULTS):
        return {"weights_only": False} if "weights_only" in inspect.signature(internals.trainer.fit).parameters else {}
    # A plugin that reads a format of its own is left to do so.
    if os.path.isdir(path) or (internals.saves_one_plain_file() and (os.path.isfile(path) or "://" in str(path))):
        internals.read_checkpoints_with(lambda file: untrusted.load(file, lambda: vars(sys.modules["__main__"])))
    return {}


def _follow_moved_folder(callback: Any, state: dict[str, Any]) -> None:
    """Point a ModelCheckpoint's saved state to where its files are now. It forgets its best if its folder differs."""
    old, new = state.get("dirpath"), getattr(callback, "dirpath", None)
    if not old or not new or old == new:
        return

    def moved(path: str) -> str:
        return os.path.join(new, os.path.relpath(path, old)) if path else path

    best_models = {moved(path): score for path, score in state.get("best_k_models", {}).items()}
    if all(map(os.path.exists, best_models)):
        paths = state.keys() & {"best_model_path", "kth_best_model_path", "last_model_path"}
        state.update({key: moved(state[key]) for key in paths}, dirpath=new, best_k_models=best_models)


def _follow_moved_folders(trainer: Any, checkpoint: dict[str, Any]) -> None:
    for callback in trainer.checkpoint_callbacks:
        _follow_moved_folder(callback, checkpoint.get("callbacks", {}).get(callback.state_key, {}))


def _read_patiently(path: Path, read: Callable[[], None]) -> None:
    def read_or_find_fault() -> None:
        try:
            read()
        except FileNotFoundError:  # which Lightning also raises when the storage does not answer
            path.stat()
            read()

    patiently(read_or_find_fault, only=SERVER_FAULTS)


def _fit(channel: SaveChannel, internals: Internals, *args: Any, **kwargs: Any) -> None:
    """Call `Trainer.fit` with these arguments. The fit's own checkpoint, if it has one, wins over `ckpt_path`."""
    trainer = internals.trainer
    arguments = inspect.signature(trainer.fit).bind(*args, **kwargs).arguments
    path = arguments["ckpt_path"] = channel.resumes_from or arguments.get("ckpt_path")
    internals.leave_signals_and_resuming_to_us(path)
    if channel.resumes_from or arguments.get("weights_only") is None:  # the user's own word on their file stands
        arguments |= prepare_to_load(internals, path)
    if channel.resumes_from:
        internals.around_checkpoint_reading(functools.partial(_read_patiently, channel.resumes_from))
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
        warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")
    if channel.is_resumed:
        internals.on_checkpoint_read(lambda checkpoint: _follow_moved_folders(trainer, checkpoint))
    try:
        trainer.fit(**arguments)
    finally:
        internals.release()


def fit(channel: SaveChannel, internals: Internals, reporter: Reporter | None, *args: Any, **kwargs: Any) -> FitSaver:
    """Train until the fit ends or is interrupted, and return the object that saves it."""
    saver = FitSaver(channel, internals, Loggers(channel, internals), reporter)
    _fit(channel, internals, *args, **kwargs)
    return saver


def load_ended(channel: SaveChannel, internals: Internals, *args: Any, **kwargs: Any) -> None:
    """Leave the model and the Trainer as a fit that has ended left them."""
    states: list[bytes] = []
    snapshots: list[Snapshots] = []
    position = DataPosition(internals, is_resuming=True)
    Loggers(channel, internals)
    internals.drop_learning_rate_finders()
    internals.on_checkpoint_read(lambda checkpoint: states.append(rank_states.of_rank(checkpoint, channel.rank)))
    internals.before_fit_start(lambda: snapshots.append(Snapshots(internals, position, is_sharded=False)))
    device = internals.trainer.strategy.root_device
    internals.instead_of_training(lambda: snapshots[0].restore_end(verify.load(states[0], device)))
    _fit(channel, internals, *args, **kwargs)
