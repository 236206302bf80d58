"""What each node of a sweep does: start Ray, serve trials, and on the first node drive Tune."""

import importlib
import os
import re
import signal
import socket
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, cast

from notebook_slurm.config import values
from notebook_slurm.config.options import Options
from notebook_slurm.frameworks.ray import environment
from notebook_slurm.frameworks.ray.work import SweepWork
from notebook_slurm.payload.packing import Payload
from notebook_slurm.payload.trainers import FAMILIES, build_model
from notebook_slurm.runtime import gpus
from notebook_slurm.runtime.worker.failures import ExplainedFailure
from notebook_slurm.runtime.worker.link import SHIELDED, Link
from notebook_slurm.store.folder import RunFolder

if TYPE_CHECKING:
    import torch

    from notebook_slurm.frameworks.ray.node import Daemons

_CHECK_SECONDS = 0.05


def _serve_trials(link: Link, loaded: Payload, has_gpu_tensors: bool) -> None:
    """Start the process from which this node's function trials are forked."""
    from notebook_slurm.frameworks.ray import fork_server, node, trial

    work = cast(SweepWork, loaded.work)
    # What a function imports for itself is imported once here, and not in every trial.
    source = link.folder.cells.read_text()
    for name in re.findall(r"(?:import|from) (torch|lightning|pytorch_lightning)\b", source):
        importlib.import_module(name)
    if any(family in sys.modules for family in FAMILIES):
        importlib.import_module("notebook_slurm.frameworks.lightning.managed")
    if "torch" in sys.modules:
        importlib.import_module("torch._dynamo")  # which the first optimizer would import, in every trial
    if gpus.forks_cannot_use_them() and not work["uses_ray"]:
        work["uses_ray"] = True  # which gives each trial a new process
        if link.rank == 0:
            link.note("an import has started the GPU's driver, so each trial starts a new Python, which takes longer")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(os.environ[environment.FORK_SERVER])
        listener.listen(1024)

        def run_trial(connection: Connection) -> None:
            link.take_signals()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SHIELDED)
            trial.run_forked(work, connection, link.folder if has_gpu_tensors else None)

        def serve() -> None:
            signal.pthread_sigmask(signal.SIG_BLOCK, SHIELDED)
            fork_server.serve(listener, run_trial)

        node.fork(serve)


def _await_nodes(link: Link) -> None:
    give_up = time.monotonic() + values.seconds(link.options["ray_timeout"])
    while late := [rank for rank in range(1, link.world_size) if f"ready {rank}" not in link.shared]:
        if time.monotonic() > give_up:
            hosts = ", ".join(link.shared.get(f"host {rank}", f"the node of rank {rank}") for rank in late)
            raise ExplainedFailure(
                f"{hosts} did not join the Ray cluster within ray_timeout; see its log, rank {late[0]}"
            )
        time.sleep(_CHECK_SECONDS)


def _drive(link: Link, loaded: Payload, daemons: "Daemons", resources: environment.NodeResources) -> None:
    """Connect to the Ray cluster once every node has joined it, and run the sweep."""
    from notebook_slurm.frameworks.ray import private
    from notebook_slurm.frameworks.ray.driver import Driver

    _await_nodes(link)
    # Ray puts the driver's folder first on its workers' path, where it would hide the snapshot.
    here = os.getcwd()
    os.chdir(link.folder.code)
    # Its threads are to leave the signals to the main one.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SHIELDED)
    private.connect(link.shared["ray"], daemons.ip)
    link.take_signals()
    signal.pthread_sigmask(signal.SIG_SETMASK, before)
    os.chdir(here)
    Driver(link, loaded, daemons, resources).run()


def run(link: Link) -> None:
    link.share(f"host {link.rank}", socket.gethostname())
    resources = environment.allocation(link)
    environment.prepare(link)  # before anything imports Ray
    from notebook_slurm.frameworks.ray import node, private
    from notebook_slurm.runtime.worker.unpack import unpack

    os.environ.update(private.FEW_THREADS | dict(os.environ))
    daemons = node.Daemons(link, resources)
    failures: list[ExplainedFailure] = []

    def start_ray() -> None:
        while link.rank and "ray" not in link.shared:
            time.sleep(_CHECK_SECONDS)
        daemons.start(link.shared.get("ray"))
        try:
            address = daemons.address()
            if link.rank == 0:
                link.share("ray", address)
        except ExplainedFailure as failure:
            failures.append(failure)

    starting = threading.Thread(target=start_ray, daemon=True)
    starting.start()
    private.keep_parameters_at_hand()
    locations: set[str] = set()

    def leave_on_cpu(storage: "torch.UntypedStorage", location: str) -> "torch.UntypedStorage":
        # Trials are forks of this process, and could not use a GPU that it had started.
        locations.add(location)
        return storage

    loaded = unpack(link.folder, leave_on_cpu)
    _serve_trials(link, loaded, has_gpu_tensors=bool(locations - {"cpu"}))
    starting.join()
    if failures:
        raise failures[0]
    if link.rank == 0:
        try:
            _drive(link, loaded, daemons, resources)
        finally:
            link.share("over", "")
    else:
        link.share(f"ready {link.rank}", "")
        while "over" not in link.shared:
            daemons.check()
            time.sleep(_CHECK_SECONDS * 4)


def check(folder: RunFolder, options: Options, scratch: Path) -> str:
    from notebook_slurm.frameworks.ray import private
    from notebook_slurm.runtime.worker.unpack import unpack

    private.keep_parameters_at_hand()
    work = unpack(folder).work
    if work["form"] != "module":
        return "the work loads in a clean process; it was not called"
    from ray.tune.search.variant_generator import generate_variants

    from notebook_slurm.frameworks.lightning import check as trial_fit

    work["model"] = build_model(work["trainable"], next(generate_variants(work["space"]))[1])
    return trial_fit.run(work, options, scratch)
