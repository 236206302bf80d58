"""Helpers that every part of a panel uses."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

import ipywidgets as widgets

from notebook_slurm.ui.views import html_parts

Wake = Callable[..., None]
Key = TypeVar("Key")
Value = TypeVar("Value")


def frame(*children: widgets.Widget) -> widgets.Box:
    """Return the outer box of a panel, which carries the style sheet."""
    style = widgets.HTML(f"<style>{html_parts.style()}</style>", layout={"display": "none"})
    return widgets.VBox([style, *children]).add_class("nbslurm")


def row(*children: widgets.Widget) -> widgets.Box:
    return widgets.HBox(children).add_class("nbslurm-controls")


def show_if(widget: widgets.Widget, condition: object) -> None:
    widget.layout.display = None if condition else "none"


def discard(widget: widgets.Widget) -> None:
    """Close a widget and its parts. ipywidgets keeps each until it is closed, and a layout or style is a widget too."""
    for child in getattr(widget, "children", ()):
        discard(child)
    for name in ("layout", "style"):
        if part := getattr(widget, name, None):
            discard(part)
    widget.close()


def replace_children(
    box: widgets.Box, kept: dict[Key, widgets.Widget], keys: list[Key], make: Callable[[Key], widgets.Widget]
) -> None:
    """Give the box one child for each key. Those in `kept` are reused, so the browser is not sent them again."""
    gone = [kept.pop(key) for key in kept.keys() - set(keys)]
    kept.update({key: make(key) for key in keys if key not in kept})
    box.children = [kept[key] for key in keys]
    for widget in gone:
        discard(widget)


class Background(Generic[Value]):
    """A value that is computed on a thread of its own, so that the rest of the panel never waits for it."""

    def __init__(self, value: Value) -> None:
        self.value = value
        self._thread: threading.Thread | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def start(self, work: Callable[[], Value], on_error: Callable[[str], Value]) -> None:
        """Start computing the value. If that fails, `on_error` gets the error as HTML and gives the value instead."""

        def in_thread() -> None:
            try:
                self.value = work()
            except Exception as error:
                self.value = on_error(html_parts.text(f"{type(error).__name__}: {error}", "error"))

        self._thread = threading.Thread(target=in_thread, name="notebook-slurm panel", daemon=True)
        self._thread.start()
