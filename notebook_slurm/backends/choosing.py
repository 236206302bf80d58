"""Settles where a run's options point: to this machine or to Slurm, and to which paths."""

import glob
import os
import shutil

from notebook_slurm.backends.slurm_tools import commands
from notebook_slurm.config import settings, wrapper
from notebook_slurm.config.layout import plan
from notebook_slurm.config.options import Options, flag
from notebook_slurm.errors import UsageError
from notebook_slurm.lifecycle.kinds import Kind

_ONLY_ON_A_CLUSTER = ("partition", "account", "qos", "reservation", "constraint", "nodelist", "clusters")
_GPU_DEVICE_FILES = ("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and Windows's Linux


def _with_full_paths(options: Options) -> Options:
    """Return the options with absolute paths, so that they mean the same to whoever submits the run again."""
    options = dict(options)
    if "wrapper" in options:
        options["wrapper"] = wrapper.with_ordinary_variables(options["wrapper"])
    if "chdir" in options:
        options["chdir"] = settings.expanded("chdir", options["chdir"])
    if "python" in options:
        options["python"] = python = settings.expanded("python", options["python"])
        if "/" in python and not options.keys() & {"wrapper", "srun_args"}:
            options["python"] = python = os.path.abspath(python)
            if not shutil.which(python):
                raise UsageError(f"python is {python}, which is not a program. Name one such as ENV/bin/python.")
    return options


def _sign_of_a_cluster(options: Options) -> str | None:
    """Return what shows that the work is not meant for this machine, though sbatch was not found."""
    for name in _ONLY_ON_A_CLUSTER:
        if name in options:
            return f"{flag(name)} is set"
    if plan(options, Kind.FUNCTION).gpus and not any(map(glob.glob, _GPU_DEVICE_FILES)):
        return "the run asks for GPUs, and this machine has none"
    if commands.is_configured():
        return "this machine belongs to a Slurm cluster"
    return None


def placed(options: Options) -> Options:
    """Return the options with `local` decided. Work runs here only if the user says so, or if there is no cluster."""
    options = _with_full_paths(options)
    if options.get("local"):
        return options
    if commands.is_present():
        return options | {"local": False}
    if sign := "local is false" if "local" in options else _sign_of_a_cluster(options):
        raise UsageError(
            f"There is no working sbatch on PATH, but {sign}. Put Slurm's commands on the PATH that Jupyter starts"
            " with, often by `module load slurm`, or say --local to run on this machine."
        )
    return options | {"local": True}
