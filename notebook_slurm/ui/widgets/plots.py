"""The charts, with the choice of metrics, smoothing and scale."""

from collections.abc import Callable
from typing import Any, ClassVar

import ipywidgets as widgets

from notebook_slurm.throttle import Throttle
from notebook_slurm.ui.views.curves import Chart
from notebook_slurm.ui.widgets.parts import Background, Wake, replace_children, row, show_if

_AT_FIRST = 3
_CHIPS = 12


class Plots:
    _live: ClassVar[set["Plots"]] = set()  # they share one budget

    def __init__(self, charts: Callable[[], list[Chart]], wake: Wake) -> None:
        self._charts, self._wake = charts, wake
        self._pace = Throttle(seconds=1, share=0.02)
        self._drawn_for: object = None
        self._choices: dict[str, bool] = {}
        self._chips: dict[str, Any] = {}
        self._drawing = Background[tuple[dict[str, bool], str]](({}, ""))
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
        self._pace.hurry()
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
        return self._choices.get(title, self._drawing.value[0].get(title, False))

    def _render(self) -> tuple[dict[str, bool], str]:
        """Each title with whether it is among the first, and the HTML."""
        if not (everything := self._charts()):
            return {}, ""
        from notebook_slurm.ui.views import charts

        with self._pace.turn(sharers=max(len(self._live), 1)):
            are_first = {chart.title: place < _AT_FIRST for place, chart in enumerate(everything)}
            chosen = [chart for chart in everything if self._choices.get(chart.title, are_first[chart.title])]
            return are_first, charts.to_html(chosen, charts.Look(self._smoothing.value, self._log_scale.value))

    def draw(self, version: object, is_live: bool) -> bool:
        """Returns whether there is more to do."""
        (self._live.add if is_live else self._live.discard)(self)
        if self._drawing.is_busy:
            return True
        titles, self._html.value = self._drawing.value
        found = [title for title in titles if self._filter.value.lower() in title.lower()]
        replace_children(self._chip_row, self._chips, found[:_CHIPS], self._chip)
        for title, chip in self._chips.items():
            chip.value = self._is_shown(title)
        self._filter.placeholder = f"Find among {len(titles)} metrics"
        show_if(self._filter, len(titles) > _CHIPS)
        show_if(self._chip_row, len(titles) > 1)
        show_if(self._tools, titles)
        if version == self._drawn_for or (is_live and self._pace.wait):
            return False
        self._drawn_for = version
        self._drawing.start(self._render, on_error=lambda message: ({}, message))
        return True

    def hurry(self) -> None:
        self._pace.hurry()
