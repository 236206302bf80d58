"""Copies this package to the node, so that an upgrade does not reach a job that is running. See installation.py."""

import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from notebook_slurm import installation

_DELAY_SECONDS = 0.5  # so that the work's start is not slowed down, and brief work never pays for it


def _finished_copy_in(folder: Path) -> Path:
    return folder / "finished"


def announce(folder: Path) -> None:
    """Tell this process, and those that it starts, where the copy will be. A run in a session uses the session's."""
    if installation.copy_parent is None:
        installation.copy_parent = str(_finished_copy_in(folder))
        # A process that multiprocessing spawns takes over this path, and imports the package anew.
        sys.path.insert(0, installation.copy_parent)


def _copy(folder: Path) -> None:
    try:
        # Other users cannot guess the folder's name, and by the time they can see it, it is closed to them.
        folder.mkdir(mode=0o700)
        shutil.copytree(installation.FOLDER, folder / "unfinished" / "notebook_slurm")
        if not installation.has_changed():
            (folder / "unfinished").rename(_finished_copy_in(folder))
    except OSError as error:
        print(f"[nbslurm] upgrading notebook-slurm would end this job, as it has no copy: {error}", file=sys.stderr)


@contextmanager
def kept(folder: Path, is_wanted: bool) -> Iterator[None]:
    """Make the copy in the background, and remove it when the block ends."""
    if not is_wanted or installation.copy_parent != str(_finished_copy_in(folder)):
        yield
        return
    copying = threading.Timer(_DELAY_SECONDS, _copy, [folder])
    copying.start()
    try:
        yield
    finally:
        copying.cancel()
        copying.join()
        shutil.rmtree(folder, ignore_errors=True)
