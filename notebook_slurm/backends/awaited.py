"""The runs that a run with `after=` waits for."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from notebook_slurm.backends import processes
from notebook_slurm.errors import UsageError
from notebook_slurm.lifecycle.history import History
from notebook_slurm.lifecycle.states import LIVE, SUCCEEDED, State
from notebook_slurm.lifecycle.status import current_status
from notebook_slurm.store.folder import RunFolder
from notebook_slurm.store.history import StoredHistory


class Awaited(NamedTuple):
    id: str
    state: State | None  # None if its folder is gone


StateOf = Callable[[RunFolder], State]


def _state_in_files(folder: RunFolder) -> State:
    history = StoredHistory(folder)
    if not history.submissions:
        return State.PENDING
    if current_status(history).state in LIVE and processes.has_died(folder, history.submission):
        history.refresh()  # it may have recorded its end just before it exited
        state = current_status(history).state
        return State.FAILED if state in LIVE and processes.has_died(folder, history.submission) else state
    return current_status(history).state


def _look_at(path: str, state_of: StateOf) -> Awaited:
    folder = RunFolder(Path(path))
    try:
        return Awaited(folder.id, state_of(folder))
    except (UsageError, OSError):
        # A folder that cannot be read at the moment is not gone, and its run is still waited for.
        is_gone = folder.is_deleted and os.path.isdir(folder.path.parent)
        return Awaited(folder.id, None if is_gone else State.PENDING)


def first_unfinished(paths: Iterable[str], state_of: StateOf = _state_in_files) -> Awaited | None:
    """Return the first of these runs that has not succeeded."""
    looked_at = (_look_at(path, state_of) for path in paths)
    return next((each for each in looked_at if each.state not in SUCCEEDED), None)


def blocker_of(history: History, state_of: StateOf = _state_in_files) -> Awaited | None:
    """Return the run that keeps this one from its first start."""
    options = history.submission.options
    if history.attempts:
        return None
    # The items of a local map take turns, however the one ahead ends.
    ahead = (_look_at(path, state_of) for path in options.get("behind", []))
    return first_unfinished(options.get("after", []), state_of) or next((a for a in ahead if a.state in LIVE), None)
