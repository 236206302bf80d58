"""A sweep's trials: the records of trials.jsonl, which the sweep's driver writes, and what they add up to."""

import math
import os
from collections.abc import Container
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

import msgspec

from notebook_slurm.store.files import lines
from notebook_slurm.store.metrics import Series


class TrialState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    PAUSED = "paused"  # by the scheduler, to let another trial run
    COMPLETED = "completed"
    STOPPED = "stopped"  # by the scheduler, the `stop` option or the user
    FAILED = "failed"
    INTERRUPTED = "interrupted"  # never recorded: it is how a running trial is shown while its sweep has no job

    @property
    def has_ended(self) -> bool:
        return self in (TrialState.COMPLETED, TrialState.STOPPED, TrialState.FAILED)


class AttemptBegan(msgspec.Struct, frozen=True):
    """An attempt has begun. Earlier trials that it does not know are no longer part of the sweep."""

    known: list[str]
    metric: str | None
    mode: str | None


class StateChanged(msgspec.Struct, frozen=True, omit_defaults=True):
    id: str
    state: TrialState
    config: dict[str, Any]  # what JSON cannot hold is there as text
    cause: str = ""
    traceback: str = ""


class ResultReported(msgspec.Struct, frozen=True):
    id: str
    iteration: int
    host: str
    values: dict[str, float]


class CheckpointReported(msgspec.Struct, frozen=True):
    id: str
    checkpoint: str  # as `path_to_store` gives it


TrialRecord = AttemptBegan | StateChanged | ResultReported | CheckpointReported
# A stored line does not name its type. Each type has one field that the others lack.
_TYPES_BY_FIELD: dict[str, type[TrialRecord]] = {
    "values": ResultReported,
    "checkpoint": CheckpointReported,
    "state": StateChanged,
    "known": AttemptBegan,
}


def append(path: Path, records: list[TrialRecord]) -> None:
    lines.append(path, *map(msgspec.to_builtins, records))


def _parse(line: lines.Record) -> TrialRecord | None:
    """Return the record on a line, or None for a kind of record that only a later version knows."""
    for name, record_type in _TYPES_BY_FIELD.items():
        if name in line:
            try:
                return msgspec.convert(line, record_type)
            except msgspec.ValidationError:
                return None
    return None


def path_to_store(path: str, experiment: Path) -> str:
    """Return a trial's path in a form that stays right when the run's folder is moved."""
    if Path(path).is_relative_to(experiment):
        return str(Path(path).relative_to(experiment))
    return path


def locate(stored: str, experiment: Path, trial_ids: Container[str]) -> Path:
    """Return where a trial's file is now. Ray and format 2 store the absolute path at which it was written."""
    path = experiment / stored
    for place in reversed(range(1, len(path.parts))):
        if path.parts[place - 1] == experiment.name and path.parts[place] in trial_ids:
            moved = experiment.joinpath(*path.parts[place:])
            # A function may have given Ray Train a folder of the same shape outside the run's.
            is_only_elsewhere = not os.path.exists(moved) and os.path.exists(path)
            return path if is_only_elsewhere else moved
    return path


@dataclass
class Trial:
    id: str
    state: TrialState = TrialState.PENDING
    config: dict[str, Any] = field(default_factory=dict)
    host: str = ""
    iteration: int = 0
    checkpoint: str | None = None  # its last one; `locate` finds it
    cause: str = ""
    traceback: str = ""
    series: dict[str, Series] = field(default_factory=dict)

    def shown_state(self, sweep_is_running: bool) -> TrialState:
        if self.state is TrialState.RUNNING and not sweep_is_running:
            return TrialState.INTERRUPTED
        return self.state

    def latest(self, metric: str) -> float | None:
        series = self.series.get(metric)
        return series.values[-1] if series and series.values else None


class Trials:
    """The trials of a sweep as of the last `refresh`, in the order in which they were created."""

    def __init__(self, path: Path) -> None:
        self._file = lines.Follower(path)
        self.each: dict[str, Trial] = {}
        self.metric: str | None = None
        self.mode: str | None = None
        self.version = 0  # goes up with every record

    def refresh(self) -> None:
        for line in self._file.records():
            if (record := _parse(line)) is not None:
                self.version += 1
                self._apply(record)

    def _apply(self, record: TrialRecord) -> None:
        if isinstance(record, AttemptBegan):
            known = set(record.known)
            self.each = {trial.id: trial for trial in self.each.values() if trial.id in known}
            self.metric, self.mode = record.metric, record.mode
            return
        trial = self.each.setdefault(record.id, Trial(record.id))
        match record:
            case StateChanged():
                trial.state, trial.config = record.state, record.config
                trial.cause, trial.traceback = record.cause, record.traceback
            case CheckpointReported():
                trial.checkpoint = record.checkpoint
            case ResultReported():
                trial.iteration, trial.host = record.iteration, record.host
                for name, value in record.values.items():
                    series = trial.series.setdefault(name, Series())
                    series.drop_after(trial.iteration)  # the trial may have gone back to a checkpoint
                    series.put(trial.iteration, value)

    def ranked(self) -> list[Trial]:
        """Return the trials from best to worst by the metric's last value, without those that failed or gave NaN."""
        if self.metric is None:
            return []
        scores: dict[str, float] = {}
        for trial in self.each.values():
            score = trial.latest(self.metric)
            if trial.state is not TrialState.FAILED and score is not None and not math.isnan(score):
                scores[trial.id] = score
        return [self.each[trial_id] for trial_id in sorted(scores, key=scores.__getitem__, reverse=self.mode == "max")]
