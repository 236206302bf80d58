"""What the sidebar shows, as HTML that is already escaped. A run is only ever looked up among the user's own."""

import functools
import threading
import time
from collections import Counter
from typing import Any

from notebook_slurm.client.button_actions import CONTROLS, SIGNALS, errands_of, refusals
from notebook_slurm.client.listing import STATES, Listing
from notebook_slurm.client.run import Run
from notebook_slurm.errors import UsageError
from notebook_slurm.store import usage
from notebook_slurm.throttle import Throttle
from notebook_slurm.ui.views import html_parts, logs, static_summary

_LISTED = 40
_LOG_LINES = 60
_ONLY_WHEN_THEY_APPLY = ("resume", "more_memory", "stacks")
Json = dict[str, Any]


class _Detail:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._lock = threading.Lock()
        self._tail = logs.Tail(run.tracker.history)
        self._pace = Throttle(seconds=2, share=0.02)
        self._drawn_for: tuple[str, object] = ("", None)
        self._chart: Json = {}

    def chart(self, title: str) -> Json:
        from notebook_slurm.ui.views import charts

        with self._lock:
            wanted = title, self._run.charts_version()
            if wanted != self._drawn_for and (title != self._drawn_for[0] or not self._pace.wait):
                everything = self._run.charts()
                with self._pace.turn():
                    chosen = [chart for chart in everything if chart.title == title] or everything[:1]
                    self._drawn_for, self._chart = (
                        wanted,
                        {
                            "titles": [chart.title for chart in everything],
                            "html": charts.to_html(chosen, charts.Look(), columns=1),
                            "drawn": str(time.time()),
                        },
                    )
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
        """A run's id, or its folder where two roots have that id."""
        runs = self._listing.runs()
        uses = Counter(run.id for run in runs)
        return {run: run.id if uses[run.id] == 1 else str(run.path) for run in runs}

    def _find(self, key: str) -> Run:
        for run, its_key in self._keys().items():
            if key == its_key.replace("/", ":"):  # proxies do not agree on what an escaped slash is
                run.tracker.refresh()
                return run
        raise LookupError("You have no such run.")

    def look(self) -> Json:
        controls = [{"action": action, **control._asdict()} for action, control in CONTROLS.items()]
        return {"style": html_parts.style(), "kinds": list(STATES), "signals": SIGNALS, "controls": controls}

    def runs(self, words: str, kind: str) -> Json:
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
        remark = "No run matches." if keys else "You have no runs yet. In a notebook, %slurm_fit model starts one."
        if matching:
            remark = f"{len(matching) - len(listed):,} more; the filter finds them." * (len(matching) > _LISTED)
        return {"runs": listed, "remark": remark}

    def detail(self, key: str, title: str, drawn: str) -> Json:
        """`drawn` names the chart that the page has already."""
        run = self._find(key)
        summary, errands, detail = run.summary(), errands_of(run), _detail_of(run)
        why_not, chart = refusals(summary), detail.chart(title)
        hidden = {action for action in _ONLY_WHEN_THEY_APPLY if why_not[action]} | (
            {"pause"} if not why_not["resume"] else set()
        )
        if summary.kind == "session":
            hidden = CONTROLS.keys() - {"stop", "cancel"}
        controls = {
            action: {"refusal": why_not[action], "busy": control.label in errands.busy, "hidden": action in hidden}
            for action, control in CONTROLS.items()
        }
        return {
            "controls": controls,
            "outcome": html_parts.text(errands.message, "error" if errands.has_failed else ""),
            "chart": None if chart["drawn"] == drawn else chart,
            "usage": html_parts.usage(usage.latest(run.tracker.folder), summary.state == "running"),
            "trace": html_parts.failure(summary) or html_parts.preformatted(errands.stacks.splitlines()),
            "log": detail.log(),
        }

    def control(self, key: str, action: str, signal: str) -> Json:
        """Returns at once, since a save may outlast a proxy's patience. The outcome comes with the run's detail."""
        run = self._find(key)
        if action not in CONTROLS:
            raise UsageError(f"The controls are {', '.join(CONTROLS)}.")
        if why := refusals(run.summary())[action]:
            raise UsageError(f"Not now: {why}.")
        errands_of(run).control(action, signal)
        return {"message": errands_of(run).message}
