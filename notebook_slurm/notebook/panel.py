"""One run's panel, in core ipywidgets. Once it is shown, only the watcher's thread changes it."""

import threading
import time
from html import escape
from importlib import resources

import ipywidgets as widgets
from IPython import get_ipython
from IPython.display import display

from notebook_slurm.client.run import Run
from notebook_slurm.client.sweep import Sweep
from notebook_slurm.client.watcher import watcher
from notebook_slurm.notebook.buttons import Buttons
from notebook_slurm.notebook.trial_table import TrialTable
from notebook_slurm.store import states
from notebook_slurm.views import logs
from notebook_slurm.views.summary import Summary

_CHARTS = 6
_CHART_SECONDS = 1.0
_CHART_SHARE = 0.03  # of one core, since login nodes are shared
_LOG_SECONDS = 0.2
_HEADER_SECONDS = 0.5


def _header(summary: Summary) -> str:
    html = (
        f'<div class="nbslurm-row"><span class="nbslurm-name">{escape(summary.id)}</span>'
        f'<span class="nbslurm-state nbslurm-{summary.state}">{summary.state}</span>'
        f'<span class="nbslurm-quiet">{escape(summary.where)}</span></div>'
        f'<div class="nbslurm-row"><div class="nbslurm-bar"><div style="width:{summary.fraction or 0:.1%}"></div>'
        f"</div><span>{escape(summary.progress)}</span></div>"
    )
    if summary.reason:
        html += (
            f'<div class="nbslurm-{"error" if summary.state == "failed" else "quiet"}">{escape(summary.reason)}</div>'
        )
    if summary.stale:
        html += f'<div class="nbslurm-error">This state may be stale: {escape(summary.stale)}</div>'
    return html


class Panel:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._tail = logs.Tail(run.tracker.history)
        self._buttons = Buttons(run, self.wake)
        self._header, self._charts, self._failure = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self._log = widgets.HTML().add_class("nbslurm-log")
        self._chart_version = 0
        self._next_chart = self._next_log = self._next_header = 0.0
        self._state = ""
        self._chart: str = ""
        self._drawing: threading.Thread | None = None
        style = widgets.HTML(f"<style>{resources.files(__package__).joinpath('panel.css').read_text()}</style>")
        style.layout.display = "none"
        parts = [
            self._header,
            self._buttons.row,
            self._buttons.outcome,
            self._charts,
            self._failure,
            self._log,
        ]
        self._trials = TrialTable(run, self._buttons.perform) if isinstance(run, Sweep) else None
        if self._trials:
            parts.insert(parts.index(self._charts), self._trials.widget)
        self.widget = widgets.VBox([style, *parts]).add_class("nbslurm")
        self.shown_in: int | None = None
        self._draw_header(run.summary())
        run.tracker.listeners.append(self._update)

    def wake(self) -> None:
        self._next_header = 0
        watcher.watch(self._run.tracker)

    def _update(self) -> bool:
        was_waiting, now = self._buttons.is_waiting, time.monotonic()
        state = self._run.tracker.status.state
        is_live = state in states.LIVE
        if now >= self._next_log or not is_live:
            self._draw_log(now)
        if now >= self._next_header or state != self._state or not is_live:
            self._next_header = now + _HEADER_SECONDS
            self._draw_header(self._run.summary())
        is_drawing = self._draw_charts(now, is_live)
        return is_live or was_waiting or is_drawing

    def _draw_header(self, summary: Summary) -> None:
        self._state = summary.state
        self._header.value = _header(summary)
        self._buttons.draw(summary)
        if self._trials:
            self._trials.draw(summary.state)
        self._failure.value = summary.traceback and f"<pre>{logs.to_html(summary.traceback.splitlines()[-40:])}</pre>"

    def _draw_log(self, now: float) -> None:
        if self._tail.refresh():
            self._next_log = now + _LOG_SECONDS
            self._log.value = f"<pre>{logs.to_html(self._tail.lines)}</pre>"

    def _draw_charts(self, now: float, is_live: bool) -> bool:
        """Rendered on a thread of their own, so that the log never waits for matplotlib."""
        if self._drawing and self._drawing.is_alive():
            return True
        self._charts.value = self._chart
        if (is_live and now < self._next_chart) or self._run.curves_version() == self._chart_version:
            return False
        self._drawing = threading.Thread(target=self._render_charts, name="notebook-slurm charts", daemon=True)
        self._drawing.start()
        return True

    def _render_charts(self) -> None:
        from notebook_slurm.views import charts

        began, self._chart_version = time.thread_time(), self._run.curves_version()
        curves = self._run.curves()
        most = _CHARTS // 2 if curves.are_trials else _CHARTS
        more = len(curves.charts) - most
        self._chart = charts.svg(curves, most) if curves.charts else ""
        self._chart += f'<div class="nbslurm-quiet">run.plot() shows {more} more.</div>' * (more > 0)
        self._next_chart = time.monotonic() + max(_CHART_SECONDS, (time.thread_time() - began) / _CHART_SHARE)


_panels: dict[Run, Panel] = {}


def show(run: Run) -> None:
    """Once in a cell, though the magic shows it and the cell's value may be the run too."""
    shell = get_ipython()
    if not hasattr(shell, "kernel"):
        print(repr(run))
        return
    panel = _panels.get(run) or _panels.setdefault(run, Panel(run))
    if panel.shown_in != shell.execution_count:
        panel.shown_in = shell.execution_count
        display(panel.widget)
        # A widget does not outlive its kernel; this line does.
        print(f"Run {run.id}. From any kernel: run = %slurm_attach {run.id}")
        panel.wake()


def present(run: Run, wait: bool) -> Run:
    show(run)
    if wait:
        run.result()
    return run
