"""Train on a Slurm cluster from a notebook.

    import notebook_slurm as ns

    run = ns.fit(model, loader, max_epochs=10, gpus=4, time="8h")
    model = run.result()

`fit`, `submit`, `map`, `script`, `cell` and `tune` submit work. `session` holds nodes for it, and `attach` and `runs`
find it again. `%load_ext notebook_slurm` adds the magics, and `notebook_slurm.job` is for a training loop of your own.
"""

import importlib
from typing import TYPE_CHECKING, Any

from notebook_slurm import installation
from notebook_slurm.errors import NotebookSlurmError, RunFailed, SlurmError, UsageError
from notebook_slurm.payload.trainers import watch_trainers

if TYPE_CHECKING:
    from notebook_slurm.client.api import attach, cell, fit, map, runs, script, session, submit, tune
    from notebook_slurm.client.run import Run
    from notebook_slurm.client.session import Session
    from notebook_slurm.client.sweep import Sweep
    from notebook_slurm.ui.magics.extension import load_ipython_extension as load_ipython_extension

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
# These are imported on first use, so that loading the package is quick.
_HOMES = {
    **dict.fromkeys(("attach", "cell", "fit", "map", "runs", "script", "session", "submit", "tune"), "client.api"),
    "Run": "client.run",
    "Session": "client.session",
    "Sweep": "client.sweep",
    "load_ipython_extension": "ui.magics.extension",
}

installation.guard_imports()
watch_trainers()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
