"""Adapts a Trainer's arguments to the job that it is built in."""

import importlib
from types import ModuleType
from typing import Any

import torch

from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.payload import trainers
from notebook_slurm.runtime.worker.link import Link


def for_job(link: Link, given: dict[str, Any], lightning: ModuleType) -> dict[str, Any]:
    """Return the user's arguments with the job's nodes, devices and limits, and with defaults that suit a job."""
    submission = link.history.submission
    arguments = {"default_root_dir": link.folder.path} | {
        name: value for name, value in given.items() if value is not None
    }
    arguments |= {name: link.options[name] for name in ("max_epochs", "max_steps") if name in link.options}
    arguments |= {"num_nodes": submission.nodes, "devices": submission.tasks // submission.nodes}
    if isinstance(strategy := arguments.get("strategy"), str):  # the processes exist already
        for launcher in ("ddp_notebook", "ddp_fork", "ddp_spawn"):
            arguments["strategy"] = strategy = strategy.replace(launcher, "ddp")
    environments = importlib.import_module(f"{lightning.__name__}.plugins.environments")
    if submission.session or link.history.spec.kind is Kind.CELL:
        # The default logger names its folder after the job, which here has more than one fit.
        environments.SLURMEnvironment.job_id = staticmethod(lambda: None)
    environment = environments.ClusterEnvironment
    arguments["plugins"] = [
        each for each in trainers.as_list(given.get("plugins")) if not isinstance(each, environment)
    ]
    callbacks = trainers.as_list(given.get("callbacks"))
    # The panel shows the progress; a bar would only fill the log.
    arguments.setdefault(
        "enable_progress_bar", any(isinstance(each, lightning.callbacks.ProgressBar) for each in callbacks)
    )
    if link.resumes:
        arguments.setdefault("enable_model_summary", False)
    if submission.gpus and not torch.cuda.is_available() and link.rank == 0:
        link.note("the job has GPUs, but this build of torch sees none")
    return arguments
