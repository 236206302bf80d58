"""A snapshot is a checkpoint of the whole sweep: a zip file with Tune's state and what Tune leaves out of it."""

import io
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from notebook_slurm.frameworks.ray import private
from notebook_slurm.store.files.patience import retried

SAVED_FITS_FOLDER = "interrupted"  # in the trial's folder
SUFFIX = ".zip"
_LEDGER, _SCHEDULER, _RANDOM = "trials.json", "scheduler.pickle", "random.pickle"


class SavedFit(msgspec.Struct, omit_defaults=True):
    """The last save of one call of `Trainer.fit` in a trial."""

    path: str
    has_ended: bool
    next_batch: str | None = None  # a hash of the batch that followed the save


class SavedTrial(msgspec.Struct):
    """All that a function trial needs to come back to its last save."""

    fits: list[SavedFit]  # in the order of the calls
    iteration: int  # how many results it had reported
    memos: dict[str, Any]
    score: dict[str, float]  # the sweep's metric, as last reported
    started_from: str | None  # what `tune.get_checkpoint()` gave it, so that it takes the same way again


class Ledger(msgspec.Struct):
    """What the driver knows about the trials, and Tune does not. The keys are the trials' ids."""

    ordinals: dict[str, int] = {}  # each trial's place in the sweep, from which its seed is made
    stopped_early: list[str] = []
    saved: dict[str, SavedTrial] = {}
    # The trials' checkpoints that a resume from this snapshot needs. Format 2 does not list them.
    checkpoints: list[str] | None = None


@dataclass(frozen=True)
class Snapshot:
    ledger: Ledger
    scheduler: bytes
    random_streams: bytes | None  # format 2 did not save them
    tune_files: dict[str, bytes]  # by name

    def write(self, path: Path) -> None:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(_LEDGER, json.dumps(msgspec.to_builtins(self.ledger)))
            archive.writestr(_SCHEDULER, self.scheduler)
            if self.random_streams is not None:
                archive.writestr(_RANDOM, self.random_streams)
            for name, content in self.tune_files.items():
                archive.writestr(name, content)

    def put_back_tune_files(self, experiment: Path) -> None:
        """Make this the state that Tune resumes from. Tune's newer files go only once these are in place."""
        experiment.mkdir(exist_ok=True)
        for name, content in self.tune_files.items():
            (experiment / name).write_bytes(content)
        for path in private.state_files_in(experiment):
            if path.name not in self.tune_files:
                path.unlink()


def _open(path: Path) -> zipfile.ZipFile:
    # Read first, because zipfile reports some failed reads as a damaged archive.
    return zipfile.ZipFile(io.BytesIO(path.read_bytes()))


def _parse_ledger(text: bytes) -> Ledger:
    return msgspec.convert(json.loads(text), Ledger)  # msgspec's own parser refuses a score of NaN


def read_ledger(path: Path) -> Ledger:
    with _open(path) as archive:
        return _parse_ledger(archive.read(_LEDGER))


def read(path: Path) -> Snapshot:
    with retried(lambda: _open(path)) as archive:
        files = {Path(name).name: archive.read(name) for name in archive.namelist()}
    return Snapshot(_parse_ledger(files.pop(_LEDGER)), files.pop(_SCHEDULER), files.pop(_RANDOM, None), files)
