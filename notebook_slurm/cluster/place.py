"""Settles where a run's options point: to this machine or to Slurm, and to which paths."""

import os
import shlex
import shutil

from notebook_slurm.cluster import settings, slurm
from notebook_slurm.cluster.options import Options
from notebook_slurm.errors import UsageError


def _with_full_paths(options: Options) -> Options:
    """So that they mean the same to whoever submits the run again."""
    options = dict(options)
    if "wrapper" in options:
        words = shlex.split(options["wrapper"])
        options["wrapper"] = shlex.join(os.path.expanduser(os.path.expandvars(word)) for word in words)
    if "chdir" in options:
        options["chdir"] = settings.expanded("chdir", options["chdir"])
    if "python" in options:
        options["python"] = python = settings.expanded("python", options["python"])
        if "/" in python and "wrapper" not in options:
            options["python"] = python = os.path.abspath(python)
            if not shutil.which(python):
                raise UsageError(f"python is {python}, which is not a program. Name one such as ENV/bin/python.")
    return options


def placed(options: Options) -> Options:
    """With `local` decided: work runs on this machine only if the user says so, or if there is no Slurm."""
    options = _with_full_paths(options)
    if "local" not in options:
        return options | {"local": not slurm.is_present()}
    if not options["local"] and not slurm.is_present():
        raise UsageError("There is no Slurm on this machine; leave local unset to run here.")
    return options
