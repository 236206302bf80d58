"""The part of a sweep's panel that lists its trials and stops one."""

from collections.abc import Callable
from html import escape

import ipywidgets as widgets

from notebook_slurm.client.sweep import Sweep
from notebook_slurm.views import trials as views


class TrialTable:
    def __init__(self, sweep: Sweep, perform: Callable[[str, Callable[[], str]], None]) -> None:
        self._sweep = sweep
        self._table = widgets.HTML().add_class("nbslurm-trials")
        self._choice = widgets.Dropdown(tooltip="Trial to stop")
        self._stop = widgets.Button(description="Stop trial", icon="stop", tooltip="End this trial and free its slot")
        self._stop.on_click(lambda _: perform("Stop trial", self._stop_chosen))
        self._controls = widgets.HBox([self._choice, self._stop]).add_class("nbslurm-controls")
        self.widget = widgets.VBox([self._table, self._controls])

    def _stop_chosen(self) -> str:
        self._sweep.stop_trial(trial := self._choice.value)
        return f"Trial {trial} stopped"

    def draw(self, state: str) -> None:
        with self._sweep.tracker.lock:
            trials = self._sweep.read_trials()
            table = views.table(trials, is_running=state == "running")
            live = tuple(trial.id for trial in trials.each.values() if trial.state in ("running", "pending", "paused"))
        cells = ["".join(f"<th>{escape(title)}</th>" for title in table.titles)]
        cells += ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in table.rows]
        rows = "".join(f"<tr>{row}</tr>" for row in cells)
        self._table.value = f"<div>{escape(table.caption)}</div><table>{rows}</table>" if table.rows else ""
        if self._choice.options != live:
            chosen, self._choice.options = self._choice.value, live
            # Never slide to another trial under the user's hand.
            self._choice.value = chosen if chosen in live else None
        self._stop.disabled = state != "running" or self._choice.value is None
        self._controls.layout.display = None if state == "running" and live else "none"
