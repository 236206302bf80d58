"""Runs that wait for others.

Slurm's dependencies end with a job, and a run may take several. So a follower is queued held, and is released by the
job that completes the last run that it waits for, or else by whoever is watching.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from notebook_slurm.backends.slurm import commands
from notebook_slurm.config.options import Options
from notebook_slurm.errors import NotebookSlurmError, SlurmError, UsageError
from notebook_slurm.store import states
from notebook_slurm.store.folder import RunFolder
from notebook_slurm.store.history import History
from notebook_slurm.store.states import JobView


def _states(paths: Iterable[str]) -> Iterator[tuple[str, str]]:
    for path in map(Path, paths):
        try:
            yield path.name, states.status(History(RunFolder(path))).state
        except (UsageError, ValueError):
            yield path.name, "gone"


def unfinished(paths: Iterable[str]) -> tuple[str, str] | None:
    """The id and state of the first that has not succeeded."""
    return next((each for each in _states(paths) if each[1] not in states.SUCCEEDED), None)


def awaited(history: History) -> tuple[str, str] | None:
    """What keeps the run from its first start."""
    options = history.submission.options
    if history.attempts:
        return None
    # The items of a local map take turns so, however the one ahead ends.
    ahead = (each for each in _states(options.get("behind", [])) if each[1] in states.LIVE)
    return unfinished(options.get("after", [])) or next(ahead, None)


def release(history: History, job: JobView | None) -> None:
    options = history.submission.options
    is_held_by_us = job and job.reason == "JobHeldUser" and "after" in options and not options.get("hold")
    if job and is_held_by_us and not history.attempts and not history.submission.session and not awaited(history):
        with suppress(SlurmError):
            commands.command("scontrol", "release", job.id, cluster=history.submission.cluster)


def _release_all(folders: Iterable[RunFolder]) -> None:
    queue = functools.cache(commands.queue)
    for folder in folders:
        with suppress(NotebookSlurmError, ValueError):
            if not (history := History(folder)).submission.local:
                release(history, queue(history.submission.cluster).get(history.submission.job_key(folder)))


def follow(folders: list[RunFolder], options: Options) -> None:
    """Tells the runs that these wait for. One may have ended meanwhile."""
    for path, folder in itertools.product(options["after"], folders):
        with suppress(OSError):
            RunFolder(Path(path)).add_request("follower", run=str(folder.path))
    if not unfinished(options["after"]):
        _release_all(folders)


def release_followers(history: History) -> None:
    if states.status(history).state in states.SUCCEEDED:
        _release_all(map(RunFolder, history.followers))
