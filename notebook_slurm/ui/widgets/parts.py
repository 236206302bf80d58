"""Small things that every part of a panel uses."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import ipywidgets as widgets

from notebook_slurm.ui.views import html_parts

Wake = Callable[..., None]
Value = TypeVar("Value")


def frame(*children: Any) -> Any:
    style = widgets.HTML(f"<style>{html_parts.style()}</style>", layout={"display": "none"})
    return widgets.VBox([style, *children]).add_class("nbslurm")


def row(*children: Any) -> Any:
    return widgets.HBox(children).add_class("nbslurm-controls")


def show_if(widget: Any, condition: object) -> None:
    widget.layout.display = None if condition else "none"


def discard(widget: Any) -> None:
    """ipywidgets keeps every widget until it is closed, and its layout and style are widgets too."""
    for part in (
        *getattr(widget, "children", ()),
        *filter(None, (getattr(widget, name, None) for name in ("layout", "style"))),
    ):
        discard(part)
    widget.close()


def replace_children(box: Any, kept: dict[Any, Any], keys: list[Any], make: Callable[[Any], Any]) -> None:
    """A child for each key. Those that are in `kept` already are not sent again."""
    gone = [kept.pop(key) for key in kept.keys() - set(keys)]
    kept.update({key: make(key) for key in keys if key not in kept})
    box.children = [kept[key] for key in keys]
    for widget in gone:
        discard(widget)


class Background(Generic[Value]):
    """Slow work on a thread of its own, so that the log never waits for it."""

    def __init__(self, value: Value) -> None:
        self.value = value
        self._thread: threading.Thread | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def start(self, work: Callable[[], Value], on_error: Callable[[str], Value]) -> None:
        def in_thread() -> None:
            try:
                self.value = work()
            except Exception as error:
                self.value = on_error(html_parts.text(f"{type(error).__name__}: {error}", "error"))

        self._thread = threading.Thread(target=in_thread, name="notebook-slurm panel", daemon=True)
        self._thread.start()
