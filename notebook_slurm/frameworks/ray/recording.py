"""Follows what Tune does with each trial, and records it in trials.jsonl."""

import json
import pickle
from numbers import Real
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.result import AUTO_RESULT_KEYS
from ray.tune.utils import flatten_dict

from notebook_slurm.frameworks.ray.messages import Failed
from notebook_slurm.frameworks.ray.private import RayTrial
from notebook_slurm.frameworks.ray.relay import TrialFailed
from notebook_slurm.frameworks.ray.saving import result_files
from notebook_slurm.frameworks.ray.saving.saver import Saver
from notebook_slurm.frameworks.ray.saving.snapshots import Ledger
from notebook_slurm.payload import results
from notebook_slurm.payload.packing import Definition
from notebook_slurm.runtime.worker.link import Link
from notebook_slurm.store import trials as trial_records
from notebook_slurm.store.trials import (
    AttemptBegan,
    CheckpointReported,
    ResultReported,
    StateChanged,
    TrialRecord,
    Trials,
    TrialState,
)

_STATE_BY_RAYS_STATUS = {
    "PENDING": TrialState.PENDING,
    "RUNNING": TrialState.RUNNING,
    "PAUSED": TrialState.PAUSED,
    "TERMINATED": TrialState.COMPLETED,
    "ERROR": TrialState.FAILED,
}
_ADDED_BY_RAY = {
    *AUTO_RESULT_KEYS,
    *("config", "done", "should_checkpoint", "time_since_restore", "iterations_since_restore"),
}


def _as_json(value: Any) -> Any:
    """Return a stand-in for a value of a config that JSON cannot hold."""
    if getattr(value, "shape", None) == ():
        return value.item()
    return getattr(value, "__name__", None) or repr(value)


def _error_of(trial: RayTrial) -> object:
    """Return the exception of a failed trial, or its text if Ray could not pickle it."""
    if trial.pickled_error_file and Path(trial.pickled_error_file).is_file():
        return pickle.loads(Path(trial.pickled_error_file).read_bytes())
    if trial.error_file and Path(trial.error_file).is_file():
        return Path(trial.error_file).read_text()
    return trial.get_error() or "Ray did not record why"  # it failed in an earlier attempt


def _failure_of(trial: RayTrial) -> Failed:
    error = _error_of(trial)
    cause = getattr(error, "cause", None)
    if isinstance(cause, TrialFailed):
        return Failed(*cause.args)
    summary = f"{type(cause).__name__}: {cause}" if cause else str(error).strip().rpartition("\n")[2]
    return Failed(summary.partition("\n")[0][:500], str(error))


class Recorder(tune.Callback):
    """Tune calls the `on_` methods, and does so before it calls its own loggers."""

    def __init__(self, link: Link, saver: Saver, ledger: Ledger, definitions: list[Definition]) -> None:
        self._link, self._saver, self._ledger, self._definitions = link, saver, ledger, definitions
        self.reported_metrics: set[str] = set()
        self.has_completed_a_trial = False
        self._recorded_status: dict[str, str] = {}  # Ray's, by trial
        self._started: set[str] = set()  # the trials that have started in this attempt
        self._reported: set[str] = set()  # and those that have reported in it
        self._unwritten_records: list[TrialRecord] = []
        self._unwritten_configs: dict[str, dict[str, Any]] = {}
        self._is_failing_to_write = False

    def begin(self, trials: list[RayTrial], recorded: Trials, metric: str | None, mode: str | None) -> None:
        self._unwritten_records.append(AttemptBegan([trial.trial_id for trial in trials], metric, mode))
        self.reported_metrics.update(name for trial in trials for name in flatten_dict(trial.last_result))
        ended = {trial.id for trial in recorded.each.values() if trial.state.has_ended}
        self._recorded_status = {
            trial.trial_id: trial.status for trial in trials if trial.is_finished() and trial.trial_id in ended
        }

    def on_trial_start(self, iteration: int, trials: list[RayTrial], trial: RayTrial, **info: object) -> None:
        if trial.trial_id in self._started:
            self._saver.forget(trial.trial_id)
        else:
            self._started.add(trial.trial_id)
            result_files.fetch(Path(trial.path), Path(trial.local_path))
        self._saver.trial_started(trial, trials.index(trial))

    def on_trial_result(
        self, iteration: int, trials: list[RayTrial], trial: RayTrial, result: dict[str, Any], **info: object
    ) -> None:
        number = result["training_iteration"]
        if trial.trial_id not in self._reported:
            self._reported.add(trial.trial_id)
            result_files.drop_rows_from(number, Path(trial.local_path))
        own = flatten_dict({name: value for name, value in result.items() if name not in _ADDED_BY_RAY})
        values = {name: float(value) for name, value in own.items() if isinstance(value, Real)}
        self._unwritten_records.append(ResultReported(trial.trial_id, number, result.get("hostname", ""), values))
        self.reported_metrics.update(values)
        if "checkpoint_path" in result:  # Ray Train keeps its own checkpoints
            self._add_checkpoint(trial, str(result["checkpoint_path"]))
        if result.get("done"):
            self._ledger.stopped_early.append(trial.trial_id)

    def on_checkpoint(
        self, iteration: int, trials: list[RayTrial], trial: RayTrial, checkpoint: tune.Checkpoint, **info: object
    ) -> None:
        self._add_checkpoint(trial, checkpoint.path)

    def _add_checkpoint(self, trial: RayTrial, path: str) -> None:
        stored = trial_records.path_to_store(path, self._link.folder.experiment)
        self._unwritten_records.append(CheckpointReported(trial.trial_id, stored))

    def record(self, trials: list[RayTrial]) -> bool:
        """Write what has happened since the last call, and return whether a trial has ended meanwhile."""
        changed = [trial for trial in trials if self._recorded_status.get(trial.trial_id) != trial.status]
        for trial in changed:
            self._add_state(trial)
        self._write()
        return any(trial.is_finished() for trial in changed)

    def _add_state(self, trial: RayTrial) -> None:
        self._recorded_status[trial.trial_id] = trial.status
        state = _STATE_BY_RAYS_STATUS[trial.status]
        if state is TrialState.COMPLETED and trial.trial_id in self._ledger.stopped_early:
            state = TrialState.STOPPED
        if state is TrialState.COMPLETED:
            self.has_completed_a_trial = True
        failure = _failure_of(trial) if state is TrialState.FAILED else Failed("", "")
        config = json.loads(json.dumps(trial.config, default=_as_json, skipkeys=True))
        self._unwritten_configs[trial.trial_id] = trial.config
        self._unwritten_records.append(StateChanged(trial.trial_id, state, config, failure.cause, failure.traceback))
        if state.has_ended or state is TrialState.PAUSED:
            self._saver.forget(trial.trial_id)

    def _write(self) -> None:
        """What cannot be written, as on a full disk, is kept for the next call."""
        try:
            self.write_or_raise()
        except OSError as error:
            if not self._is_failing_to_write:
                self._link.note(f"the trials' results cannot be recorded at the moment: {error}")
            self._is_failing_to_write = True
        else:
            self._is_failing_to_write = False

    def write_or_raise(self) -> None:
        # The configs come first, so that every trial that is listed has one.
        for trial_id, config in list(self._unwritten_configs.items()):
            folder = self._link.folder.experiment / trial_id
            folder.mkdir(parents=True, exist_ok=True)
            results.dump(config, folder / "config.pkl", self._definitions)
            del self._unwritten_configs[trial_id]
        if self._unwritten_records:
            trial_records.append(self._link.folder.trials, self._unwritten_records)
            self._unwritten_records.clear()
