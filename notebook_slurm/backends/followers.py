"""Releases runs that were submitted with `after=`.

Slurm's dependencies end with a job, and a run may take several. So such a run is submitted on hold. It is released by
the job that completes the last run that it waits for, or else by whoever is watching it.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from notebook_slurm.backends import awaited
from notebook_slurm.backends.slurm_tools import commands
from notebook_slurm.backends.table import backend_of
from notebook_slurm.config.options import Options
from notebook_slurm.errors import NotebookSlurmError, SlurmError
from notebook_slurm.lifecycle.events import FollowerAdded
from notebook_slurm.lifecycle.history import History
from notebook_slurm.lifecycle.states import SUCCEEDED
from notebook_slurm.lifecycle.status import JobView, current_status
from notebook_slurm.store.folder import RunFolder
from notebook_slurm.store.history import StoredHistory


def release(history: History, job: JobView | None) -> None:
    """Release the run's job if we hold it and it has nothing more to wait for. A failure is left to a watcher."""
    submission = history.submission
    is_held_by_us = "after" in submission.options and not submission.options.get("hold") and not submission.session
    if (
        job
        and job.reason == "JobHeldUser"
        and is_held_by_us
        and not history.attempts
        and not awaited.blocker_of(history)
    ):
        with suppress(SlurmError):
            commands.command("scontrol", "release", job.id, cluster=submission.cluster)


def _release_all(folders: Iterable[RunFolder]) -> None:
    queues = commands.Queues()
    for folder in folders:
        # It may have been deleted, or Slurm may not be reachable from here. A watcher then releases it.
        with suppress(NotebookSlurmError, OSError):
            if (history := StoredHistory(folder)).submissions:
                release(history, backend_of(history).find_job(queues))


def follow(folders: list[RunFolder], options: Options) -> None:
    """Record these runs as followers of those that they wait for, and release them if that wait is over already."""
    for path in options["after"]:
        with suppress(OSError):  # then it cannot release them, and a watcher does
            RunFolder(Path(path)).add_request(*(FollowerAdded(str(folder.path)) for folder in folders))
    if not awaited.first_unfinished(options["after"]):
        _release_all(folders)


def release_followers(history: History) -> None:
    """If the run has succeeded, release those of its followers that have nothing more to wait for."""
    if current_status(history).state in SUCCEEDED:
        _release_all(RunFolder(Path(path)) for path in history.followers)
