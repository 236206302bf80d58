"""Runs one `Trainer.fit` so that it can be saved between any two steps, and resumed."""

import inspect
import os
import warnings
from typing import Any

from notebook_slurm.private.lightning import Internals
from notebook_slurm.workloads.lightning.conductor import Conductor
from notebook_slurm.workloads.lightning.line import Line
from notebook_slurm.workloads.lightning.loggers import Loggers
from notebook_slurm.workloads.lightning.reporting import Reporter


def fit(line: Line, internals: Internals, reporter: Reporter | None, *args: Any, **kwargs: Any) -> Conductor:
    """The arguments are `Trainer.fit`'s. The line's own checkpoint, if it has one, wins over `ckpt_path`."""
    trainer = internals.trainer
    arguments = inspect.signature(trainer.fit).bind(*args, **kwargs).arguments
    path = arguments["ckpt_path"] = line.resumes_from or arguments.get("ckpt_path")
    internals.leave_signals_and_resuming_to_us(path)
    is_own = path and os.path.exists(path) and os.stat(path).st_uid == os.getuid()
    if is_own and "weights_only" in inspect.signature(trainer.fit).parameters:
        arguments["weights_only"] = False  # hyperparameters may be objects
    if line.resumes_from:
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
        warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")
    conductor = Conductor(line, internals, Loggers(line, internals), reporter)
    trainer.fit(**arguments)
    return conductor
