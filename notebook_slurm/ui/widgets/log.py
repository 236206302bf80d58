"""The panel's log, which shows the tail of one rank or of all, or the lines that a search finds."""

import ipywidgets as widgets

from notebook_slurm.store.history import StoredHistory
from notebook_slurm.throttle import Throttle
from notebook_slurm.ui.views import html_parts, logs
from notebook_slurm.ui.widgets.parts import Background, Wake, row, show_if


class Log:
    def __init__(self, history: StoredHistory, wake: Wake) -> None:
        self._history = history
        self._throttle = Throttle(seconds=0.2, share=0.015)
        self._tail = logs.Tail(history)
        self._shown: tuple[str, int | None] = ("", None)
        self._search_result = Background("")
        self._words = widgets.Text(placeholder="Search the whole log", continuous_update=False)
        self._rank = widgets.Dropdown(options=[("all ranks", None)], tooltip="Whose log to show")
        self._follow = widgets.ToggleButton(True, description="follow", tooltip="Turn off to hold the log still")
        for control in (self._words, self._rank, self._follow):
            control.observe(wake, "value")
        self.tools = row(self._words.add_class("nbslurm-wide"), self._rank, self._follow.add_class("nbslurm-chip"))
        self.widget = widgets.HTML().add_class("nbslurm-log")

    @property
    def _asked(self) -> tuple[str, int | None]:
        """Return the words to search for and the rank, as the controls have them now."""
        return self._words.value.strip(), self._rank.value

    def _search(self) -> str:
        words, rank = asked = self._shown
        count, lines = logs.search(self._history, words, rank, is_wanted=lambda: self._asked == asked)
        found = f"{count:,} {'match' if count == 1 else 'matches'} in the whole log"
        if count > len(lines):
            found += f"; these are the last {len(lines)} lines"
        return html_parts.preformatted(lines) + html_parts.text(found, "quiet")

    def draw(self, is_live: bool) -> bool:
        """Update the log, and return whether it must be drawn again because a search is under way."""
        ranks = logs.ranks(self._history)
        if len(self._rank.options) != len(ranks) + 1:
            self._rank.options = [("all ranks", None), *((f"rank {rank}", rank) for rank in ranks)]
            self._rank.index = 0
            show_if(self._rank, len(ranks) > 1)
        if self._search_result.is_busy:
            return True
        if is_new := self._asked != self._shown:
            self._shown = self._asked
            self._tail = logs.Tail(self._history, self._shown[1])
        if self._shown[0] and is_new:
            self.widget.value = html_parts.text("Searching…", "quiet")
            self._search_result.start(self._search, on_error=str)
            return True
        if self._shown[0]:
            self.widget.value = self._search_result.value
        elif is_new or (self._follow.value and not (is_live and self._throttle.seconds_until_due)):
            self._draw_tail(is_new)
        return False

    def _draw_tail(self, is_new: bool) -> None:
        with self._throttle.measure():
            if self._tail.refresh() or is_new:
                self.widget.value = html_parts.preformatted(self._tail.lines)
            else:
                self._throttle.make_due()
