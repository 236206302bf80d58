"""Builds what the sidebar shows, as HTML that is already escaped. It looks runs up only among the user's own."""

import functools
import threading
import time
from collections import Counter

from notebook_slurm.client.button_actions import CONTROLS, SIGNALS, actions_of, refusals
from notebook_slurm.client.listing import STATES, Listing
from notebook_slurm.client.run import Run
from notebook_slurm.errors import UsageError
from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.lifecycle.states import State
from notebook_slurm.store import usage
from notebook_slurm.throttle import Throttle
from notebook_slurm.ui.views import html_parts, logs, static_summary

_LISTED = 40
_LOG_LINES = 60
_HIDDEN_WHEN_REFUSED = ("resume", "more_memory", "stacks")
Json = dict[str, object]


class _Detail:
    """One run's chart and log, kept between requests so that only what is new is read and drawn."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._lock = threading.Lock()
        self._tail = logs.Tail(run.tracker.history)
        self._throttle = Throttle(seconds=2, share=0.02)
        self._drawn_for: tuple[str, object] = ("", None)
        self._chart: Json = {}

    def chart(self, title: str) -> Json:
        from notebook_slurm.ui.views import charts

        with self._lock:
            wanted = title, self._run.charts_version()
            is_another_chart = title != self._drawn_for[0]
            if wanted != self._drawn_for and (is_another_chart or not self._throttle.seconds_until_due):
                everything = self._run.charts()
                with self._throttle.measure():
                    chosen = [chart for chart in everything if chart.title == title] or everything[:1]
                    self._chart = {
                        "titles": [chart.title for chart in everything],
                        "html": charts.to_html(chosen, charts.Look(), columns=1),
                        "drawn": str(time.time()),
                    }
                    self._drawn_for = wanted
            return self._chart

    def log(self) -> str:
        with self._lock:
            self._tail.refresh()
            return html_parts.preformatted(self._tail.lines[-_LOG_LINES:])


_detail_of = functools.lru_cache(8)(_Detail)


class Sidebar:
    def __init__(self) -> None:
        self._listing = Listing()

    def _keys(self) -> dict[Run, str]:
        """Return the key of each run, which is its id, or its folder if two roots have that id."""
        runs = self._listing.runs()
        uses = Counter(run.id for run in runs)
        return {run: run.id if uses[run.id] == 1 else str(run.path) for run in runs}

    def _find(self, key: str) -> Run:
        for run, its_key in self._keys().items():
            if key == its_key.replace("/", ":"):  # proxies do not agree on what an escaped slash is
                run.tracker.refresh()
                return run
        raise LookupError("You have no such run.")

    def appearance(self) -> Json:
        """Return what does not change: the style sheet, the filter's choices, the signals and the buttons."""
        controls = [{"action": action, **control._asdict()} for action, control in CONTROLS.items()]
        return {"style": html_parts.style(), "kinds": list(STATES), "signals": SIGNALS, "controls": controls}

    def runs(self, words: str, kind: str) -> Json:
        """Return the rows of the runs that match the filter, and a remark to show below them."""
        if kind not in STATES:
            raise UsageError(f"kind is one of {', '.join(STATES)}.")
        matching, keys = self._listing.matching(words, kind), self._keys()
        listed = [
            {
                "key": keys[run].replace("/", ":"),
                "attach": static_summary.attach_line(keys[run]),
                "html": html_parts.list_row(run.summary()),
            }
            for run in matching[:_LISTED]
            if run in keys
        ]
        if len(matching) > _LISTED:
            remark = f"{len(matching) - len(listed):,} more; the filter finds them."
        elif matching:
            remark = ""
        elif keys:
            remark = "No run matches."
        else:
            remark = "You have no runs yet. In a notebook, %slurm_fit model starts one."
        return {"runs": listed, "remark": remark}

    def detail(self, key: str, title: str, drawn: str) -> Json:
        """Return all that is shown of one run. The chart is left out if it is `drawn`, which the page has already."""
        run = self._find(key)
        summary, actions, detail = run.summary(), actions_of(run), _detail_of(run)
        why_not, chart = refusals(summary), detail.chart(title)
        hidden = {action for action in _HIDDEN_WHEN_REFUSED if why_not[action]}
        if not why_not["resume"]:  # Resume takes the place of Pause
            hidden.add("pause")
        if summary.kind is Kind.SESSION:
            hidden = CONTROLS.keys() - {"stop", "cancel"}
        controls = {
            action: {"refusal": why_not[action], "busy": control.label in actions.busy, "hidden": action in hidden}
            for action, control in CONTROLS.items()
        }
        return {
            "controls": controls,
            "outcome": html_parts.text(actions.message, "error" if actions.has_failed else ""),
            "chart": None if chart["drawn"] == drawn else chart,
            "usage": html_parts.usage(usage.latest(run.tracker.folder), summary.state == State.RUNNING),
            "trace": html_parts.failure(summary) or html_parts.preformatted(actions.stacks.splitlines()),
            "log": detail.log(),
        }

    def control(self, key: str, action: str, signal: str) -> Json:
        """Start a control and return at once, since a save may outlast a proxy's time-out.

        The outcome comes with a later `detail`.
        """
        run = self._find(key)
        if action not in CONTROLS:
            raise UsageError(f"The controls are {', '.join(CONTROLS)}.")
        if why := refusals(run.summary())[action]:
            raise UsageError(f"Not now: {why}.")
        actions_of(run).control(action, signal)
        return {"message": actions_of(run).message}
