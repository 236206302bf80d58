"""The Python and the libraries that a payload was made with, and how this process's differ."""

import importlib
import platform
import sys
from collections.abc import Iterable, Mapping

from notebook_slurm.errors import UsageError
from notebook_slurm.payload import code_copy

PYTHON = "Python"


def _version(module: object) -> str:
    # Not the installed metadata: a kernel keeps what it imported, whatever pip has done since.
    return str(getattr(module, "__version__", ""))


def of(modules: Iterable[str]) -> dict[str, str]:
    """Return Python's version, and those of the installed libraries that these modules belong to."""
    libraries = dict.fromkeys(name.partition(".")[0] for name in modules)
    return {PYTHON: platform.python_version()} | {
        name: _version(sys.modules[name])
        for name in libraries
        if getattr(sys.modules.get(name), "__file__", None)
        and name not in {*sys.stdlib_module_names, "notebook_slurm"}
        and not code_copy.is_users_module(name)
    }


def is_this_python(recorded: Mapping[str, str]) -> bool:
    """Return whether this Python can run the cells' bytecode, which crashes another minor version."""
    # Format 1 recorded no version, and ran on 3.11.
    return recorded.get(PYTHON, "3.11").split(".")[:2] == platform.python_version().split(".")[:2]


def differences(recorded: Mapping[str, str]) -> str:
    """Return a phrase on how this job's versions differ from the kernel's, or "". Raise if the work cannot load."""
    if recorded and not is_this_python(recorded):
        raise UsageError(
            f"The work was submitted from Python {recorded[PYTHON]}, and {sys.executable} is"
            f" {platform.python_version()}. Resume it with the python option set to an interpreter of that version."
        )
    found, missing = {PYTHON: platform.python_version()}, []
    for name, version in recorded.items():
        try:
            found[name] = found.get(name) or _version(importlib.import_module(name))
        except ImportError as error:
            missing.append(f"{name} {version}".rstrip() + f" ({error})")
    if missing:
        raise UsageError(f"The work needs {', '.join(missing)}, which the kernel has and {sys.executable} lacks.")
    differing = [
        f"{name} {found[name]} (the kernel has {version})"
        for name, version in recorded.items()
        if found[name] != version
    ]
    return f"the job has {', '.join(differing)}" if differing else ""
