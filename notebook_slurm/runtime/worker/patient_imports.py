"""Makes `import` wait out a fault of the storage.

The run's copy of the user's code is first on `sys.path`, so every import looks at the run's folder. Left to itself,
Python would raise there, or conclude for good that the folder does not exist and take the user's edited file instead.
Here only an import of what is in the copy waits for it, so that training goes on when a library imports something late.
"""

import os
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import FileFinder, ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from notebook_slurm.store.files.patience import SERVER_FAULTS, patiently


def _wait_for(path: str) -> None:
    try:
        patiently(lambda: os.stat(path), only=SERVER_FAULTS)
    except OSError as error:
        if error.errno in SERVER_FAULTS:  # any other error is an answer, which Python is about to get for itself
            raise


def _make_patient(finder: object) -> None:
    if isinstance(finder, FileFinder) and "find_spec" not in vars(finder):
        find = finder.find_spec
        vars(finder)["find_spec"] = lambda *args, **kwargs: patiently(lambda: find(*args, **kwargs), only=SERVER_FAULTS)


def _patient_hook(hook: Callable[[str], Any]) -> Callable[[str], Any]:
    def make_finder(path: str) -> Any:
        _wait_for(path)
        _make_patient(finder := hook(path))
        return finder

    return make_finder


def _answer_from_memory(code: Path) -> None:
    """The copy never changes, so the storage need not be asked for a module that was not in it at the start."""
    finder = pkgutil.get_importer(str(code))
    if not isinstance(finder, FileFinder):  # a purge has taken the folder, which was empty
        return
    names = {entry.partition(".")[0] for entry in patiently(lambda: os.listdir(code), only=SERVER_FAULTS)}
    find = finder.find_spec

    def find_if_copied(name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in names:
            return None
        _wait_for(str(code))  # a finder that has never read its folder takes a fault to mean that it is empty
        return find(name, target)

    vars(finder)["find_spec"] = find_if_copied


def install(code: Path) -> None:
    """`code` is the folder with the copy."""
    # A hook that is a class, as zipimporter is, stays as it is, since libraries look for it in this list.
    sys.path_hooks[:] = [hook if isinstance(hook, type) else _patient_hook(hook) for hook in sys.path_hooks]
    for finder in list(sys.path_importer_cache.values()):
        _make_patient(finder)
    _answer_from_memory(code)
