"""The run's checkpoints, each with a button that loads its weights."""

from pathlib import Path

import ipywidgets as widgets

from notebook_slurm.client.button_actions import actions_of
from notebook_slurm.client.run import Run
from notebook_slurm.ui.views import html_parts
from notebook_slurm.ui.widgets.buttons import button
from notebook_slurm.ui.widgets.parts import replace_children, row, show_if

_NEWEST = 30
_LABEL = "Load weights"


class Checkpoints:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._history = run.tracker.history
        self._has_model = self._history.traits.result_is_model
        self._kept: dict[tuple[Path, str], widgets.Widget] = {}
        self._none, self._rows = widgets.HTML(html_parts.text("There is none yet.", "quiet")), widgets.VBox()
        self.widget = widgets.VBox([self._none, self._rows]).add_class("nbslurm-scroll")
        self.load_last = self._button(None)

    def _button(self, path: Path | None) -> widgets.Button:
        """Return a button that loads this checkpoint's weights, or with None those of the last one."""

        def load() -> str:
            chosen = path or self._run.checkpoints[-1]
            self._run.load(checkpoint=chosen)
            return f"Loaded {chosen.name} into the model"

        tip = f"Put {'these' if path else 'the last'} weights into the notebook's model"
        made = button(_LABEL, "download", tip, lambda: actions_of(self._run).perform(_LABEL, load))
        show_if(made, self._has_model)
        return made

    def _row(self, key: tuple[Path, str]) -> widgets.Box:
        path, about = key
        words = widgets.HTML(html_parts.text(about) + html_parts.text(path.name, "quiet")).add_class("nbslurm-wide")
        return row(words, self._button(path)).add_class("nbslurm-checkpoint")

    def draw(self, is_shown: bool) -> None:
        history = self._history
        self.load_last.disabled = not history.checkpoints or _LABEL in actions_of(self._run).busy
        if not is_shown:
            return
        with self._run.tracker.lock:
            newest_first = list(history.checkpoints.values())[-_NEWEST:][::-1]
            rows = [(history.folder.checkpoints / each.name, html_parts.describe(each)) for each in newest_first]
            if best := history.best_checkpoint:
                rows.insert(0, (Path(best), "the best of your ModelCheckpoint"))
        replace_children(self._rows, self._kept, rows, self._row)
        show_if(self._none, not rows)
