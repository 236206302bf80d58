"""Which data files are in use, by runs and by submissions that are under way."""

import fcntl
import mmap
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from notebook_slurm.store.folder import RunFolder
from notebook_slurm.store.index import state_folder

_PICKLED_NAME = re.compile(rb"\x8c\x20([0-9a-f]{32})")


def is_data_file(path: Path) -> bool:
    """Whole, or left half written by a submission that was killed."""
    return bool(re.fullmatch(r"[0-9a-f]{32}|\.[0-9a-f]{32}\.\w+\.part", path.name))


def names_in(folders: Iterable[RunFolder]) -> set[str]:
    """Found without unpickling, so that a damaged payload or another Python's also keeps its files."""
    names: set[str] = set()
    for folder in folders:
        if folder.payload.exists() and folder.payload.stat().st_size:
            with folder.payload.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                names.update(name.decode() for name in _PICKLED_NAME.findall(content))
    return names


def folders_in(root: Path) -> list[RunFolder]:
    """The user's own, whole or not."""
    own = (path for path in root.glob("*") if path.is_dir() and path.stat().st_uid == os.getuid())
    # A root may also hold the user's other folders, where one of these names proves nothing.
    marks = ("run.json", "payload.pkl", "cells.json", "requests.jsonl", "events.jsonl", "trials.jsonl")
    return [RunFolder(path) for path in sorted(own) if sum(os.path.exists(path / name) for name in marks) >= 3]


@contextmanager
def _locked(how: int) -> Iterator[bool]:
    state = state_folder()
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (state / "data.lock").open("a+") as file:
        try:
            fcntl.flock(file, how)
        except BlockingIOError:
            yield False
            return
        try:
            yield True
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a process that was forked meanwhile has the file open too


@contextmanager
def adding() -> Iterator[None]:
    """Held by a submission, which counts on files that no payload names yet."""
    with _locked(fcntl.LOCK_SH):
        yield


@contextmanager
def removing() -> Iterator[bool]:
    """Whether data files may be removed. If so, submissions wait meanwhile."""
    with _locked(fcntl.LOCK_EX | fcntl.LOCK_NB) as is_alone:
        yield is_alone
