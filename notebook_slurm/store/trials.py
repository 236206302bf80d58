"""A sweep's trials, as its driver records them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from notebook_slurm.store.lines import Follower
from notebook_slurm.store.metrics import Series


@dataclass
class Trial:
    id: str
    state: str = "pending"  # or running, paused, completed, stopped, failed
    config: dict[str, Any] = field(default_factory=dict)  # what JSON cannot hold is there as text
    host: str = ""
    iteration: int = 0
    checkpoint: str | None = None
    cause: str = ""
    traceback: str = ""
    series: dict[str, Series] = field(default_factory=dict)

    def shown_state(self, sweep_is_running: bool) -> str:
        return "interrupted" if self.state == "running" and not sweep_is_running else self.state

    def latest(self, metric: str) -> float | None:
        series = self.series.get(metric)
        return series.values[-1] if series and series.values else None


class Trials:
    def __init__(self, path: Path) -> None:
        self._file = Follower(path)
        self.each: dict[str, Trial] = {}
        self.metric: str | None = None
        self.mode: str | None = None
        self.version = 0

    def refresh(self) -> None:
        for record in self._file.records():
            self.version += 1
            if "known" in record:  # an attempt begins, with the trials that its checkpoint had
                self.each = {id: trial for id, trial in self.each.items() if id in record["known"]}
                self.metric, self.mode = record["metric"], record["mode"]
                continue
            trial = self.each.setdefault(record["id"], Trial(record["id"]))
            values = record.pop("values", {})
            vars(trial).update(record)
            for name, value in values.items():
                series = trial.series.setdefault(name, Series())
                series.drop_after(trial.iteration)  # it has gone back to a checkpoint
                series.put(trial.iteration, value)

    def ranked(self) -> list[Trial]:
        """Best first, by the last value of the metric. Failed trials and NaN are left out."""
        scored = [
            (score, trial)
            for trial in self.each.values()
            if self.metric and trial.state != "failed" and (score := trial.latest(self.metric)) is not None
            if score == score
        ]
        return [trial for _, trial in sorted(scored, key=lambda pair: pair[0], reverse=self.mode == "max")]
