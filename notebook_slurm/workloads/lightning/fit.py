"""Builds the Trainer from its arguments, fits, and saves the result."""

import importlib
import inspect
import os
import warnings
from typing import Any

import torch

from notebook_slurm.private.lightning import Internals
from notebook_slurm.runtime.link import Interrupted, Link
from notebook_slurm.store import checkpoints
from notebook_slurm.workloads.lightning.conductor import Conductor
from notebook_slurm.workloads.lightning.loggers import Loggers
from notebook_slurm.workloads.lightning.reporting import Reporter
from notebook_slurm.workloads.unpack import unpack


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def _arguments(link: Link, given: dict[str, Any], lightning: Any) -> dict[str, Any]:
    submission = link.history.submission
    arguments = {"default_root_dir": link.folder.path} | {
        name: value for name, value in given.items() if value is not None
    }
    arguments |= {name: link.options[name] for name in ("max_epochs", "max_steps") if name in link.options}
    arguments |= {"num_nodes": submission.nodes, "devices": submission.tasks // submission.nodes}
    if isinstance(strategy := arguments.get("strategy"), str):  # the processes exist already
        for launcher in ("ddp_notebook", "ddp_fork", "ddp_spawn"):
            arguments["strategy"] = strategy = strategy.replace(launcher, "ddp")
    environment = importlib.import_module(f"{lightning.__name__}.plugins.environments").ClusterEnvironment
    arguments["plugins"] = [each for each in _as_list(given.get("plugins")) if not isinstance(each, environment)]
    callbacks = _as_list(given.get("callbacks"))
    # The panel shows the progress; a bar would only fill the log.
    arguments.setdefault(
        "enable_progress_bar", any(isinstance(each, lightning.callbacks.ProgressBar) for each in callbacks)
    )
    if link.resumes:
        arguments.setdefault("enable_model_summary", False)
    if submission.gpus and not torch.cuda.is_available() and link.rank == 0:
        link.note("the job has GPUs, but this build of torch sees none")
    return arguments


def run(link: Link) -> None:
    work = unpack(link.folder).work
    family = work["family"]
    lightning = importlib.import_module(family)
    trainer = work["trainer_class"](**_arguments(link, work["trainer"], lightning))
    internals = Internals(trainer, family)

    resumes = link.resumes
    path = str(checkpoints.location(link.folder, resumes)) if resumes else link.options.get("ckpt_path")
    internals.leave_signals_and_resuming_to_us(path)
    how_to_load: dict[str, Any] = {"ckpt_path": path}
    is_own = path and os.path.exists(path) and os.stat(path).st_uid == os.getuid()
    if is_own and "weights_only" in inspect.signature(trainer.fit).parameters:
        how_to_load["weights_only"] = False  # hyperparameters may be objects
    if resumes:
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
        warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")

    loggers = Loggers(link, internals, family)
    reporter = Reporter(link, internals)
    conductor = Conductor(link, internals, loggers, reporter)
    trainer.fit(work["model"], **work["data"], **how_to_load)
    if conductor.verdict != "exit":
        conductor.save_result()
    loggers.close(finished=conductor.verdict != "exit", left_early=conductor.verdict != "continue")
    if conductor.verdict == "exit":
        raise Interrupted
