"""The controls as buttons give them: each runs on a thread of its own and ends in a line for the user."""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from notebook_slurm.client.run import Run
from notebook_slurm.client.watching.watcher import watcher
from notebook_slurm.config import values
from notebook_slurm.config.options import MEMORY
from notebook_slurm.errors import NotebookSlurmError, SlurmError, UsageError
from notebook_slurm.lifecycle import states
from notebook_slurm.lifecycle.states import Cause, State
from notebook_slurm.store import usage
from notebook_slurm.ui.views.summary import Summary


class Control(NamedTuple):
    label: str
    icon: str
    tip: str


CONTROLS = {
    "checkpoint": Control("Checkpoint", "save", "Save and keep training"),
    "requeue": Control("Requeue", "refresh", "Save, go back to the queue, and continue"),
    "pause": Control("Pause", "pause", "Save and free the nodes"),
    "resume": Control("Resume", "play", "Continue from the last checkpoint"),
    "signal": Control("Signal", "bolt", "Send the chosen signal to the work's own handler"),
    "stop": Control("Stop", "stop", "Finish now and keep the result"),
    "cancel": Control("Cancel", "times", "Drop the run now"),
    "more_memory": Control(
        "Resume with more memory", "play", "Continue from the last checkpoint, with up to twice as much"
    ),
    "stacks": Control("Show stacks", "search", "Where each rank's Python is now; the work goes on"),
}
_AT_A_STEP = ("Checkpoint", "Requeue", "Pause", "Stop")
SIGNALS = ("USR1", "HUP", "INT", "QUIT")
_MEMORY_FACTORS = (2, 1.5, 1.25, 1.1)


def refusals(summary: Summary) -> dict[str, str | None]:
    """Return, for each control, why it does not apply, or None if it does."""
    lacked_memory = summary.cause is Cause.OUT_OF_MEMORY and not summary.local
    queued = {"requeue": "it is in the queue"} if summary.state in states.WAITING else {}
    return summary.refusals | queued | {"more_memory": None if lacked_memory else "the run did not run out of memory"}


def _resume_with_more_memory(run: Run) -> str:
    submission, used = run.tracker.history.submission, usage.latest(run.tracker.folder)
    name = next((name for name in MEMORY if name in submission.options), "mem")
    megabytes = values.megabytes(submission.options.get(name, 0))
    if not (megabytes := megabytes or int(used.memory / submission.nodes / 2**20 if used else 0)):
        raise UsageError('How much memory it had is not known; say how much it needs: run.resume(mem="64G").')
    for factor in _MEMORY_FACTORS:
        try:
            run.resume(**{name: (more := values.memory(math.ceil(megabytes * factor)))})
        except SlurmError as error:
            if factor == _MEMORY_FACTORS[-1] or error.is_temporary:
                raise
        else:
            break
    return f"Resumed with --{name.replace('_', '-')} {more}"


class ButtonActions:
    """The clicks on one run that are under way, and the last outcome. `version` changes whenever these do."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._lock = threading.Lock()
        self.busy: frozenset[str] = frozenset()  # by label
        self._message, self._said_in, self.has_failed = "", "", False
        self.stacks = ""
        self.version = 0

    @property
    def message(self) -> str:
        """The last outcome, until the run has ended in some other way."""
        state = self._run.tracker.status.state
        return "" if state in states.FINAL and state != self._said_in and not self.busy else self._message

    def control(self, action: str, signal: str = SIGNALS[0]) -> None:
        self.perform(CONTROLS[action].label, lambda: self._outcome(action, signal))

    def perform(self, label: str, act: Callable[[], str]) -> None:
        def in_thread() -> None:
            try:
                message, has_failed = act(), False
            except Exception as error:
                message = str(error) if isinstance(error, NotebookSlurmError) else f"{type(error).__name__}: {error}"
                has_failed = True
            with self._lock:
                self._say(message, has_failed, self.busy - {label})

        with self._lock:
            if label not in self.busy:
                is_saving = label in _AT_A_STEP and self._run.tracker.status.state is State.RUNNING
                message = f"{label} sent; it acts when the current step ends…" if is_saving else f"{label} sent…"
                self._say(message, False, self.busy | {label})
                threading.Thread(target=in_thread, name="notebook-slurm control", daemon=True).start()

    def _say(self, message: str, has_failed: bool, busy: frozenset[str]) -> None:
        self._message, self.has_failed, self.busy = message, has_failed, busy
        self._said_in = self._run.tracker.status.state
        self.version += 1
        watcher.watch(self._run.tracker)

    def _outcome(self, action: str, signal: str) -> str:
        run = self._run
        if action == "signal":
            return run.signal(signal)
        if action == "more_memory":
            return _resume_with_more_memory(run)
        returned: Any = getattr(run, action)()
        if action == "stacks":
            self.stacks = returned
            return f"Stacks taken at step {run.step:,}"
        if action == "checkpoint":
            return f"Saved {returned.name}" if returned else "The work's handler has run"
        if action == "requeue" and run.state in states.FINAL:
            return f"Not requeued: the run is {run.state}"
        if action in ("pause", "stop") and run.state == State.CANCELLED:
            return f"The run is cancelled: {run.tracker.status.reason}"
        done = f"{CONTROLS[action].label} done"
        return f"{done} at step {run.step:,}" if type(run) is Run else done


actions_of = functools.cache(ButtonActions)
