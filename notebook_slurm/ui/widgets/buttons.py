"""The row of controls, for one run or for several."""

import time
from collections.abc import Callable, Mapping
from functools import partial

import ipywidgets as widgets

from notebook_slurm.client.button_actions import CONTROLS, SIGNALS, actions_of, refusals
from notebook_slurm.client.run import Run
from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.ui.views.summary import Summary
from notebook_slurm.ui.widgets.parts import Wake, row, show_if

_CONFIRM_SECONDS = 5
_DOUBLE_CLICK_SECONDS = 0.6
_IN_ROW = ("checkpoint", "requeue", "pause", "resume", "signal", "stop", "cancel")


def button(label: str, icon: str, tip: str, on_click: Callable[[], object]) -> widgets.Button:
    made = widgets.Button(description=label, icon=icon, tooltip=tip)
    made.on_click(lambda _: on_click())
    return made


class Buttons:
    """The control buttons. Each acts on those of the chosen runs that it applies to."""

    def __init__(self, wake: Wake, *extra: widgets.Widget) -> None:
        self._wake = wake
        self._targets: dict[str, list[Run]] = {}
        self._confirm_until = 0.0
        self._to_confirm: list[Run] = []
        self._signal = widgets.Dropdown(options=SIGNALS, tooltip="Signal to send")
        self._buttons = {action: button(*CONTROLS[action], partial(self._click, action)) for action in _IN_ROW}
        self._buttons["checkpoint"].button_style = "primary"
        self._buttons["stop"].add_class("nbslurm-apart")
        *saving, signal, stop, cancel = self._buttons.values()
        self.widget = row(*saving, *extra, self._signal, signal, stop, cancel)

    @property
    def is_confirming(self) -> bool:
        """Return whether Cancel has been clicked once, for these runs, and waits for a second click."""
        return time.monotonic() < self._confirm_until and self._to_confirm == self._targets["cancel"]

    @property
    def _has_just_asked(self) -> bool:
        """Return whether a click now would be the second half of a double click, which confirms nothing."""
        return time.monotonic() < self._confirm_until - _CONFIRM_SECONDS + _DOUBLE_CLICK_SECONDS

    @property
    def shows_confirmation(self) -> bool:
        return bool(self._buttons["cancel"].button_style)

    def _click(self, action: str) -> None:
        targets = self._targets.get(action, [])
        if action == "cancel" and self._has_just_asked:
            return
        if action == "cancel" and not self.is_confirming:
            self._confirm_until, self._to_confirm = time.monotonic() + _CONFIRM_SECONDS, targets
        else:
            self._confirm_until = 0
            for run in targets:
                actions_of(run).control(action, self._signal.value)
        self._wake()

    def draw(self, summaries: Mapping[Run, Summary]) -> None:
        why_not = {run: refusals(summary) for run, summary in summaries.items()}
        for action, each in self._buttons.items():
            control = CONTROLS[action]
            reasons = [why_not[run][action] for run in why_not] or ["no run is chosen"]
            applies_to = [run for run in why_not if not why_not[run][action]]
            self._targets[action] = [run for run in applies_to if control.label not in actions_of(run).busy]
            each.disabled = not self._targets[action] or (action == "cancel" and self._has_just_asked)
            each.tooltip = control.tip if applies_to else f"Not now: {reasons[0]}"
        self._signal.disabled = self._buttons["signal"].disabled
        can = {action for reasons in why_not.values() for action in ("pause", "resume") if not reasons[action]}
        are_sessions = {summary.kind for summary in summaries.values()} == {Kind.SESSION}
        for each in (self._buttons["checkpoint"], self._buttons["requeue"], self._signal, self._buttons["signal"]):
            show_if(each, not are_sessions)
        show_if(self._buttons["resume"], "resume" in can)
        show_if(self._buttons["pause"], can != {"resume"} and not are_sessions)
        self._draw_cancel()

    def _draw_cancel(self) -> None:
        cancel, count = self._buttons["cancel"], len(self._to_confirm)
        if self.is_confirming:
            cancel.description = f"Really cancel {count}?" if count > 1 else "Really cancel?"
            cancel.button_style = "danger"
        else:
            cancel.description, cancel.button_style = "Cancel", ""
