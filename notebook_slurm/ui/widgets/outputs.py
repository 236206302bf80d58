"""Shows the latest outputs that the work has displayed, with buttons that page back to earlier ones."""

import ipywidgets as widgets

from notebook_slurm.store.displays import Displays
from notebook_slurm.store.folder import RunFolder
from notebook_slurm.ui.views import html_parts
from notebook_slurm.ui.widgets.buttons import button
from notebook_slurm.ui.widgets.parts import Wake, replace_children, row, show_if

_MAX_BYTES = 4 << 20  # more would stall the page, and a server drops messages of 10 MB


class Outputs:
    def __init__(self, folder: RunFolder, at_once: int, wake: Wake) -> None:
        self._folder, self._at_once, self._wake = folder, at_once, wake
        self._displays = Displays(folder)
        self._count = 0
        self._end: int | None = None  # None follows the newest
        self._kept: dict[str, widgets.Widget] = {}
        self._earlier = button("Earlier", "chevron-left", "", lambda: self._turn_page(-1))
        self._later = button("Later", "chevron-right", "", lambda: self._turn_page(1))
        self._place, self._shown = widgets.HTML(), widgets.VBox()
        self._pager = row(self._earlier, self._later, self._place)
        self.widget = widgets.VBox([self._shown, self._pager])
        show_if(self._pager, False)

    def _turn_page(self, direction: int) -> None:
        end = max((self._end or self._count) + direction * self._at_once, self._at_once)
        self._end = end if end < self._count else None
        self._wake()

    def _output(self, name: str) -> widgets.Widget:
        try:
            bundle = self._displays.read(name)
        except (OSError, ValueError) as error:
            return widgets.HTML(html_parts.text(f"An output cannot be read: {error}", "error"))
        if sum(len(str(data)) for data in bundle["data"].values()) > _MAX_BYTES:
            return widgets.HTML(html_parts.text(f"Too large to show: {self._folder.displayed / name}.json", "quiet"))
        return widgets.Output(outputs=({"output_type": "display_data", **bundle},))

    def draw(self) -> None:
        names = self._displays.names()
        self._count, end = len(names), self._end or len(names)
        start = max(end - self._at_once, 0)
        replace_children(self._shown, self._kept, names[start:end], self._output)
        self._earlier.disabled, self._later.disabled = start == 0, end == len(names)
        self._place.value = html_parts.text(f"outputs {start + 1} to {end} of {len(names)}", "quiet")
        show_if(self._pager, len(names) > self._at_once)
