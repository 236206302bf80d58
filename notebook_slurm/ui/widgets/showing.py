"""Puts a panel into a cell's output, with a line beside it that outlives the kernel."""

import functools
import os
import time
from typing import TYPE_CHECKING

from IPython import get_ipython
from IPython.display import display

from notebook_slurm.client import api
from notebook_slurm.client.run import Run
from notebook_slurm.client.submit import current_cell
from notebook_slurm.lifecycle.states import State
from notebook_slurm.ui.views import html_parts, static_summary

if TYPE_CHECKING:
    from ipywidgets import Widget

    from notebook_slurm.ui.widgets.overview import Overview
    from notebook_slurm.ui.widgets.run_panel import Panel

_WIDGET = "application/vnd.jupyter.widget-view+json"
_shown_in: dict[Run, int] = {}  # the execution count of the cell that last showed each run
_overviews: dict[str, "Overview"] = {}  # by cell, so that running it again makes no more


def _has_widgets() -> bool:
    return hasattr(get_ipython(), "kernel")


def _display_widget(widget: "Widget") -> None:
    """Display a widget without the repr of every widget inside it, which is what an export would show."""
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    display({_WIDGET: view, "text/plain": "(The live panel needs the kernel.)"}, raw=True)


def _static_summary(run: Run, with_metrics: bool) -> dict[str, str]:
    lines = static_summary.lines(run.summary(), run.latest() if with_metrics else {}, html_parts.moment(time.time()))
    return {"text/plain": "\n".join(lines), "text/html": static_summary.to_html(lines)}


@functools.cache
def _panel_of(run: Run) -> tuple["Panel", str]:
    """Return the run's one panel, and the display id of the static summary beside it."""
    from notebook_slurm.ui.widgets.run_panel import Panel

    display_id, publisher = f"nbslurm-{os.urandom(8).hex()}", get_ipython().display_pub

    def update_summary() -> None:
        # Only when the state changes: each update marks the notebook as unsaved.
        publisher.publish(_static_summary(run, with_metrics=True), transient={"display_id": display_id}, update=True)

    return Panel(run, update_summary), display_id


def show(run: Run) -> None:
    """Show the run's panel, at most once in a cell: a magic shows it, and the cell's value may be the run too."""
    if not _has_widgets():
        print(repr(run))
    elif _shown_in.get(run) != (count := get_ipython().execution_count):
        _shown_in[run] = count
        panel, display_id = _panel_of(run)
        _display_widget(panel.widget)
        display(_static_summary(run, with_metrics=run.state != State.PENDING), raw=True, display_id=display_id)
        panel.wake()


def present(run: Run, wait: bool) -> Run:
    """Show the run's panel and return the run, after waiting for its result if asked to."""
    show(run)
    if wait:
        run.result()
    return run


def show_all(words: str) -> None:
    """Show the panel of all runs, with these words in its filter."""
    from notebook_slurm.ui.widgets.overview import Overview

    if not _has_widgets():
        print(*map(repr, api.runs()), sep="\n")
        return
    cell = current_cell.current[0] if current_cell.current else ""
    overview = _overviews.get(cell) or _overviews.setdefault(cell, Overview())
    _display_widget(overview.widget)
    overview.refresh(words)
