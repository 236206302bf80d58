"""`ns.submit`: call a function on every rank, and keep what rank 0 returns."""

import sys
from pathlib import Path

from notebook_slurm.config.options import Options
from notebook_slurm.lifecycle.events import ResultSaved
from notebook_slurm.payload import kernel_state, results
from notebook_slurm.payload.packing import Payload
from notebook_slurm.runtime.worker.displaying import show_figures
from notebook_slurm.runtime.worker.link import Link
from notebook_slurm.runtime.worker.unpack import unpack
from notebook_slurm.store.folder import RunFolder


def run(link: Link) -> None:
    loaded = unpack(link.folder)
    args = loaded.work["args"]
    if (index := link.history.spec.index) is not None:
        args = args[index]
        kernel_state.branch(index + 1)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(torch.initial_seed())  # for the GPUs
    value = loaded.work["function"](*args)
    show_figures()
    if link.rank == 0:
        keep(link, value, loaded)


def keep(link: Link, value: object, loaded: Payload) -> None:
    """Save the value as the run's result, and announce it."""
    path = link.folder.result(link.attempt.number)
    link.save_result(lambda: results.dump(value, path, loaded.definitions))
    link.record(ResultSaved(path.name))


def check(folder: RunFolder, options: Options, scratch: Path) -> str:
    unpack(folder)
    return "the work loads in a clean process; it was not called"
