"""`Sweep`, through which the user follows and controls a run of Ray Tune."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from notebook_slurm.client import controls
from notebook_slurm.client.run import Run
from notebook_slurm.client.watching.tracker import Tracker
from notebook_slurm.errors import UsageError, did_you_mean
from notebook_slurm.lifecycle.states import Action, State
from notebook_slurm.payload import code_copy, trainers
from notebook_slurm.store.trials import Trial, Trials, locate
from notebook_slurm.ui.views import curves

if TYPE_CHECKING:
    import pandas as pd
    from ray.tune import ResultGrid


class Sweep(Run):
    """A run of Ray Tune, as `ns.tune` and `%slurm_tune` return it.

    A sweep is a `Run`, so it can be paused, resumed and cancelled as a whole. Its `step` counts the trials that have
    ended. Look at `trials` and `metrics` at any time, take `best_config` and `load()` for the best trial so far, and
    call `result()` to wait for Ray's `ResultGrid`. None of these starts Ray in the kernel.
    """

    def __init__(self, tracker: Tracker) -> None:
        super().__init__(tracker)
        self._trials = Trials(tracker.folder.trials)

    def read_trials(self) -> Trials:
        """Return the records that `trials` and the panel are made from. Hold `tracker.lock` while you read them."""
        with self.tracker.lock:
            self._trials.refresh()
            return self._trials

    @property
    def trials(self) -> pd.DataFrame:
        """A DataFrame with a row for each trial.

        The columns are `trial_id`, `state`, `iteration` (how many results it has reported), the last value of each
        metric, `host`, `error`, and its config under `config/`. The state is pending, running, paused, completed,
        stopped, failed or, while the sweep itself is not running, interrupted.
        """
        import pandas as pd

        with self.tracker.lock:
            is_running = self.state == State.RUNNING
            rows = [
                {"trial_id": trial.id, "state": trial.shown_state(is_running).value, "iteration": trial.iteration}
                | {name: trial.latest(name) for name in trial.series}
                | {"config": trial.config, "host": trial.host, "error": trial.cause or None}
                for trial in self.read_trials().each.values()
            ]
        return pd.json_normalize(rows, sep="/") if rows else pd.DataFrame(columns=["trial_id", "state", "iteration"])

    @property
    def metrics(self) -> pd.DataFrame:
        """A DataFrame with a row for each result that a trial has reported.

        The columns are `trial_id`, `step` (which counts that trial's results from 1), and one for each metric.
        """
        import pandas as pd

        rows: dict[tuple[str, int], dict[str, Any]] = {}
        with self.tracker.lock:
            for trial in self.read_trials().each.values():
                for name, series in trial.series.items():
                    for step, value in zip(series.steps, series.values, strict=True):
                        rows.setdefault((trial.id, step), {"trial_id": trial.id, "step": step}).setdefault(name, value)
        return pd.DataFrame(list(rows.values()), columns=None if rows else ["trial_id", "step"])

    def latest(self) -> dict[str, float]:
        """Return the best trial's last value of each metric, or an empty dict if there is no best trial yet."""
        with self.tracker.lock:
            best = self.read_trials().ranked()[:1]
            return {name: series.values[-1] for trial in best for name, series in trial.series.items() if series.values}

    def charts_version(self) -> object:
        """Return a value that changes whenever `charts()` would."""
        return self.read_trials().version

    def charts(self) -> list[curves.Chart]:
        """Return what `plot()` draws: a chart for each metric, with a line for each trial."""
        with self.tracker.lock:
            return curves.of_trials(self.read_trials())

    def _best(self) -> Trial:
        with self.tracker.lock:
            trials = self.read_trials()
            if ranked := trials.ranked():
                return ranked[0]
            if len(trials.each) == 1 and trials.metric is None:
                return next(iter(trials.each.values()))
        if trials.each and trials.metric is None:
            raise UsageError(f"{self.id} has no best trial, because it was given no metric and mode.")
        raise UsageError(f"No trial of {self.id} has reported {trials.metric or 'a result'} yet.")

    def _config_of(self, trial: Trial) -> dict[str, Any]:
        self.tracker.folder.require_own()
        config: dict[str, Any] = self.outputs.unpickle(self.tracker.folder.experiment / trial.id / "config.pkl")
        return config

    @property
    def best_config(self) -> dict[str, Any]:
        """The config of the best trial so far.

        Trials are compared by the last value of the sweep's metric that each has reported, and those that failed are
        left out. Raises `UsageError` if no trial has reported the metric yet.
        """
        return self._config_of(self._best())

    def stop_trial(self, trial_id: str) -> None:
        """End one trial and free its CPUs and GPUs for the next, even if it hangs.

        `trial_id` is a value of `sweep.trials["trial_id"]`. The trial keeps its results, and its state becomes stopped.
        """
        if trial_id not in (known := self.read_trials().each):
            raise UsageError(f"{self.id} has no trial {trial_id}.{did_you_mean(str(trial_id), known)}")
        if controls.ask(self.tracker, Action.STOP_TRIAL, trial=trial_id) is None:
            raise UsageError(f"Cannot stop trial {trial_id} of {self.id}: the sweep is {self.state}.")

    def _locate(self, stored: str) -> Path:
        return locate(stored, self.tracker.folder.experiment, self._trials.each)

    def _value(self) -> ResultGrid:
        from notebook_slurm.frameworks.ray import private

        self.tracker.folder.require_own()
        if not (trials := self.read_trials()).each:
            raise UsageError(f"{self.id} was stopped before its first trial.")
        with code_copy.borrowed(self.tracker.folder.code):
            return private.read_results(self.tracker.folder.experiment, trials.metric, trials.mode, self._locate)

    def _model_for(self, trial: Trial) -> Any:
        """Return a new, untrained model of the class that the trials fitted, built from this trial's config."""
        way_out = "build it and pass it: sweep.load(model), with the arguments in sweep.best_config"
        if self._history.trial_model is None:
            raise UsageError(
                f"The trials of {self.id} did not fit with Lightning, so their model is unknown; {way_out}."
            )
        module, name = self._history.trial_model.module, self._history.trial_model.name
        with code_copy.borrowed(self.tracker.folder.code):
            kind: Any = getattr(importlib.import_module(module), name, None) if module != "__main__" else None
        kind = kind or next((each for each in self.outputs.definitions() if each.__name__ == name), None)
        try:
            return trainers.build_model(kind, self._config_of(trial))
        except TypeError as error:
            raise UsageError(f"{name} cannot be built from the config alone ({error}); {way_out}.") from None

    def load(self, model: Any = None, checkpoint: str | Path = "best") -> Any:
        """Return the best trial's model, with the weights of the last checkpoint that it reported.

        The model is built from the trial's config. If it cannot be, or if the trials did not use Lightning, build it
        yourself and pass it as `model`. For other weights, give a trial's id or a path as `checkpoint`.
        """
        self.tracker.refresh()
        trial = self._best() if checkpoint in ("best", "last") else self.read_trials().each.get(str(checkpoint))
        if trial and trial.checkpoint is None:
            raise UsageError(f"Trial {trial.id} has reported no checkpoint; TuneReportCheckpointCallback does that.")
        path = self._locate(trial.checkpoint) if trial and trial.checkpoint else Path(checkpoint)
        if path.is_dir():
            files = [file for file in path.iterdir() if file.is_file() and not file.name.startswith(".")]
            if len(files) != 1:
                raise UsageError(f"{path} holds {len(files)} files; name the one with the weights as `checkpoint`.")
            path = files[0]
        return self.outputs.load(self._model_for(trial or self._best()) if model is None else model, path)
