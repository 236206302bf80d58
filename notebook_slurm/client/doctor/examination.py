"""Runs the doctor's checks in order. Those that need no job are here too."""

import os
import shutil
import site
import sys
from collections.abc import Iterator
from pathlib import Path

from rich.filesize import decimal

from notebook_slurm.backends.choosing import placed
from notebook_slurm.backends.slurm_tools import commands
from notebook_slurm.client.doctor import nodes
from notebook_slurm.client.doctor.findings import Finding, Result, has_failure
from notebook_slurm.config import settings
from notebook_slurm.config.options import Options
from notebook_slurm.errors import NotebookSlurmError, UsageError

_LAB_FILES = (
    "share/jupyter/labextensions/notebook-slurm",
    "etc/jupyter/jupyter_server_config.d/notebook_slurm.json",
)
_LITTLE_SPACE = 1_000_000_000


def _check_slurm(options: Options) -> Finding:
    if options["local"]:
        why = "local is set" if commands.is_present() else "there is no Slurm here; on a cluster, put sbatch on PATH"
        return Finding(Result.NOTE, "Slurm", f"runs go to this machine, because {why}")
    try:
        cluster = options.get("clusters")
        commands.queue(cluster)  # this raises if the controller does not answer
        version = commands.command("sbatch", "--version").strip()
        return Finding(Result.OK, "Slurm", f"{version}.{commands.describe_partitions(cluster)}")
    except NotebookSlurmError as error:
        return Finding(Result.FAIL, "Slurm", f"{error}. Try again when `squeue` answers, or ask the cluster's admins.")


def _check_run_folder(options: Options) -> Finding:
    root = settings.root(options)
    nearest = next(path for path in (root, *root.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        return Finding(Result.FAIL, "run folder", f"{nearest} is not a folder that you can write to. Set root to one.")
    free = shutil.disk_usage(nearest).free
    text = f"{root}, with {decimal(free)} free"
    if free < _LITTLE_SPACE:
        return Finding(Result.NOTE, "run folder", f"{text}. Run `nbslurm clean`, or set root to a larger disk.")
    return Finding(Result.OK, "run folder", text)


def _check_lab_extension() -> Finding:
    prefixes = (sys.prefix, site.getuserbase(), "/usr/local", "/usr")
    for prefix in prefixes:
        if all(Path(prefix, file).exists() for file in _LAB_FILES):
            return Finding(Result.OK, "Lab extension", f"in {prefix}, for a JupyterLab that runs from there")
    advice = "install notebook-slurm where JupyterLab itself is installed, and restart it. Panels work without it."
    return Finding(Result.NOTE, "Lab extension", f"not in {sys.prefix}. For the sidebar, {advice}")


def examine(call: Options) -> Iterator[Finding]:
    """Yield each finding as soon as it is made."""
    try:
        options = placed(settings.resolve(call))
        on_this_machine = [_check_slurm(options), _check_run_folder(options), _check_lab_extension()]
    except UsageError as error:
        yield Finding(Result.FAIL, "settings", str(error))
        return
    files = ", ".join(str(path) for path in settings.files() if path.exists())
    yield Finding(
        Result.OK, "settings", f"read {files}" if files else f"none; defaults can go in {settings.files()[-2]}"
    )
    yield from on_this_machine
    if has_failure(on_this_machine):
        return
    on_nodes = []
    for finding in nodes.examine(call, options):
        on_nodes.append(finding)
        yield finding
    if not has_failure(on_nodes):
        from notebook_slurm.client.doctor import training  # which imports torch

        yield from training.examine(call, options)
