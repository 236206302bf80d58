"""Train on a Slurm cluster from a notebook. Names are imported on first use, so loading this is quick."""

import importlib
from typing import TYPE_CHECKING, Any

from notebook_slurm.errors import NotebookSlurmError, RunFailed, SlurmError, UsageError
from notebook_slurm.shipping.recipe import watch_trainers

if TYPE_CHECKING:
    from notebook_slurm.client.cells import cell
    from notebook_slurm.client.finding import attach, runs
    from notebook_slurm.client.fitting import fit
    from notebook_slurm.client.mapping import map
    from notebook_slurm.client.run import Run
    from notebook_slurm.client.session import Session
    from notebook_slurm.client.sessions import session
    from notebook_slurm.client.submitting import script, submit
    from notebook_slurm.client.sweep import Sweep
    from notebook_slurm.client.tuning import tune
    from notebook_slurm.notebook.extension import load_ipython_extension as load_ipython_extension

__all__ = [
    "NotebookSlurmError",
    "Run",
    "RunFailed",
    "Session",
    "SlurmError",
    "Sweep",
    "UsageError",
    "attach",
    "cell",
    "fit",
    "map",
    "runs",
    "script",
    "session",
    "submit",
    "tune",
]
_HOMES = {
    "attach": "client.finding",
    "runs": "client.finding",
    "cell": "client.cells",
    "map": "client.mapping",
    "Session": "client.session",
    "session": "client.sessions",
    "fit": "client.fitting",
    "Run": "client.run",
    "script": "client.submitting",
    "submit": "client.submitting",
    "Sweep": "client.sweep",
    "tune": "client.tuning",
    "load_ipython_extension": "notebook.extension",
}

watch_trainers()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
