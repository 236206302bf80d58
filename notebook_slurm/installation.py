"""Keeps a running process from mixing two releases when this package is upgraded under it.

Most of our modules are imported when they are first needed, which may be days after the process began. A job copies
the package to its node, and imports from that copy as soon as it is there. A kernel has no copy, so it is told to
restart.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder

from notebook_slurm.errors import UsageError

FOLDER = os.path.dirname(os.path.abspath(__file__))
copy_parent: str | None = None  # in a job, the folder that holds the copy, or will


def _current_stamp() -> str | None:
    try:
        return str(os.stat(os.path.join(FOLDER, "__init__.py")).st_mtime_ns)
    except FileNotFoundError:
        return None


STAMP = _current_stamp()  # an installer writes every file anew, so this tells one installation from the next


def has_changed() -> bool:
    return _current_stamp() != STAMP


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("notebook_slurm."):
            return None
        # The copy comes first, since an installer that is half way through may not have touched the stamp yet.
        has_copy = copy_parent is not None and os.path.isdir(copy_parent)
        if has_copy and (spec := PathFinder.find_spec(name, [os.path.join(str(copy_parent), *name.split(".")[:-1])])):
            return spec
        if not has_changed():
            return None
        if has_copy:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        raise UsageError(
            "notebook-slurm has been upgraded since this process loaded it. Restart the kernel, or whichever process"
            " this is. Your runs are not affected, and %slurm_attach brings them back."
        )


def guard_imports() -> None:
    sys.meta_path.insert(0, _Finder())
