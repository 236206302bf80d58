"""The notices that a panel shows, each with the button that deals with it."""

from collections.abc import Callable

import ipywidgets as widgets

from notebook_slurm.client import api
from notebook_slurm.client.button_actions import CONTROLS, actions_of, refusals
from notebook_slurm.client.run import Run
from notebook_slurm.lifecycle import states
from notebook_slurm.ui.views import html_parts
from notebook_slurm.ui.views.summary import Summary, span
from notebook_slurm.ui.widgets.buttons import button
from notebook_slurm.ui.widgets.parts import Background, row, show_if


def _older_runs_of_same_cell(run: Run) -> list[Run]:
    """Return the live runs that an earlier execution of the same cell submitted."""
    cell, began = run.tracker.history.spec.cell or ("", 0)
    live = ((other, other.tracker.history.spec) for other in api.runs() if other.tracker.is_live)
    return [
        other
        for other, spec in live
        if spec.cell and spec.cell[0] == cell and spec.cell[1] < began and not spec.traits.hosts_runs
    ]


class _Notice:
    def __init__(self, label: str, icon: str, tip: str, on_click: Callable[[], object]) -> None:
        self._words = widgets.HTML().add_class("nbslurm-wide")
        self.button = button(label, icon, tip, on_click)
        self.widget = row(self._words, self.button).add_class("nbslurm-notice")
        show_if(self.widget, False)

    def draw(self, words: str) -> None:
        self._words.value = html_parts.text(words)
        show_if(self.widget, words)


class Notices:
    def __init__(self, run: Run, show_stacks: Callable[[], None]) -> None:
        self._run = run
        self._actions = actions = actions_of(run)
        self._older_runs = Background[list[Run]]([])
        if run.tracker.history.spec.cell and run.tracker.is_live:
            self._older_runs.start(lambda: _older_runs_of_same_cell(run), on_error=lambda _: [])
        self._duplicate = _Notice("Cancel the older run", "times", "This one goes on", self._cancel_older_runs)
        self._memory = _Notice(*CONTROLS["more_memory"], lambda: actions.control("more_memory"))
        self._quiet = _Notice(*CONTROLS["stacks"], show_stacks)
        self._results = _Notice("Get results", "download", "Assign them in this notebook", self._get_results)
        self.widget = widgets.VBox(
            [each.widget for each in (self._duplicate, self._memory, self._quiet, self._results)]
        )

    def _get_results(self) -> None:
        def get() -> str:
            self._run.result()
            return f"Assigned {', '.join(self._run.tracker.history.kept_variables)}"

        self._actions.perform("Get results", get)

    @property
    def is_busy(self) -> bool:
        return self._older_runs.is_busy

    def _live_older_runs(self) -> list[Run]:
        return [run for run in self._older_runs.value if run.tracker.is_live]

    def _cancel_older_runs(self) -> None:
        older = self._live_older_runs()

        def cancel() -> str:
            for run in older:
                run.cancel()
            return f"Cancelled {', '.join(run.id for run in older)}"

        self._actions.perform("Cancel", cancel)

    def draw(self, summary: Summary) -> None:
        older = [f"{run.id} ({run.tracker.status.state})" for run in self._live_older_runs()]
        names = ", ".join(older[:3])
        if len(older) > 3:
            names += ", …"
        self._duplicate.draw(f"This cell already has a live run: {names}." if older else "")
        self._duplicate.button.description = "Cancel the older runs" if len(older) > 1 else "Cancel the older run"
        needs_memory = not refusals(summary)["more_memory"]
        self._memory.draw("It needs more memory than it was given." if needs_memory else "")
        out = summary.state in states.SUCCEEDED and self._run.tracker.history.kept_variables
        self._results.draw(f"It has kept {', '.join(out)}." if out and not self._run.outputs.were_assigned else "")
        quiet = summary.quiet_seconds
        self._quiet.draw(f"It has logged and printed nothing for {span(quiet // 60 * 60)}." if quiet else "")
