"""`nbslurm doctor`: looks at this machine, then proves the rest with a tiny job."""

import importlib.metadata
import os
import platform
import shutil
import signal
import site
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from notebook_slurm.client import cleaning, controls, submitting
from notebook_slurm.client.run import Run
from notebook_slurm.cluster import settings, slurm
from notebook_slurm.cluster.options import Options
from notebook_slurm.cluster.place import placed
from notebook_slurm.errors import NotebookSlurmError, UsageError

_LAB_FILES = (
    "share/jupyter/labextensions/notebook-slurm",
    "etc/jupyter/jupyter_server_config.d/notebook_slurm.json",
)
_LIBRARIES = ("notebook-slurm", "torch", "lightning", "cloudpickle", "numpy")
_LITTLE_SPACE = 1_000_000_000
_QUEUE_SECONDS = 600
_SIGNAL_SECONDS = 60
_READY, _SIGNALLED = "waiting for a signal", "the signal arrived"


@dataclass
class Finding:
    verdict: str  # "ok", "note" or "FAIL"
    subject: str
    text: str


def _versions() -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for name in _LIBRARIES:
        found[name] = next((each.version for each in importlib.metadata.distributions(name=name)), "missing")
    return found


def probe() -> tuple[str, dict[str, str]]:
    """The job's work."""
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        signal.signal(signal.SIGUSR1, lambda *_: print(_SIGNALLED))
        print(_READY)
        time.sleep(_QUEUE_SECONDS)
    return sys.executable, _versions()


def _slurm(options: Options) -> Finding:
    if options["local"]:
        why = "local is set" if slurm.is_present() else "there is no Slurm here; on a cluster, put sbatch on PATH"
        return Finding("note", "Slurm", f"runs go to this machine, because {why}")
    try:
        slurm.queue()
        return Finding("ok", "Slurm", slurm.command("sbatch", "--version").strip() + "." + slurm.describe_partitions())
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


def _happens(run: Run, condition: Callable[[], object], seconds: float) -> bool:
    controls.wait_until(run.tracker, lambda: condition() or not run.tracker.is_live, seconds)
    return bool(condition())


def _why(run: Run) -> str:
    return f"the run is {run.state}: {run.summary().reason}".removesuffix(": ").rstrip(".")


def _follow(run: Run) -> Iterator[Finding]:
    history = run.tracker.history
    if not _happens(run, lambda: _READY in run.logs(), _QUEUE_SECONDS):
        advice = "Try a quieter partition with -p."
        if not run.tracker.is_live:
            advice = "The nodes need the run folder, and a Python with notebook-slurm; see root, python and setup."
        yield Finding("FAIL", "job", f"{_why(run)}. {advice}")
        return
    yield Finding("ok", "shared folder", f"{history.attempts[0].nodes} read the work and wrote its log")

    if history.submission.local:
        run.requeue()
    else:  # as Slurm warns of the time limit
        slurm.command("scancel", "--signal=USR2", str(run.job_id))
    if not _happens(run, lambda: _SIGNALLED in run.logs(), _SIGNAL_SECONDS):
        advice = "Runs could not save at the time limit. A wrapper must exec its command or pass signals on."
        yield Finding("FAIL", "signals", f"Slurm's USR2 did not reach the work; {_why(run)}. {advice}")
        return
    yield Finding("ok", "signals", "the request to save reached the work's handler")

    began = time.monotonic()
    if not _happens(run, lambda: run.state == "completed", _QUEUE_SECONDS):
        advice = "The job needs scontrol or sbatch on its node, and inside its wrapper; without, use run.resume()."
        yield Finding("FAIL", "requeue", f"{_why(run)}. {advice}")
        return
    how = "as a new job, since Slurm would not requeue it" if len(history.submissions) > 1 else "after a requeue"
    yield Finding("ok", "requeue", f"the run went on {how}, in {time.monotonic() - began:.0f} s")

    python, theirs = run.result()
    differing = [f"{name} {theirs[name]} (here {ours})" for name, ours in _versions().items() if theirs[name] != ours]
    if differing:
        verdict = "FAIL" if "missing" in theirs.values() else "note"
        yield Finding(verdict, "interpreter", f"{python} has {', '.join(differing)}. Install the same versions.")
    else:
        yield Finding("ok", "interpreter", f"{python} has the same Python and libraries as this one")


def _job(call: Options, options: Options) -> Iterator[Finding]:
    ours = {"name": "doctor", "save_signal": "USR1", "save_grace": "1s", "max_requeues": 1, "check": False}
    try:
        run = submitting.submit(probe, **{"time": "5m"} | call | ours | {"dry_run": False, "session": False})
    except NotebookSlurmError as error:
        yield Finding("FAIL", "job", str(error))
        return
    try:
        if not options["local"]:
            yield Finding("ok", "job", f"Slurm took job {run.job_id}; waiting for it to start")
        yield from _follow(run)
    finally:
        run.cancel()
    if run.state != "completed":
        yield Finding("note", "job", f"`nbslurm show {run.id}` and `nbslurm logs {run.id}` say more")
        return
    give_up = time.monotonic() + _SIGNAL_SECONDS
    while run.path in cleaning.with_jobs() and time.monotonic() < give_up:
        time.sleep(0.5)
    cleaning.carry_out(cleaning.Plan({run.path: "completed"}))


def examine(call: Options) -> Iterator[Finding]:
    """Each finding as soon as it is made."""
    try:
        options = placed(settings.resolve(call))
        here = [_slurm(options), _run_folder(options), _lab_extension()]
    except UsageError as error:
        yield Finding("FAIL", "settings", str(error))
        return
    files = ", ".join(str(path) for path in settings.files() if path.exists())
    yield Finding("ok", "settings", f"read {files}" if files else f"none; defaults can go in {settings.files()[-2]}")
    yield from here
    if not any(finding.verdict == "FAIL" for finding in here):
        yield from _job(call, options)
