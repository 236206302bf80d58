"""Finds the user's runs. A process has one tracker for each folder."""

import threading
from contextlib import suppress
from pathlib import Path

from notebook_slurm.backends import awaited
from notebook_slurm.backends.awaited import Awaited
from notebook_slurm.client.watching.tracker import Tracker
from notebook_slurm.client.watching.watcher import watcher
from notebook_slurm.config import settings
from notebook_slurm.errors import UsageError, did_you_mean
from notebook_slurm.lifecycle.states import LIVE, WAITING, State
from notebook_slurm.store import index
from notebook_slurm.store.folder import RunFolder

_known: dict[Path, Tracker] = {}
_lock = threading.Lock()


def of_folder(folder: RunFolder) -> Tracker:
    with _lock:
        if folder.path not in _known:
            _known[folder.path] = Tracker(folder)
        return _known[folder.path]


def count_opened() -> int:
    return len(_known)


def of_all_runs() -> list[Tracker]:
    """Return the trackers of all the user's runs, oldest first."""
    found = []
    for folder in index.folders(settings.default_root()):
        # One that is damaged, or is still being submitted, must not hide the others.
        with suppress(UsageError, OSError):
            found.append(of_folder(folder))
    return sorted(found, key=lambda tracker: tracker.history.spec.created)


def _awaited_by(trackers: list[Tracker]) -> list[Tracker]:
    found = []
    for path in {path for tracker in trackers for path in tracker.history.submission.options.get("after", [])}:
        with suppress(UsageError, OSError):  # `blocker_of` reports a run that cannot be opened
            found.append(of_folder(RunFolder(Path(path))))
    return found


def _live_among(trackers: list[Tracker]) -> list[Tracker]:
    return [tracker for tracker in trackers if tracker.refresh().state in LIVE]


def bring_up_to_date(trackers: list[Tracker]) -> None:
    """Ask Slurm about the live runs that it has not been asked about, and have them watched from now on."""
    live = _live_among(trackers)
    live += _live_among(_awaited_by(live))  # their states are the reasons why these wait
    watcher.query([tracker for tracker in live if not tracker.was_queried and not tracker.stale])
    for tracker in live:
        watcher.watch(tracker)


def blocker_of(tracker: Tracker) -> Awaited | None:
    """Return the run that keeps a waiting run from starting, in the state that this process knows it to be in."""

    def state_of(folder: RunFolder) -> State:
        other = of_folder(folder)
        if other.refresh().state in LIVE:
            watcher.watch(other)
        if folder.is_deleted:
            raise UsageError(f"{folder.path} has been deleted.")
        return other.status.state

    return awaited.blocker_of(tracker.history, state_of) if tracker.status.state in WAITING else None


def _by_key(key: str) -> Tracker:
    if "/" in key and (path := Path(key).expanduser().resolve()).is_dir():
        return of_folder(RunFolder(path))
    for folder in index.folders(settings.default_root()):
        if folder.id == key:
            return of_folder(folder)
    found = of_all_runs()
    for tracker in reversed(found):
        tracker.refresh()
        history = tracker.history
        if history.spec.name == key or any(each.job_id == key for each in history.submissions.values()):
            return tracker
    names = [name for tracker in found for name in (tracker.folder.id, tracker.history.spec.name)]
    newest = ", ".join(tracker.folder.id for tracker in found[:-6:-1])
    hint = did_you_mean(key, names) or (f" The newest are {newest}." if found else " You have no runs yet.")
    raise UsageError(f"No run has the id, name or job id {key}.{hint}")


def find(key: str | int | Path) -> Tracker:
    """Return the tracker of the run with this id, name, job id or folder, up to date."""
    tracker = _by_key(str(key.absolute() if isinstance(key, Path) else key))
    bring_up_to_date([tracker])
    return tracker
