"""The part of a sweep's panel that lists its trials and stops one."""

import ipywidgets as widgets

from notebook_slurm.client.button_actions import actions_of
from notebook_slurm.client.sweep import Sweep
from notebook_slurm.lifecycle.states import State
from notebook_slurm.ui.views import html_parts
from notebook_slurm.ui.views import trials as views
from notebook_slurm.ui.widgets.buttons import button
from notebook_slurm.ui.widgets.parts import row, show_if


class TrialTable:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._table = widgets.HTML().add_class("nbslurm-scroll")
        self._choice = widgets.Dropdown(tooltip="Trial to stop").add_class("nbslurm-trial")
        self._stop = button("Stop trial", "stop", "End this trial and free its slot", self._stop_chosen)
        self._controls = row(self._choice, self._stop)
        self.widget = widgets.VBox([self._table, self._controls])

    def _stop_chosen(self) -> None:
        trial = self._choice.value

        def stop() -> str:
            self._sweep.stop_trial(trial)
            return f"Trial {trial} stopped"

        actions_of(self._sweep).perform("Stop trial", stop)

    def draw(self, state: str) -> None:
        with self._sweep.tracker.lock:
            trials = self._sweep.read_trials()
            table = views.table(trials, is_running=state == State.RUNNING)
            live = tuple(trial.id for trial in trials.each.values() if not trial.state.has_ended)
        html = html_parts.text(table.caption)
        if table.rows:
            html += html_parts.table(table.titles, table.rows)
        self._table.value = html
        if self._choice.options != live:
            chosen, self._choice.options = self._choice.value, live
            # If the chosen trial has ended, choose none, so that a click cannot stop another one.
            self._choice.value = chosen if chosen in live else None
        self._stop.disabled = state != State.RUNNING or self._choice.value is None
        show_if(self._controls, state == State.RUNNING and live)
