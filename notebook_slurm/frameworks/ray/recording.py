"""Writes each trial's state and results where the panel reads them."""

import json
import pickle
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.result import AUTO_RESULT_KEYS
from ray.tune.utils import flatten_dict

from notebook_slurm.frameworks.ray.relay import TrialFailed
from notebook_slurm.frameworks.ray.saving import Saving
from notebook_slurm.payload import results
from notebook_slurm.payload.packing import Definition
from notebook_slurm.runtime.worker.link import Link
from notebook_slurm.store import lines

_STATES = {"PENDING": "pending", "RUNNING": "running", "PAUSED": "paused", "TERMINATED": "completed", "ERROR": "failed"}
_RAYS_OWN = {*AUTO_RESULT_KEYS, "done", "should_checkpoint", "time_since_restore", "iterations_since_restore"}


def _as_json(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else getattr(value, "__name__", None) or repr(value)


def failure_of(trial: Any) -> dict[str, str]:
    pickled = Path(trial.pickled_error_file or "")
    error = pickle.loads(pickled.read_bytes()) if pickled.is_file() else Path(trial.error_file).read_text()
    if isinstance(cause := getattr(error, "cause", None), TrialFailed):
        return {"cause": cause.args[0], "traceback": cause.args[1]}
    summary = f"{type(cause).__name__}: {cause}" if cause else str(error).strip().rpartition("\n")[2]
    return {"cause": summary.partition("\n")[0][:500], "traceback": str(error)}


class Recorder(tune.Callback):
    def __init__(self, link: Link, saving: Saving, definitions: list[Definition]) -> None:
        self._link, self._saving, self._definitions = link, saving, definitions
        self._states: dict[str, str] = {}
        self.reported: set[str] = set()
        self.has_completed_one = False
        self._started: set[str] = set()
        self._unwritten: list[lines.Record] = []

    def begin(self, trials: list[Any], metric: str | None, mode: str | None) -> None:
        self._unwritten.append({"known": [trial.trial_id for trial in trials], "metric": metric, "mode": mode})
        self.reported.update(name for trial in trials for name in flatten_dict(trial.last_result))
        self._states = {trial.trial_id: trial.status for trial in trials if trial.is_finished()}

    def _add(self, trial: Any, **fields: Any) -> None:
        self._unwritten.append({"id": trial.trial_id, **fields})

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._saving.ordinals.setdefault(trial.trial_id, trials.index(trial))
        if trial.trial_id in self._started:
            self._saving.forget(trial.trial_id)
        self._started.add(trial.trial_id)

    def on_trial_result(
        self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        own = flatten_dict({name: value for name, value in result.items() if name not in (*_RAYS_OWN, "config")})
        values = {name: float(value) for name, value in own.items() if isinstance(value, Real)}
        self._add(trial, iteration=result["training_iteration"], host=result.get("hostname", ""), values=values)
        self.reported.update(values)
        if "checkpoint_path" in result:  # Ray Train keeps its own
            self._add(trial, checkpoint=result["checkpoint_path"])
        if result.get("done"):
            self._saving.stopped_early.append(trial.trial_id)

    def on_checkpoint(self, iteration: int, trials: list[Any], trial: Any, checkpoint: Any, **info: Any) -> None:
        self._add(trial, checkpoint=checkpoint.path)

    def record(self, trials: list[Any]) -> bool:
        """Returns whether a trial has ended since the last call."""
        has_ended = False
        for trial in trials:
            if self._states.get(trial.trial_id) == trial.status:
                continue
            self._states[trial.trial_id] = trial.status
            state = _STATES[trial.status]
            if state == "completed" and trial.trial_id in self._saving.stopped_early:
                state = "stopped"
            self.has_completed_one |= state == "completed"
            with suppress(OSError):
                (folder := self._link.folder.experiment / trial.trial_id).mkdir(parents=True, exist_ok=True)
                results.dump(trial.config, folder / "config.pkl", self._definitions)
            config = json.loads(json.dumps(trial.config, default=_as_json, skipkeys=True))
            self._add(trial, state=state, config=config, **(failure_of(trial) if state == "failed" else {}))
            if state not in ("pending", "running"):
                self._saving.forget(trial.trial_id)
            has_ended = has_ended or trial.is_finished()
        if self._unwritten:
            with suppress(OSError):  # a full disk: keep them for the next try
                lines.append(self._link.folder.trials, *self._unwritten)
                self._unwritten.clear()
        return has_ended
