"""`%%slurm`: runs a cell on every rank, and keeps rank 0's `--out` variables and last expression."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from notebook_slurm.config.options import Options
from notebook_slurm.frameworks.lightning import takeover
from notebook_slurm.lifecycle.events import VariablesKept
from notebook_slurm.payload.packing import Payload
from notebook_slurm.runtime.worker import displaying
from notebook_slurm.runtime.worker.link import Link, Stopped
from notebook_slurm.runtime.worker.unpack import unpack
from notebook_slurm.store.folder import RunFolder
from notebook_slurm.workloads import function


def _once_lightning_is_there(name: str, link: Link) -> Callable[..., Any]:
    """Return a stand-in for a function of `in_cell`, so that a cell which never uses Lightning does not import it."""
    return lambda *args, **kwargs: getattr(
        importlib.import_module("notebook_slurm.frameworks.lightning.in_cell"), name
    )(link, *args, **kwargs)


def _start_shell() -> None:
    """Start an IPython shell, which `!command` and magics need."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    main, hook, config = sys.modules["__main__"], sys.excepthook, Config({"HistoryManager": {"enabled": False}})
    shell: Any = InteractiveShell.instance(user_module=main, user_ns=vars(main), config=config)
    shell.system, shell.enable_gui, sys.excepthook = shell.system_raw, lambda gui=None: None, hook
    shell.enable_matplotlib = lambda gui=None: (None, "agg")  # figures reach the notebook without it
    del sys.ps1  # with it, Lightning refuses DDP


def _keep(link: Link, value: object, out: dict[str, Any], lost: dict[str, str], loaded: Payload) -> None:
    """Save the cell's result. A variable that cannot be pickled is added to `lost`, and the rest still come back."""
    try:
        function.keep(link, {"value": value, "out": out, "lost": lost}, loaded)
    except OSError:
        raise
    except Exception:
        for name, each in {**out, "": value}.items():
            try:
                function.keep(link, each, loaded)
            except Exception as error:
                lost[name] = f"it cannot be pickled: {error}"
        out = {name: each for name, each in out.items() if name not in lost}
        if why := lost.pop("", None):
            link.note(f"the value of the cell's last line does not come back: {why}")
            value = None
        function.keep(link, {"value": value, "out": out, "lost": lost}, loaded)


def run(link: Link) -> None:
    loaded = unpack(link.folder)
    work, main = loaded.work, vars(sys.modules["__main__"])
    takeover.adapt_arguments(_once_lightning_is_there("adapt", link))
    takeover.route_fits_through(_once_lightning_is_there("fit", link))
    if work["needs_shell"]:
        _start_shell()
    main.update(work["variables"])
    main.update({name: kind(**arguments) for name, (kind, arguments) in work["trainers"].items()})
    try:
        exec(work["body"], main)
        value = eval(work["last"], main) if work["last"] else None
    except Stopped:
        value = None
        if link.rank == 0:
            link.note("the cell ends at its next fit, with its variables as they are then")
    if link.rank == 0:
        if value is not None and work["shows_value"]:
            displaying.display(value)
        displaying.show_figures()
        link.record(VariablesKept(work["out"]))
        lost = {name: "the cell did not assign it" for name in work["out"] if name not in main}
        _keep(link, value, {name: main[name] for name in work["out"] if name in main}, lost, loaded)


def check(folder: RunFolder, options: Options, scratch: Path) -> str:
    work = unpack(folder).work
    exec(work["imports"], {})
    if work["undefined"]:
        raise NameError(f"name {work['undefined'][0]!r} is not defined")
    return "the cell's variables load, and its imports work; it was not run"
