"""Deletes the checkpoints that trials have reported and that nothing needs any more.

A checkpoint is needed if it is its trial's last or best, if an unfinished trial started from it, if the scheduler holds
it (PBT hands one trial's checkpoint to another), or if any of that was so in a snapshot that still exists. Ray's own
`num_to_keep` knows nothing of the last three.
"""

import math
import shutil
import sys
import zipfile
from collections.abc import Iterable
from pathlib import Path

from notebook_slurm.frameworks.ray import private
from notebook_slurm.frameworks.ray.saving import snapshots


def _name(checkpoint: str) -> str:
    """Return a checkpoint's path from its trial's folder on, which stays the same when the run is moved."""
    return "/".join(Path(checkpoint).parts[-2:])


class Pruner:
    def __init__(self, controller: private.Controller, snapshot_folder: Path, metric: str | None, mode: str | None):
        self._controller, self._snapshot_folder = controller, snapshot_folder
        self._metric, self._mode = metric, mode
        self._from_earlier_attempts = {
            _name(path) for trial in controller.trials for path in private.checkpoints_of(trial, metric)
        }
        self._needed_by_snapshot: dict[Path, set[str]] = {}
        self._needed_by_newest_snapshot: set[str] = set()  # whose file may not have appeared yet

    def _last_and_best(self, trial: private.RayTrial) -> list[str]:
        scores = private.checkpoints_of(trial, self._metric)
        kept = list(scores)[-1:]
        if scored := [path for path, score in scores.items() if not math.isnan(score)]:
            best = max if self._mode == "max" else min
            kept.append(best(scored, key=scores.__getitem__))
        if trial.checkpoint:  # under PBT it may be another trial's
            kept.append(trial.checkpoint.path)
        return kept

    def _needed_now(self, in_use: Iterable[str]) -> set[str]:
        paths = [*in_use, *self._controller.checkpoints_held_by_scheduler()]
        for trial in self._controller.trials:
            paths += self._last_and_best(trial)
        return set(map(_name, paths))

    def keep_for_snapshot(self, in_use: Iterable[str]) -> list[str]:
        """Return the checkpoints that a snapshot taken now needs. They are kept as long as that snapshot is."""
        self._needed_by_newest_snapshot = self._needed_now(in_use)
        return sorted(self._needed_by_newest_snapshot)

    def _read_needs(self, snapshot: Path) -> set[str]:
        try:
            listed = snapshots.read_ledger(snapshot).checkpoints
        except FileNotFoundError:  # the leader has just replaced it with a newer one
            return set()
        except (zipfile.BadZipFile, KeyError, ValueError, NotImplementedError):  # it is damaged
            listed = None
        # A snapshot that does not say what it needs may need anything that was there when this attempt began.
        return self._from_earlier_attempts if listed is None else set(listed)

    def _needed_by_snapshots(self) -> set[str]:
        """Go by the files, since a save may fail, and the leader decides which snapshots stay."""
        try:
            files = [path for path in self._snapshot_folder.iterdir() if path.suffix == snapshots.SUFFIX]
        except FileNotFoundError:  # the folder was purged
            files = []
        known = self._needed_by_snapshot
        self._needed_by_snapshot = {path: known[path] if path in known else self._read_needs(path) for path in files}
        return self._needed_by_newest_snapshot.union(*self._needed_by_snapshot.values())

    def prune(self, in_use: Iterable[str]) -> None:
        """Delete what is not needed. `in_use` are the checkpoints that unfinished trials started from."""
        try:
            needed = self._needed_now(in_use) | self._needed_by_snapshots()
            for trial in self._controller.trials:
                for path in private.checkpoints_of(trial, self._metric):
                    if _name(path) not in needed:
                        self._delete(trial, path)
        except OSError as error:  # what is left is deleted next time
            print(f"The trials' old checkpoints cannot be deleted at the moment: {error}", file=sys.stderr)

    def _delete(self, trial: private.RayTrial, path: str) -> None:
        # A copy of a run's folder may still name the original's files.
        if Path(path).parent == Path(trial.path) and Path(path).exists():
            shutil.rmtree(path)
        self._controller.forget_checkpoint(trial, path)
