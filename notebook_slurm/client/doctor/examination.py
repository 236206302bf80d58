"""The doctor's checks in their order, and those of them that need no job."""

import os
import shutil
import site
import sys
from collections.abc import Iterator
from pathlib import Path

from rich.filesize import decimal

from notebook_slurm.backends.choosing import placed
from notebook_slurm.backends.slurm import commands
from notebook_slurm.client.doctor import nodes
from notebook_slurm.client.doctor.findings import Finding
from notebook_slurm.config import settings
from notebook_slurm.config.options import Options
from notebook_slurm.errors import NotebookSlurmError, UsageError

_LAB_FILES = (
    "share/jupyter/labextensions/notebook-slurm",
    "etc/jupyter/jupyter_server_config.d/notebook_slurm.json",
)
_LITTLE_SPACE = 1_000_000_000


def _slurm(options: Options) -> Finding:
    if options["local"]:
        why = "local is set" if commands.is_present() else "there is no Slurm here; on a cluster, put sbatch on PATH"
        return Finding("note", "Slurm", f"runs go to this machine, because {why}")
    try:
        commands.queue(cluster := options.get("clusters"))
        return Finding(
            "ok", "Slurm", commands.command("sbatch", "--version").strip() + "." + commands.describe_partitions(cluster)
        )
    except NotebookSlurmError as error:
        return Finding("FAIL", "Slurm", f"{error}. Try again when `squeue` answers, or ask the cluster's admins.")


def _run_folder(options: Options) -> Finding:
    root = settings.root(options)
    nearest = next(path for path in (root, *root.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        return Finding("FAIL", "run folder", f"{nearest} is not a folder that you can write to. Set root to one.")
    free = shutil.disk_usage(nearest).free
    text = f"{root}, with {decimal(free)} free"
    if free < _LITTLE_SPACE:
        return Finding("note", "run folder", f"{text}. Run `nbslurm clean`, or set root to a larger disk.")
    return Finding("ok", "run folder", text)


def _lab_extension() -> Finding:
    prefixes = (sys.prefix, site.getuserbase(), "/usr/local", "/usr")
    for prefix in prefixes:
        if all(Path(prefix, file).exists() for file in _LAB_FILES):
            return Finding("ok", "Lab extension", f"in {prefix}, for a JupyterLab that runs from there")
    advice = "install notebook-slurm where JupyterLab itself is installed, and restart it. Panels work without it."
    return Finding("note", "Lab extension", f"not in {sys.prefix}. For the sidebar, {advice}")


def examine(call: Options) -> Iterator[Finding]:
    """Yield each finding as soon as it is made."""
    try:
        options = placed(settings.resolve(call))
        here = [_slurm(options), _run_folder(options), _lab_extension()]
    except UsageError as error:
        yield Finding("FAIL", "settings", str(error))
        return
    files = ", ".join(str(path) for path in settings.files() if path.exists())
    yield Finding("ok", "settings", f"read {files}" if files else f"none; defaults can go in {settings.files()[-2]}")
    yield from here
    if any(finding.verdict == "FAIL" for finding in here):
        return
    on_nodes = []
    for finding in nodes.examine(call, options):
        on_nodes.append(finding)
        yield finding
    if not any(finding.verdict == "FAIL" for finding in on_nodes):
        from notebook_slurm.client.doctor import training  # which imports torch

        yield from training.examine(call, options)
