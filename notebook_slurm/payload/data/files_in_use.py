"""Which data files are in use, by runs and by submissions that are under way."""

import errno
import mmap
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from notebook_slurm.store.files import locks
from notebook_slurm.store.folder import RunFolder

_PICKLED_NAME = re.compile(rb"\x8c\x20([0-9a-f]{32})")


def is_data_file(path: Path) -> bool:
    """Return whether it is a data file, whole or left half written by a submission that was killed."""
    return bool(re.fullmatch(r"[0-9a-f]{32}|\.[0-9a-f]{32}\.\w+\.part", path.name))


def names_in(folders: Iterable[RunFolder]) -> set[str]:
    """Return the names of the runs' data files. Nothing is unpickled, so a damaged payload keeps its files too."""
    names: set[str] = set()
    for folder in folders:
        if folder.payload.exists() and folder.payload.stat().st_size:
            with folder.payload.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                names.update(name.decode() for name in _PICKLED_NAME.findall(content))
    return names


def folders_in(root: Path) -> list[RunFolder]:
    """Return the user's own run folders in the root, whole or not."""
    own = (path for path in root.glob("*") if path.is_dir() and path.stat().st_uid == os.getuid())
    # A root may also hold the user's other folders, where one of these names proves nothing.
    marks = ("run.json", "payload.pkl", "cells.json", "requests.jsonl", "events.jsonl", "trials.jsonl")
    return [RunFolder(path) for path in sorted(own) if sum(os.path.exists(path / name) for name in marks) >= 3]


def _removal_lock(root: Path) -> Path:
    return root / f".data-{os.getuid()}.removing"


@contextmanager
def adding(root: Path) -> Iterator[None]:
    """Keep the root's data files meanwhile. A submission counts on files that no payload names yet."""
    root.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with locks.held_briefly(_removal_lock(root)):
            stack.enter_context(locks.held(root / f".data-{os.getuid()}.adding-{os.urandom(4).hex()}"))
        yield


def _is_being_added_to(root: Path) -> bool:
    submissions = list(root.glob(f".data-{os.getuid()}.adding-*"))
    if any(map(locks.is_held, submissions)):
        return True
    for left_by_a_killed_process in submissions:
        left_by_a_killed_process.unlink(missing_ok=True)
    return False


@contextmanager
def removing(roots: Iterable[Path]) -> Iterator[bool]:
    """Yield whether the roots' data files may be removed. Submissions wait meanwhile."""
    present = sorted({root.resolve() for root in roots if os.access(root, os.W_OK)})
    with ExitStack() as stack:
        for root in present:
            try:
                stack.enter_context(locks.held(_removal_lock(root)))
            except OSError as error:
                # Where no file can be made, nothing can be submitted either, and cleaning is the way out.
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
        yield not any(map(_is_being_added_to, present))
