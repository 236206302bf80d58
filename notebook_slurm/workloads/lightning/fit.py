"""Builds the Trainer from its arguments, fits, and saves the result."""

import importlib
from contextlib import suppress
from typing import Any

import torch

from notebook_slurm.private.lightning import Internals
from notebook_slurm.runtime.link import Interrupted, Link
from notebook_slurm.shipping import recipe, results
from notebook_slurm.shipping.payload import Definition
from notebook_slurm.workloads.lightning import managed
from notebook_slurm.workloads.lightning.reporting import Reporter
from notebook_slurm.workloads.unpack import unpack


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
    arguments["plugins"] = [each for each in recipe.as_list(given.get("plugins")) if not isinstance(each, environment)]
    callbacks = recipe.as_list(given.get("callbacks"))
    # The panel shows the progress; a bar would only fill the log.
    arguments.setdefault(
        "enable_progress_bar", any(isinstance(each, lightning.callbacks.ProgressBar) for each in callbacks)
    )
    if link.resumes:
        arguments.setdefault("enable_model_summary", False)
    if submission.gpus and not torch.cuda.is_available() and link.rank == 0:
        link.note("the job has GPUs, but this build of torch sees none")
    return arguments


def _send_back_new_layers(link: Link, model: Any, shipped: set[str], definitions: list[Definition]) -> None:
    """`setup()` may make layers that the notebook's model lacks, and could not make without a Trainer."""
    new = {
        name: module
        for name, module in model.named_modules()
        if name not in shipped and name.rpartition(".")[0] in shipped
    }
    if new and link.recall("layers") is None:
        with suppress(Exception):  # training matters more; loading then names the layers that are missing
            results.dump(new, link.folder.layers, definitions)
            link.remember("layers", True)


def run(link: Link) -> None:
    loaded = unpack(link.folder)
    work = loaded.work
    family = work["family"]
    lightning = importlib.import_module(family)
    trainer = work["trainer_class"](**_arguments(link, work["trainer"], lightning))
    internals = Internals(trainer, family)
    reporter = Reporter(link, internals)
    if link.rank == 0 and internals.saves_one_plain_file():
        shipped = set(dict(work["model"].named_modules()))
        internals.after_train_start(lambda: _send_back_new_layers(link, work["model"], shipped, loaded.definitions))
    model = work.get("compiled", work["model"])
    conductor = managed.fit(link, internals, reporter, model, **work["data"], ckpt_path=link.options.get("ckpt_path"))
    if conductor.verdict != "exit":
        reporter.announce_best()
        name = conductor.save_result()
        link.flush()
        if link.rank == 0:
            link.remember("result", name)
    conductor.close_loggers()
    if conductor.verdict == "exit":
        raise Interrupted
