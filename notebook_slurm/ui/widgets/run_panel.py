"""One run's panel."""

from collections.abc import Callable

import ipywidgets as widgets

from notebook_slurm.client.button_actions import CONTROLS, actions_of
from notebook_slurm.client.run import Run
from notebook_slurm.client.sweep import Sweep
from notebook_slurm.client.watching.change_detector import change_detector
from notebook_slurm.client.watching.watcher import watcher
from notebook_slurm.lifecycle import states
from notebook_slurm.lifecycle.controls import CANNOT_SAVE
from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.lifecycle.states import State
from notebook_slurm.store import usage
from notebook_slurm.throttle import Throttle
from notebook_slurm.ui.views import html_parts
from notebook_slurm.ui.widgets.buttons import Buttons, button
from notebook_slurm.ui.widgets.checkpoints import Checkpoints
from notebook_slurm.ui.widgets.log import Log
from notebook_slurm.ui.widgets.notices import Notices
from notebook_slurm.ui.widgets.outputs import Outputs
from notebook_slurm.ui.widgets.parts import frame, row, show_if
from notebook_slurm.ui.widgets.plots import Plots
from notebook_slurm.ui.widgets.trials import TrialTable

_OUTPUTS = 4
_OUTPUTS_OF_A_CELL = 12


class Panel:
    """The live view of one run. It calls `on_new_state` whenever the run's state changes."""

    def __init__(self, run: Run, on_new_state: Callable[[], None]) -> None:
        self._run, self._on_new_state = run, on_new_state
        self._history, self._actions = run.tracker.history, actions_of(run)
        self._throttle = Throttle(seconds=0.5, share=0.01)
        self._state = ""
        self._seen: object = None
        self._wants_stacks = False
        self._header, self._outcome, self._usage = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._failure, self._attempts, self._stacks = (widgets.HTML().add_class("nbslurm-scroll") for _ in range(3))
        self._failure.add_class("nbslurm-from-the-end")
        self._checkpoints = Checkpoints(run)
        self._buttons = Buttons(self.wake, self._checkpoints.load_last)
        self._notices = Notices(run, self._show_stacks)
        self._trials = TrialTable(run) if isinstance(run, Sweep) else None
        self._plots = Plots(run.charts, self.wake)
        self._outputs = Outputs(
            run.tracker.folder, _OUTPUTS_OF_A_CELL if self._history.spec.kind is Kind.CELL else _OUTPUTS, self.wake
        )
        self._log = Log(self._history, self.wake)
        self._take_stacks = button(*CONTROLS["stacks"], self._show_stacks)
        self._pages = {
            "Log": self._log.widget,
            "Checkpoints": self._checkpoints.widget,
            "History": self._attempts,
            "Stacks": widgets.VBox([row(self._take_stacks), self._stacks]),
        }
        has_work = not self._history.traits.hosts_runs
        self._tabs = widgets.ToggleButtons(options=list(self._pages) if has_work else ["Log", "History"])
        self._tabs.observe(self.wake, "value")
        self.widget = frame(
            self._header,
            self._notices.widget,
            self._buttons.widget,
            self._outcome,
            self._failure,
            *([self._trials.widget] if self._trials else []),
            self._plots.widget,
            self._outputs.widget,
            self._usage,
            row(self._tabs, self._log.tools.add_class("nbslurm-apart")).add_class("nbslurm-tabs"),
            *self._pages.values(),
        )
        self._draw()
        run.tracker.listeners.append(self._update)

    def wake(self, *_: object) -> None:
        self._throttle.make_due()
        watcher.watch(self._run.tracker)

    def _show_stacks(self) -> None:
        self._wants_stacks = True
        self._actions.control("stacks")

    def _update(self) -> bool:
        """Redraw what is due, on the watcher's thread, and return whether there is more to draw soon."""
        # This is read before drawing, so that background work which ends meanwhile is drawn next time.
        is_waiting = self._notices.is_busy
        state = self._run.tracker.status.state
        is_live = state in states.LIVE
        if not is_live and state != State.COMPLETED:
            change_detector.watch(self.wake, [self._history.folder.requests])
        is_waiting |= self._log.draw(is_live)
        if (
            (seen := (state, self._actions.version)) != self._seen
            or not self._throttle.seconds_until_due
            or not is_live
        ):
            self._seen = seen
            with self._throttle.measure():
                self._draw()
        return self._plots.draw(self._run.charts_version(), is_live) or is_waiting or self._buttons.shows_confirmation

    def _draw(self) -> None:
        summary, actions = self._run.summary(), self._actions
        is_running = summary.state == State.RUNNING
        self._header.value, self._failure.value = html_parts.header(summary), html_parts.failure(summary)
        self._buttons.draw({self._run: summary})
        self._notices.draw(summary)
        if actions.message:
            self._outcome.value = html_parts.text(actions.message, "error" if actions.has_failed else "")
        elif summary.state is State.RUNNING and not summary.can_save and not self._history.traits.hosts_runs:
            self._outcome.value = html_parts.text(f"Some controls are off: {CANNOT_SAVE}.", "quiet")
        else:
            self._outcome.value = ""
        if self._trials:
            self._trials.draw(summary.state)
        self._outputs.draw()
        self._usage.value = html_parts.usage(usage.latest(self._history.folder), is_running)
        self._draw_pages(is_running)
        if summary.state != (before := self._state):
            self._state = summary.state
            if before:
                self._on_new_state()

    def _draw_pages(self, is_running: bool) -> None:
        if self._wants_stacks:
            self._wants_stacks, self._tabs.value = False, "Stacks"
        chosen = self._tabs.value
        for name, page in self._pages.items():
            show_if(page, name == chosen)
        show_if(self._log.tools, chosen == "Log")
        self._checkpoints.draw(is_shown=chosen == "Checkpoints")
        self._take_stacks.disabled = not is_running or CONTROLS["stacks"].label in self._actions.busy
        self._stacks.value = html_parts.preformatted(self._actions.stacks.splitlines())
        if chosen == "History":
            with self._run.tracker.lock:
                self._attempts.value = html_parts.attempts(self._history, is_running)
