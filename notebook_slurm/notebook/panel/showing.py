"""Puts a panel into a cell's output, with a line beside it that outlives the kernel."""

import functools
import os
import time
from contextlib import suppress
from typing import Any

from IPython import get_ipython
from IPython.display import display

from notebook_slurm.client import finding
from notebook_slurm.client.run import Run
from notebook_slurm.notebook import execution
from notebook_slurm.views import pieces, still

_WIDGET = "application/vnd.jupyter.widget-view+json"
_shown_in: dict[Run, int] = {}


def _has_widgets() -> bool:
    return hasattr(get_ipython(), "kernel")


def _display_widget(widget: Any) -> None:
    """Without the repr of every widget inside it, which is what an export would show."""
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    display({_WIDGET: view, "text/plain": "(The live panel needs the kernel.)"}, raw=True)


def _still(run: Run, with_metrics: bool) -> dict[str, str]:
    lines = still.lines(run.summary(), run.latest() if with_metrics else {}, pieces.moment(time.time()))
    return {"text/plain": "\n".join(lines), "text/html": still.to_html(lines)}


@functools.cache
def _panel_of(run: Run) -> tuple[Any, str]:
    from notebook_slurm.notebook.panel.run import Panel

    display_id, publisher = f"nbslurm-{os.urandom(8).hex()}", get_ipython().display_pub

    def update_still() -> None:
        # Only when the state changes: each update marks the notebook as unsaved.
        publisher.publish(_still(run, with_metrics=True), transient={"display_id": display_id}, update=True)

    return Panel(run, update_still), display_id


def _note_its_cell(run: Run) -> None:
    history, current = run.tracker.history, execution.current
    if current and history.spec.created >= current.began and "cell" not in history.memos:
        with suppress(OSError):
            run.tracker.folder.add_request("memo", key="cell", value=[current.cell, current.began])
        run.tracker.refresh()


def show(run: Run) -> None:
    """Once in a cell, though the magic shows it and the cell's value may be the run too."""
    if not _has_widgets():
        print(repr(run))
    elif _shown_in.get(run) != (count := get_ipython().execution_count):
        _shown_in[run] = count
        _note_its_cell(run)
        panel, display_id = _panel_of(run)
        _display_widget(panel.widget)
        display(_still(run, with_metrics=not run.tracker.is_live), raw=True, display_id=display_id)
        panel.wake()


def present(run: Run, wait: bool) -> Run:
    show(run)
    if wait:
        run.result()
    return run


@functools.cache
def _overview() -> Any:
    from notebook_slurm.notebook.panel.overview import Overview

    return Overview()


def show_all(words: str) -> None:
    if _has_widgets():
        _display_widget(_overview().widget)
        _overview().refresh(words)
    else:
        print(*map(repr, finding.runs()), sep="\n")
