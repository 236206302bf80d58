"""`nbslurm clean`: finds the old runs and the data files that no run uses, and deletes them."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from notebook_slurm.backends import job_script
from notebook_slurm.backends.slurm_tools import commands
from notebook_slurm.client import api
from notebook_slurm.client.run import Run
from notebook_slurm.client.watching import trackers
from notebook_slurm.client.watching.watcher import watcher
from notebook_slurm.config import settings
from notebook_slurm.errors import UsageError
from notebook_slurm.lifecycle import states
from notebook_slurm.lifecycle.states import State
from notebook_slurm.payload.data import files_in_use
from notebook_slurm.store import index
from notebook_slurm.store.files.lines import last_write
from notebook_slurm.store.folder import RunFolder
from notebook_slurm.ui.views.summary import span

DAMAGED = "damaged"
_MAY_GO_ON = states.LIVE | {State.PAUSED}


@dataclass
class Plan:
    runs: dict[Path, str] = field(default_factory=dict)  # each with its state
    data: list[Path] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # on what is left alone


def _roots() -> list[Path]:
    return index.roots(settings.default_root())


def _folders() -> list[RunFolder]:
    return [folder for root in _roots() for folder in files_in_use.folders_in(root)]


def _opened(folder: RunFolder) -> Run | None:
    try:
        folder.read_spec()
        return api.handle_of(trackers.of_folder(folder))
    except (UsageError, LookupError, TypeError, OSError):
        return None


def _state(folder: RunFolder) -> str:
    return run.state if (run := _opened(folder)) else DAMAGED


def _clusters_in_use() -> set[str | None]:
    """Return this host's own cluster, as None, and the others on which a job may still be ending."""
    recent = (run for run in map(_opened, _folders()) if run and (run.tracker.is_live or idle_seconds(run.path) < 3600))
    return {None} | {run.tracker.history.submission.cluster for run in recent if run.tracker.is_on_slurm}


def with_jobs() -> set[Path]:
    """Return the folders that a job may write to. That of a cancelled or damaged run may still be running."""
    queues = [commands.queue(cluster) for cluster in _clusters_in_use()] if commands.is_present() else []
    folders = {script.parent.parent for queue in queues for script, job in queue.items() if not job.has_ended}
    for process in psutil.process_iter(["cmdline"]):
        if job_script.ENTRY_POINT in (words := process.info["cmdline"] or [])[:-1]:
            folders.add(Path(words[words.index(job_script.ENTRY_POINT) + 1]))
    return folders


def idle_seconds(path: Path) -> float:
    folder = RunFolder(path)
    return time.time() - (last_write(folder.requests, folder.events) or last_write(path))


def _reasons_to_keep(folders: Iterable[RunFolder]) -> dict[Path, str]:
    reasons = dict.fromkeys(with_jobs(), "its job has not ended")
    for folder in folders:
        run = _opened(folder)
        if folder.path.is_symlink():
            reasons[folder.path] = "it is a link to another place"
        if run and run.state in states.LIVE:
            reasons[folder.path] = f"it is {run.state}; cancel it first"
        for awaited in (
            run.tracker.history.submission.options.get("after", []) if run and run.state in _MAY_GO_ON else []
        ):
            reasons[Path(awaited)] = f"{folder.id} follows it"
        start = run and run.tracker.history.submission.options.get("ckpt_path")
        if run and start and run.state in _MAY_GO_ON:
            for parent in Path(start).resolve().parents:
                reasons.setdefault(parent, f"{run.id} starts from its checkpoint")
    return reasons


def _unused_data(folders: Sequence[RunFolder], going: Iterable[Path]) -> list[Path]:
    gone = set(going)
    stores = {folder.data for folder in folders} | {RunFolder(root / "any").data for root in _roots()}
    unused = []
    for store in sorted(store for store in stores if store.is_dir() and not store.is_symlink()):
        used = files_in_use.names_in(each for each in files_in_use.folders_in(store.parent) if each.path not in gone)
        unused += [file for file in store.iterdir() if files_in_use.is_data_file(file) and file.name not in used]
    return unused


def _named(key: str, folders: Sequence[RunFolder]) -> RunFolder:
    for folder in folders:  # a damaged run cannot be attached
        if key == folder.id or Path(key).absolute() == folder.path:
            return folder
    (folder := trackers.find(key).folder).require_own()
    return folder


def plan(keys: Sequence[str], older_than: float) -> Plan:
    """Plan to delete the named runs or, with none named, those that ended at least `older_than` seconds ago."""
    folders, planned = _folders(), Plan()
    # A job that left no word is found to have ended.
    watcher.query([run.tracker for run in map(_opened, folders) if run and run.state in states.LIVE])
    reasons = _reasons_to_keep(folders)
    for folder in [_named(key, folders) for key in keys] or folders:
        state, reason = _state(folder), reasons.get(folder.path)
        if keys and reason:
            raise UsageError(f"{folder.id} is not deleted: {reason}.")
        if not keys and (state in states.LIVE or idle_seconds(folder.path) < older_than):
            continue
        if not keys and state in (State.PAUSED, DAMAGED):
            reason = reason or f"it is {state}; name it to delete it"
        if reason:
            planned.remarks.append(f"Keeping {folder.id}, {span(idle_seconds(folder.path))} old: {reason}.")
        else:
            planned.runs[folder.path] = state
    with files_in_use.removing(_roots()) as may_remove:
        if may_remove:
            planned.data = _unused_data(folders, planned.runs)
        else:
            planned.remarks.append("Keeping all data files: a run is being submitted.")
    return planned


def size(paths: Iterable[Path]) -> int:
    """Return what deleting them frees. Links are not followed, and a hard link counts once its last name goes."""
    files: list[Path] = []
    for path in paths:
        files += [Path(parent, name) for parent, _, names in os.walk(path) for name in names] or [path]
    found = [file.lstat() for file in files]
    names = Counter((each.st_dev, each.st_ino) for each in found)
    freed = {
        (each.st_dev, each.st_ino): each.st_size for each in found if names[each.st_dev, each.st_ino] >= each.st_nlink
    }
    return sum(freed.values())


def carry_out(planned: Plan) -> list[str]:
    """Delete what is planned. Return what was left after all, because of what has happened since."""
    left = []
    with files_in_use.removing(_roots()) as is_alone:
        reasons = _reasons_to_keep(folders := _folders())
        for path, state in planned.runs.items():
            folder = RunFolder(path)
            with folder.requests_lock():
                # What looks damaged may be in the middle of its submission.
                is_deleted = path not in reasons and _state(folder) == state and (is_alone or state != DAMAGED)
                if is_deleted:  # from here on it cannot be listed or resumed
                    folder.spec_file.unlink(missing_ok=True)
            if is_deleted:
                shutil.rmtree(path)
            else:
                left.append(f"Kept {folder.id}: {reasons.get(path, 'it may be in use again')}.")
        unused = set(_unused_data(folders, [])) if is_alone else set()
        for file in unused.intersection(planned.data):
            file.unlink()
        if kept := len(set(planned.data) - unused):
            left.append(f"Kept {kept} of the data files, which may be in use again.")
    return left
