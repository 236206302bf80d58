"""The panel's controls. A click starts a thread; its outcome is shown by the panel's one sender."""

import threading
import time
from collections.abc import Callable
from html import escape

import ipywidgets as widgets

from notebook_slurm.client.run import Run
from notebook_slurm.client.sweep import Sweep
from notebook_slurm.errors import NotebookSlurmError
from notebook_slurm.store import states
from notebook_slurm.views.summary import Summary

_CONFIRM_SECONDS = 5
_BUTTONS = {
    "checkpoint": ("Checkpoint", "save", "Save and keep training"),
    "requeue": ("Requeue", "refresh", "Save, go back to the queue, and continue"),
    "pause": ("Pause", "pause", "Save and free the nodes"),
    "resume": ("Resume", "play", "Continue from the last checkpoint"),
    "load": ("Load weights", "download", "Put the last checkpoint into the notebook's model"),
    "signal": ("Signal", "bolt", "Send the chosen signal to the work's own handler"),
    "stop": ("Stop", "stop", "Finish now and keep the result"),
    "cancel": ("Cancel", "times", "Drop the run now"),
}


class Buttons:
    def __init__(self, run: Run, wake: Callable[[], None]) -> None:
        self._run, self._wake = run, wake
        self._busy: set[str] = set()
        self._message = ""
        self._confirm_until = 0.0
        self._signal = widgets.Dropdown(options=["USR1", "HUP", "INT", "QUIT"], tooltip="Signal to send")
        self._buttons = {
            action: widgets.Button(description=label, icon=icon) for action, (label, icon, _) in _BUTTONS.items()
        }
        for action, button in self._buttons.items():
            button.on_click(lambda _, action=action: self._click(action))
        self._buttons["checkpoint"].button_style = "primary"
        self._buttons["load"].layout.display = None if run.tracker.history.spec.kind == "fit" else "none"
        self._buttons["stop"].add_class("nbslurm-apart")
        row = list(self._buttons.values())
        row.insert(row.index(self._buttons["signal"]), self._signal)
        self.row = widgets.HBox(row).add_class("nbslurm-controls")
        self.outcome = widgets.HTML()

    @property
    def is_waiting(self) -> bool:
        return bool(self._busy) or time.monotonic() < self._confirm_until

    def _click(self, action: str) -> None:
        if action == "cancel" and time.monotonic() > self._confirm_until:
            self._confirm_until = time.monotonic() + _CONFIRM_SECONDS
            self._wake()
        else:
            self._confirm_until = 0
            self.perform(_BUTTONS[action][0], lambda: self._outcome_of(action))

    def perform(self, label: str, act: Callable[[], str]) -> None:
        def in_thread() -> None:
            try:
                self._message = escape(act())
            except Exception as error:
                text = str(error) if isinstance(error, NotebookSlurmError) else f"{type(error).__name__}: {error}"
                self._message = f'<span class="nbslurm-error">{escape(text)}</span>'
            self._busy.discard(label)
            self._wake()

        if label not in self._busy:
            self._busy.add(label)
            self._message = f"{label} sent…"
            threading.Thread(target=in_thread, daemon=True).start()
        self._wake()

    def _outcome_of(self, action: str) -> str:
        run = self._run
        if action == "signal":
            return run.signal(self._signal.value)
        returned = getattr(run, action)()
        if action == "checkpoint":
            return f"Saved {returned.name}" if returned else "The work's handler has run"
        if action == "load":
            return f"Loaded {run.checkpoints[-1].name} into the model"
        return f"{_BUTTONS[action][0]} done" + ("" if isinstance(run, Sweep) else f" at step {run.step:,}")

    def draw(self, summary: Summary) -> None:
        history = self._run.tracker.history
        can_load = bool(history.checkpoints)
        refusals = summary.refusals | {"load": None if can_load else "there is no checkpoint yet"}
        for action, button in self._buttons.items():
            button.disabled = refusals[action] is not None or _BUTTONS[action][0] in self._busy
            button.tooltip = f"Not now: {refusals[action]}" if refusals[action] else _BUTTONS[action][2]
        self._signal.disabled = refusals["signal"] is not None
        shows_resume = refusals["resume"] is None
        self._buttons["resume"].layout.display = None if shows_resume else "none"
        self._buttons["pause"].layout.display = "none" if shows_resume else None
        confirming = time.monotonic() < self._confirm_until
        self._buttons["cancel"].description = "Really cancel?" if confirming else "Cancel"
        self._buttons["cancel"].button_style = "danger" if confirming else ""
        unsaved = refusals["checkpoint"] == states.CANNOT_SAVE
        self.outcome.value = self._message or (escape(f"Some controls are off: {states.CANNOT_SAVE}.") * unsaved)
