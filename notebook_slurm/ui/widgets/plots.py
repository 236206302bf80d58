"""The charts, with the choice of metrics, smoothing and scale."""

import time
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import ipywidgets as widgets

from notebook_slurm.throttle import Throttle
from notebook_slurm.ui.views import html_parts
from notebook_slurm.ui.views.curves import Chart
from notebook_slurm.ui.widgets.parts import Background, Wake, replace_children, row, show_if

_SHOWN_AT_FIRST = 3
_MOST_CHIPS = 12  # the small buttons that show or hide a chart
_RETRY_SECONDS = 2


class _Drawing(NamedTuple):
    shown_by_default: dict[str, bool]  # by the title of every chart, drawn or not
    html: str


class Plots:
    """The charts of a panel, which are drawn on a thread of their own."""

    _live: ClassVar[set["Plots"]] = set()  # those that show a live run, and so share one budget of CPU time

    def __init__(self, charts: Callable[[], list[Chart]], wake: Wake) -> None:
        self._charts, self._wake = charts, wake
        self._throttle = Throttle(seconds=1, share=0.02)
        self._drawn_for: object = None
        self._choices: dict[str, bool] = {}
        self._chips: dict[str, Any] = {}
        self._drawing = Background(_Drawing({}, ""))
        self._filter = widgets.Text(placeholder="Find a metric")
        self._smoothing = widgets.FloatSlider(max=0.99, step=0.01, readout=False, description="smoothing")
        self._log_scale = widgets.ToggleButton(description="log scale").add_class("nbslurm-chip")
        for control in (self._smoothing, self._log_scale):
            control.observe(self._changed, "value")
        self._filter.observe(wake, "value")
        self._chip_row, self._html = row(), widgets.HTML()
        self._tools = row(self._filter, self._chip_row, self._smoothing, self._log_scale)
        self.widget = widgets.VBox([self._tools, self._html])
        show_if(self._tools, False)

    def _changed(self, *_: object) -> None:
        self._drawn_for = None
        self._throttle.make_due()
        self._wake()

    def _chip(self, title: str) -> Any:
        def toggled(change: Any) -> None:
            if change.new != self._is_shown(title):
                self._choices[title] = change.new
                self._changed()

        chip = widgets.ToggleButton(self._is_shown(title), description=title).add_class("nbslurm-chip")
        chip.observe(toggled, "value")
        return chip

    def _is_shown(self, title: str) -> bool:
        return self._choices.get(title, self._drawing.value.shown_by_default.get(title, False))

    def _render(self) -> _Drawing:
        try:
            everything = self._charts()
        except OSError as error:
            # A finished run's version never changes, so nothing else would have it drawn again.
            time.sleep(_RETRY_SECONDS)
            self._drawn_for = None
            if self._drawing.value.shown_by_default:
                return self._drawing.value
            return _Drawing({}, html_parts.text(f"The metrics cannot be read just now: {error}", "error"))
        if not everything:
            return _Drawing({}, "")
        from notebook_slurm.ui.views import charts

        with self._throttle.measure(sharers=max(len(self._live), 1)):
            by_default = {chart.title: place < _SHOWN_AT_FIRST for place, chart in enumerate(everything)}
            chosen = [chart for chart in everything if self._choices.get(chart.title, by_default[chart.title])]
            look = charts.Look(self._smoothing.value, self._log_scale.value)
            return _Drawing(by_default, charts.to_html(chosen, look))

    def draw(self, version: object, is_live: bool) -> bool:
        """Show the last drawing, and begin another if `version` has changed. Return whether one is under way."""
        if is_live:
            self._live.add(self)
        else:
            self._live.discard(self)
        if self._drawing.is_busy:
            return True
        titles, self._html.value = self._drawing.value
        found = [title for title in titles if self._filter.value.lower() in title.lower()]
        replace_children(self._chip_row, self._chips, found[:_MOST_CHIPS], self._chip)
        for title, chip in self._chips.items():
            chip.value = self._is_shown(title)
        self._filter.placeholder = f"Find among {len(titles)} metrics"
        show_if(self._filter, len(titles) > _MOST_CHIPS)
        show_if(self._chip_row, len(titles) > 1)
        show_if(self._tools, titles)
        if version == self._drawn_for or (is_live and self._throttle.seconds_until_due):
            return False
        self._drawn_for = version
        self._drawing.start(self._render, on_error=lambda message: _Drawing({}, message))
        return True

    def make_due(self) -> None:
        """Let the next drawing begin at once."""
        self._throttle.make_due()
