"""Copies this package to the node, so that an upgrade does not reach a job that is running. See installation.py."""

import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from notebook_slurm import installation

_DELAY_SECONDS = 0.5  # so that the work's start is not slowed down, and brief work never pays for it


def announce(parent: Path) -> None:
    """Tell this process, and those that it starts, where the copy will be. A run in a session uses the session's."""
    if installation.copy_parent is None:
        installation.copy_parent = str(parent)
        # A process that multiprocessing spawns takes over this path, and imports the package anew.
        sys.path.insert(0, str(parent))


def _copy(parent: Path) -> None:
    unfinished = parent.with_name(f"{parent.name}.part")
    try:
        unfinished.mkdir(mode=0o700)
        shutil.copytree(installation.FOLDER, unfinished / "notebook_slurm")
        if not installation.has_changed():
            unfinished.rename(parent)
    except OSError as error:
        print(f"[nbslurm] upgrading notebook-slurm would end this job, as it has no copy: {error}", file=sys.stderr)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


@contextmanager
def kept(parent: Path, is_wanted: bool) -> Iterator[None]:
    """Make the copy in the background, and remove it when the block ends."""
    if not is_wanted or installation.copy_parent != str(parent):
        yield
        return
    copying = threading.Timer(_DELAY_SECONDS, _copy, [parent])
    copying.start()
    try:
        yield
    finally:
        copying.cancel()
        copying.join()
        shutil.rmtree(parent, ignore_errors=True)
