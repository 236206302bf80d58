"""The panel of `%slurm_panel`, in which all runs can be filtered, chosen, controlled and compared."""

import ipywidgets as widgets

from notebook_slurm.client.button_actions import actions_of
from notebook_slurm.client.listing import STATES, Listing
from notebook_slurm.client.run import Run
from notebook_slurm.client.watching.change_detector import change_detector
from notebook_slurm.client.watching.watcher import watcher
from notebook_slurm.config import settings
from notebook_slurm.lifecycle import states
from notebook_slurm.store import index
from notebook_slurm.throttle import Throttle
from notebook_slurm.ui.views import curves, html_parts
from notebook_slurm.ui.widgets.buttons import Buttons, button
from notebook_slurm.ui.widgets.parts import frame, replace_children, row, show_if
from notebook_slurm.ui.widgets.plots import Plots

_PAGE = 10


class Overview:
    def __init__(self) -> None:
        self._listing = Listing()
        self._throttle = Throttle(seconds=1, share=0.01)
        self._page = 0
        self._matching: list[Run] = []
        self._chosen: list[Run] = []  # always among those that match, so that a control never hits a hidden run
        self._versions: object = None
        self._kept: dict[Run, widgets.HBox] = {}
        self._words = widgets.Text(placeholder="Filter by name, job, state or folder").add_class("nbslurm-wide")
        self._kind = widgets.Dropdown(options=list(STATES), tooltip="Which runs to list")
        for control in (self._words, self._kind):
            control.observe(lambda _: self._turn_page(-self._page), "value")
        self._all = button("Choose all", "check-square-o", "All that match the filter, or none", self._choose_all)
        refresh = button("Refresh", "refresh", "Look for runs that were started elsewhere", self.refresh)
        self._newer = button("Newer", "chevron-left", "", lambda: self._turn_page(-1))
        self._older = button("Older", "chevron-right", "", lambda: self._turn_page(1))
        self._rows, self._count, self._outcomes = widgets.VBox(), widgets.HTML(), widgets.HTML()
        self._buttons, self._plots = Buttons(self._wake), Plots(self._charts, self._wake)
        self.widget = frame(
            row(self._words, self._kind, self._all, refresh),
            self._rows,
            row(self._count.add_class("nbslurm-wide"), self._newer, self._older),
            self._buttons.widget,
            self._outcomes.add_class("nbslurm-scroll"),
            self._plots.widget,
        )
        self._draw()
        watcher.observers.append(self._update)

    def _wake(self, *_: object) -> None:
        self._throttle.make_due()
        watcher.wake()

    def refresh(self, words: str | None = None) -> None:
        if words is not None:
            self._words.value = words
        self._listing.throttle.make_due()
        self._wake()

    def _turn_page(self, pages: int) -> None:
        self._page += pages
        self._wake()

    def _choose(self, runs: list[Run]) -> None:
        self._chosen = runs
        self._plots.make_due()
        self._wake()

    def _choose_all(self) -> None:
        self._choose([] if self._chosen else list(self._matching))

    def _charts(self) -> list[curves.Chart]:
        return curves.overlaid({run.id: run.charts() for run in self._chosen[: len(curves.COLOURS)]})

    def _row(self, run: Run) -> widgets.HBox:
        def toggled(_: object) -> None:
            if box.value != (run in self._chosen):
                others = [each for each in self._chosen if each is not run]
                self._choose([*others, run] if box.value else others)

        box = widgets.Checkbox(run in self._chosen, indent=False)
        box.observe(toggled, "value")
        return widgets.HBox([box, widgets.HTML()]).add_class("nbslurm-listed")

    def _update(self) -> bool:
        """Redraw what is due, on the watcher's thread, and return whether there is more to draw soon."""
        chosen = self._chosen
        compared = chosen[: len(curves.COLOURS)]
        # A change of state is drawn at once, since the watcher stops calling when the last live run ends.
        versions = [(actions_of(run).version, run.tracker.status.state) for run in [*chosen, *self._kept]]
        if not self._throttle.seconds_until_due or versions != self._versions:
            self._versions = versions
            with self._throttle.measure():
                self._draw()
        is_live = any(run.tracker.is_live for run in compared)
        is_drawing = self._plots.draw([(run, run.charts_version()) for run in compared], is_live)
        return is_drawing or self._buttons.shows_confirmation or self._chosen != chosen

    def _draw(self) -> None:
        self._matching = matching = self._listing.matching(self._words.value, self._kind.value)
        if hidden := set(self._chosen).difference(matching):
            self._chosen = [run for run in self._chosen if run not in hidden]
        self._page = max(min(self._page, (len(matching) - 1) // _PAGE), 0)
        first, chosen = self._page * _PAGE, self._chosen
        shown = matching[first : first + _PAGE]
        summaries = {run: run.summary() for run in {*shown, *chosen}}
        replace_children(self._rows, self._kept, shown, self._row)
        for run, listed in self._kept.items():
            box, words = listed.children
            box.value, words.value = run in self._chosen, html_parts.list_row(summaries[run])
        resumable = [run.tracker.folder.requests for run in shown if summaries[run].state in states.RESUMABLE]
        change_detector.watch(self.refresh, [*index.roots(settings.default_root()), *resumable])
        self._buttons.draw({run: summaries[run] for run in chosen})
        self._outcomes.value = "".join(
            html_parts.text(f"{run.id}: {actions.message}", "error" if actions.has_failed else "")
            for run in chosen
            if (actions := actions_of(run)).message
        )
        self._all.description = "Choose none" if chosen else "Choose all"
        self._newer.disabled, self._older.disabled = first == 0, first + _PAGE >= len(matching)
        for pager in (self._newer, self._older):
            show_if(pager, len(matching) > _PAGE)
        count = f"{first + 1} to {first + len(shown)} of {len(matching):,}" if shown else "No run matches"
        advice = f"{len(chosen):,} chosen" if chosen else "choose runs to control them and to compare their curves"
        if len(chosen) > len(curves.COLOURS):
            advice += f", and the first {len(curves.COLOURS)} drawn"
        self._count.value = html_parts.text(
            f"{count} · {advice}" if self._listing.runs() else "You have no runs yet.", "quiet"
        )
