"""The handle on a run."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from notebook_slurm.client import controls
from notebook_slurm.client.watching import trackers
from notebook_slurm.client.watching.tracker import Tracker
from notebook_slurm.config import options as option_rules
from notebook_slurm.errors import RunFailed, UsageError
from notebook_slurm.lifecycle.states import SUCCEEDED, Action, Cause, State
from notebook_slurm.store import checkpoints
from notebook_slurm.store.folder import RunFolder
from notebook_slurm.ui.views import curves, logs
from notebook_slurm.ui.views import summary as summaries

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


def _parent_if_there(path: str) -> Run | None:
    try:
        return Run.of(trackers.of_folder(RunFolder(Path(path))))
    except UsageError:
        return None


class Run:
    """Work that was submitted, with its state, its results and its controls.

    `run.id` names it, and all that it knows is in its folder, `run.path`. So the job needs no kernel, and
    `ns.attach(run.id)` brings the run back in any process.

    A control that does not apply in the run's state raises UsageError. `checkpoint`, `requeue`, `pause` and `stop` also
    do so for running work that has no way to save. Work can save if it fits with Lightning, loops over `job.steps`, or
    has a `save_signal`. A sweep always can.
    """

    def __init__(self, tracker: Tracker) -> None:
        self.id = tracker.folder.id
        self.path = tracker.folder.path
        self.tracker = tracker
        self.outputs = tracker.outputs
        self._history = tracker.history

    @classmethod
    def of(cls, tracker: Tracker) -> Self:
        """Return this process's one handle on the run that a tracker follows. Users call `ns.attach`."""
        with tracker.lock:
            tracker.handle = tracker.handle or cls(tracker)
            return cast(Self, tracker.handle)

    @classmethod
    def _at(cls, path: Path) -> Self:
        return cls.of(trackers.find(path))

    def __repr__(self) -> str:
        return f"<Run {self.id}: {self.state}, job {self.job_id}, step {self.step:,}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as its folder, so that a job which runs after this one can be given it and ask for its result."""
        return self._at, (self.path,)

    @property
    def name(self) -> str:
        """The `name` option, or else the name of the model, function or script."""
        return self._history.spec.name

    @property
    def state(self) -> str:
        """One of "pending", "running", "requeuing", "paused", "completed", "stopped", "failed" and "cancelled"."""
        return self.tracker.refresh().state.value

    @property
    def job_id(self) -> str | None:
        """Slurm's id for the run's current job. For a local run it is a process id."""
        self.tracker.refresh()
        return self._history.submission.job_id

    @property
    def attempt(self) -> int:
        """How often the work has been started. It counts from 1, and goes up with each requeue and each resume."""
        self.tracker.refresh()
        return max(len(self._history.attempts), 1)

    @property
    def step(self) -> int:
        """The latest step that the run has reported: a fit counts optimizer steps, and a sweep ended trials."""
        return self.tracker.progress().step

    @property
    def history(self) -> list[str]:
        """What has happened to the run, with a line for each event, oldest first."""
        self.tracker.refresh()
        return [text for _, text in self.tracker.notes]

    @property
    def checkpoints(self) -> list[Path]:
        """The run's own checkpoints, oldest first. Those of your ModelCheckpoint are where it puts them."""
        with self.tracker.lock:
            self.tracker.refresh()
            return [checkpoints.location(self.tracker.folder, each) for each in self._history.checkpoints.values()]

    @property
    def metrics(self) -> pd.DataFrame:
        """A DataFrame of what the run has logged: a row for each step, with `step` and a column for each metric."""
        from notebook_slurm.store.metrics.frame import to_frame

        with self.tracker.metrics() as metrics:
            return to_frame(metrics.series)

    def latest(self) -> dict[str, float]:
        """Return the last value of each metric, by name."""
        with self.tracker.outlines() as outlines:
            return outlines.latest()

    def summary(self) -> summaries.Summary:
        """Return what the panel and `nbslurm show` say of the run: its state, the reason for it, and its progress."""
        tracker = self.tracker
        blocker = trackers.blocker_of(tracker)
        with tracker.lock:
            progress = tracker.progress()
            return summaries.summarise(self._history, tracker.status, tracker.job, tracker.stale, progress, blocker)

    def charts_version(self) -> object:
        """Return a value that changes whenever `charts` does, and is quick to ask for."""
        with self.tracker.lock:
            return self.tracker.progress().version, len(self._history.attempts), tuple(self._history.checkpoints)

    def charts(self) -> list[curves.Chart]:
        """Return the lines of each chart that the panel and `plot` draw."""
        with self.tracker.outlines() as outlines, self.tracker.lock:
            self.tracker.refresh()
            own = curves.of_run(self._history, outlines)
        if (parent := self._history.spec.parent) and (run := _parent_if_there(parent[0])):
            return curves.branched(own, run.id, run.charts(), parent[1])
        return own

    def plot(self) -> Figure:
        """Return a matplotlib figure with the curves of the run's metrics."""
        from notebook_slurm.ui.views import charts

        return charts.figure(self.charts())

    def logs(self, rank: int | None = None) -> str:
        """Return all that the ranks have printed in every attempt, or with `rank`, what that one has printed."""
        self.tracker.refresh()
        return logs.read_all(self._history, rank)

    def wait(self, timeout: float | None = None) -> Self:
        """Wait until the run has ended or is paused, and return it. Interrupting the wait leaves the job alone.

        This raises TimeoutError after `timeout` seconds.
        """
        if not controls.wait_until(self.tracker, lambda: not self.tracker.is_live, timeout):
            stale = self.summary().stale
            remark = f" That may be stale: {stale}." if stale else ""
            raise TimeoutError(f"{self.id} is still {self.state} after {timeout} s.{remark}")
        return self

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the run to end, and return its result.

        A fit gives your model with its trained weights, and a function gives its value. A cell gives the value of its
        last expression, and assigns its `out` variables. A sweep gives Ray's `ResultGrid`, and a script gives None.

        This raises RunFailed, with the job's traceback, if the run has failed, is paused or was cancelled, and
        TimeoutError after `timeout` seconds.
        """
        status = Run.wait(self, timeout).tracker.status  # a session's own wait is only for its start
        if status.state in SUCCEEDED:
            return self._value()
        if status.cause is Cause.FOLDER_DELETED or self._history.traits.hosts_runs:  # neither can be resumed
            raise RunFailed(f"{self.id} is {status.state}: {status.reason}")
        way_out = "run.resume() continues it"
        if self.checkpoints and self._history.traits.result_is_model:
            way_out += "; run.load() gives its last weights"
        what = "failed" if status.state is State.FAILED else f"is {status.state}"
        lines = [f"{self.id} {what}: {status.reason}", status.traceback.rstrip()]
        lines.append(f"Logs are in {self.tracker.folder.logs}; {way_out}.")
        raise RunFailed("\n".join(filter(None, lines)))

    def _value(self) -> Any:
        return self.outputs.result()

    def load(self, model: Any = None, checkpoint: str | Path = "last") -> Any:
        """Put a checkpoint's weights into your model, or into `model`, and return that. The run may still be going.

        `checkpoint` is "last", "best", or a path such as one of `run.checkpoints`.
        """
        self.tracker.refresh()
        return self.outputs.load(model, checkpoint)

    def checkpoint(self) -> Path | None:
        """Save a checkpoint and keep training. Return its path once it is whole.

        This returns None for work that saves by itself, through its `save_signal`.
        """
        before = self.checkpoints
        if answer := controls.ask(self.tracker, Action.CHECKPOINT):
            return self.tracker.folder.checkpoints / answer.value if answer.value else None
        # The attempt ended first, and its own last save will do.
        if (saved := self.checkpoints) and saved[-1] not in before:
            return saved[-1]
        raise UsageError(f"Cannot checkpoint {self.id}: the run is {self.state}.")

    def requeue(self, **options: Any) -> None:
        """Save, go back to the queue, and continue from there. This returns once the run is back in the queue.

        Options move or resize the run, as in `run.requeue(partition="long", time="2d")`.
        """
        controls.requeue(self.tracker, option_rules.parse(options))

    def pause(self) -> None:
        """Save and free the nodes, or leave the queue. This returns once that is done, and `resume()` continues."""
        controls.pause_or_stop(self.tracker, Action.PAUSE)

    def resume(self, **options: Any) -> None:
        """Continue a paused, stopped, failed or cancelled run from its last checkpoint, in a new job.

        Options replace those of the job before, as in `run.resume(mem="64G")`.
        """
        controls.resume(self.tracker, option_rules.parse(options))

    def fork(
        self, model: Any = None, checkpoint: str | Path = "last", *, lr: float | None = None, **options: Any
    ) -> Run:
        """Return a new run that goes on from a checkpoint of this fit, with a changed model or learning rate.

        `model` is the notebook's, as it is now, unless you give one. `checkpoint` is "last", "best" or a path, and `lr`
        is the new learning rate. The fork asks for the same resources as this run unless the options say otherwise.
        `max_epochs` and `max_steps` count from the start of this run, not from the checkpoint.
        """
        from notebook_slurm.client.submit.fork import submit_fork

        tracker = submit_fork(self.tracker, model, checkpoint, lr, options)
        return cast(Run, tracker and Run.of(tracker))  # a dry run gives None

    def stop(self) -> None:
        """Finish the run now, and keep what it has reached as its result.

        A run that has not made a step yet has nothing to keep, and ends as cancelled.
        """
        controls.pause_or_stop(self.tracker, Action.STOP)

    def cancel(self) -> None:
        """Drop the run now. A running job gets ten seconds to save, so that `resume()` can still continue it.

        This does not wait for the job to exit, and leaves a run that has completed, stopped or failed as it is.
        """
        controls.cancel(self.tracker)

    def stacks(self) -> str:
        """Return where each rank's Python is now, with its loader workers and trials. The work goes on."""
        answer = controls.ask(self.tracker, Action.STACKS)
        if answer is None:
            raise UsageError(f"Cannot show the stacks of {self.id}: the run is {self.state}.")
        return str(answer.value)

    def signal(self, name: str | int, rank: int | None = None) -> str:
        """Send a signal, such as "USR1", to the work's own handler on one rank or on all. Return what became of it."""
        name = option_rules.signal_name(name)
        if rank is not None:
            logs.require_rank(self._history, rank)
        answer = controls.ask(self.tracker, Action.SIGNAL, signal=name, rank=None if rank is None else int(rank))
        return str(answer.value) if answer else f"{name} was not delivered: the run is {self.state}"
