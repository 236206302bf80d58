"""The handle on a run."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from notebook_slurm.backends import jobs
from notebook_slurm.client import controls
from notebook_slurm.client.outputs import Outputs
from notebook_slurm.client.watching.tracker import Tracker
from notebook_slurm.config import options as option_rules
from notebook_slurm.errors import RunFailed, UsageError
from notebook_slurm.store import checkpoints, states
from notebook_slurm.store.folder import RunFolder
from notebook_slurm.ui.views import curves, logs
from notebook_slurm.ui.views import summary as summaries

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


def _parent_if_there(path: str) -> Run | None:
    from notebook_slurm.client import finding

    try:
        return finding.open_run(RunFolder(Path(path)))
    except UsageError:
        return None


class Run:
    """Work that was submitted. All that it knows is in its folder, so any process can attach to it."""

    def __init__(self, tracker: Tracker) -> None:
        self.id = tracker.folder.id
        self.path = tracker.folder.path
        self.tracker = tracker
        self.outputs = Outputs(self.tracker.history)
        self._history = self.tracker.history

    def __repr__(self) -> str:
        return f"<Run {self.id}: {self.state}, job {self.job_id}, step {self.step:,}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """So that a job which runs after this one can be given it, and ask for its result."""
        from notebook_slurm.client import finding

        return finding.attach, (self.path,)

    @property
    def name(self) -> str:
        return self._history.spec.name

    @property
    def state(self) -> str:
        """pending, running, requeuing, paused, completed, stopped, failed or cancelled."""
        return self.tracker.refresh().state

    @property
    def job_id(self) -> str | None:
        """Slurm's id for the current job; for a local run, a process id."""
        self.tracker.refresh()
        return self._history.submission.job_id

    @property
    def attempt(self) -> int:
        """Counts from 1, and goes up each time the work starts again."""
        self.tracker.refresh()
        return max(len(self._history.attempts), 1)

    @property
    def step(self) -> int:
        """The latest optimizer step."""
        return self.tracker.progress().step

    @property
    def history(self) -> list[str]:
        """What has happened to the run, a line for each event."""
        with self.tracker.lock:
            self.tracker.refresh()
            return [text for _, text in sorted(self._history.notes, key=lambda note: note[0])]

    @property
    def checkpoints(self) -> list[Path]:
        """The run's own checkpoints, oldest first. Those of a ModelCheckpoint are where it puts them."""
        with self.tracker.lock:
            self.tracker.refresh()
            return [checkpoints.location(self.tracker.folder, each) for each in self._history.checkpoints.values()]

    @property
    def metrics(self) -> pd.DataFrame:
        """A row per step, with `step` and a column per metric."""
        from notebook_slurm.store.metrics.frame import to_frame

        with self.tracker.metrics() as metrics:
            return to_frame(metrics.series)

    def latest(self) -> dict[str, float]:
        """The last value of each metric."""
        with self.tracker.outlines() as outlines:
            return outlines.latest()

    def summary(self) -> summaries.Summary:
        """What the panel and `nbslurm show` say of the run."""
        tracker = self.tracker
        with tracker.lock:
            return summaries.summarise(self._history, tracker.status, tracker.job, tracker.stale, tracker.progress())

    def charts_version(self) -> object:
        """Changes whenever `charts` does, and is quick to ask for."""
        with self.tracker.lock:
            return self.tracker.progress().version, len(self._history.attempts), tuple(self._history.checkpoints)

    def charts(self) -> list[curves.Chart]:
        with self.tracker.outlines() as outlines, self.tracker.lock:
            self.tracker.refresh()
            own = curves.of_run(self._history, outlines)
        if (parent := self._history.spec.parent) and (run := _parent_if_there(parent[0])):
            return curves.branched(own, run.id, run.charts(), parent[1])
        return own

    def plot(self) -> Figure:
        """The metrics' curves."""
        from notebook_slurm.ui.views import charts

        return charts.figure(self.charts())

    def logs(self, rank: int | None = None) -> str:
        """All that one rank has printed, or that every rank has."""
        self.tracker.refresh()
        return logs.whole(self._history, rank)

    def wait(self, timeout: float | None = None) -> Run:
        """Until the run ends or is paused. Interrupting the wait leaves the job alone."""
        if not controls.wait_until(self.tracker, lambda: not self.tracker.is_live, timeout):
            raise TimeoutError(f"{self.id} is still {self.state} after {timeout} s.")
        return self

    def result(self, timeout: float | None = None) -> Any:
        """Wait, then return the function's value or, for a fit, the notebook's model with its trained weights."""
        status = self.wait(timeout).tracker.status
        if status.state in states.SUCCEEDED:
            return self._value()
        way_out = "run.resume() continues it" + "; run.load() gives its last weights" * bool(self.checkpoints)
        lines = [f"{self.id} {'failed' if status.state == 'failed' else 'is ' + status.state}: {status.reason}"]
        lines += [status.traceback.rstrip(), f"Logs are in {self.tracker.folder.logs}; {way_out}."]
        raise RunFailed("\n".join(filter(None, lines)))

    def _value(self) -> Any:
        return self.outputs.result()

    def load(self, model: Any = None, checkpoint: str | Path = "last") -> Any:
        """Put the weights of "last", "best" or a path into the notebook's model, or into `model`, and return it."""
        self.tracker.refresh()
        return self.outputs.load(model, checkpoint)

    def checkpoint(self) -> Path | None:
        """Save and keep training. Returns the file once it is whole, or None if the work's own handler saves."""
        before = self.checkpoints
        answer = controls.ask(self.tracker, "checkpoint")
        if answer:
            return self.tracker.folder.checkpoints / str(answer["value"]) if answer["value"] else None
        # The attempt ended first, and its own last save will do.
        if (saved := self.checkpoints) and saved[-1] not in before:
            return saved[-1]
        raise UsageError(f"Cannot checkpoint {self.id}: the run is {self.state}.")

    def requeue(self, **options: Any) -> None:
        """Save, go back to the queue, and continue. Options move or resize the run. Returns once it has saved."""
        controls.requeue(self.tracker, option_rules.parse(options))

    def pause(self) -> None:
        """Save and free the nodes."""
        controls.halt(self.tracker, "pause")

    def resume(self, **options: Any) -> None:
        """Continue a paused, stopped, failed or cancelled run from its last checkpoint."""
        from notebook_slurm.client.submit import session_choice

        changes = option_rules.parse(options)
        controls.resume(self.tracker, changes, lambda resolved: session_choice.offer(self._history, changes, resolved))

    def fork(
        self, model: Any = None, checkpoint: str | Path = "last", *, lr: float | None = None, **options: Any
    ) -> Run:
        """A new run that goes on from a checkpoint of this fit, with a changed model or learning rate.

        `model` defaults to the notebook's, as it is now. Options default to this run's.
        """
        from notebook_slurm.client.submit import fork as forks

        return forks.fork(self, model, checkpoint, lr, options)

    def stop(self) -> None:
        """Finish now and keep the result."""
        controls.halt(self.tracker, "stop")

    def cancel(self) -> None:
        """Drop the run now."""
        if self.tracker.refresh().reason == states.DELETED:
            jobs.cancel(self.tracker.folder, self._history.submission)
        elif self.state not in states.FINAL - {"paused"}:
            controls.halt(self.tracker, "cancel")

    def stacks(self) -> str:
        """Where each rank's Python is now, with its loader workers and trials. The work goes on."""
        answer = controls.ask(self.tracker, "stacks")
        if answer is None:
            raise UsageError(f"Cannot show the stacks of {self.id}: the run is {self.state}.")
        return str(answer["value"])

    def signal(self, name: str | int, rank: int | None = None) -> str:
        """Send a signal to the work's own handler, on one rank or all. Returns what became of it."""
        name = option_rules.signal_name(name)
        if rank is not None:
            logs.require_rank(self._history, rank)
        answer = controls.ask(self.tracker, "signal", name=name, rank=rank and int(rank))
        return str(answer["value"]) if answer else f"{name} was not delivered: the run is {self.state}"
