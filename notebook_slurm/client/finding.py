"""Finds the user's runs. A process has one `Run` for each folder."""

import threading
from contextlib import suppress
from pathlib import Path

from notebook_slurm.client.run import Run
from notebook_slurm.client.session import Session
from notebook_slurm.client.sweep import Sweep
from notebook_slurm.client.watching.tracker import Tracker
from notebook_slurm.client.watching.watcher import watcher
from notebook_slurm.config import settings
from notebook_slurm.errors import UsageError, did_you_mean
from notebook_slurm.store import index
from notebook_slurm.store.folder import RunFolder
from notebook_slurm.store.states import LIVE

_KINDS: dict[str, type[Run]] = {"tune": Sweep, "session": Session}
_known: dict[Path, Run] = {}
_lock = threading.Lock()


def open_run(folder: RunFolder) -> Run:
    with _lock:
        if folder.path not in _known:
            _known[folder.path] = _KINDS.get((tracker := Tracker(folder)).history.spec.kind, Run)(tracker)
        return _known[folder.path]


def count_opened() -> int:
    return len(_known)


def _all_runs() -> list[Run]:
    found = []
    for folder in index.folders(settings.default_root()):
        # One that is damaged, or is still being submitted, must not hide the others.
        with suppress(UsageError, OSError):
            found.append(open_run(folder))
    return sorted(found, key=lambda run: run.tracker.history.spec.created)


def _bring_up_to_date(found: list[Run]) -> None:
    live = [run.tracker for run in found if run.tracker.refresh().state in LIVE]
    watcher.query([tracker for tracker in live if not tracker.was_queried and not tracker.stale])
    for tracker in live:
        watcher.watch(tracker)


def runs() -> list[Run]:
    """All the user's runs, in every root, oldest first."""
    found = _all_runs()
    _bring_up_to_date(found)
    return found


def _by_key(key: str) -> Run:
    if "/" in key and (path := Path(key).expanduser().resolve()).is_dir():
        return open_run(RunFolder(path))
    for folder in index.folders(settings.default_root()):
        if folder.id == key:
            return open_run(folder)
    found = _all_runs()
    for run in reversed(found):
        run.tracker.refresh()
        if run.name == key or any(each.job_id == key for each in run.tracker.history.submissions.values()):
            return run
    names = [name for run in found for name in (run.id, run.name)]
    newest = ", ".join(run.id for run in found[:-6:-1])
    hint = did_you_mean(key, names) or (f" The newest are {newest}." if found else " You have no runs yet.")
    raise UsageError(f"No run has the id, name or job id {key}.{hint}")


def attach(key: str | int | Path | Run) -> Run:
    """A run by its id, its name (the newest of that name), its Slurm job id, or its folder."""
    run = key if isinstance(key, Run) else _by_key(str(key.absolute() if isinstance(key, Path) else key))
    _bring_up_to_date([run])
    return run
