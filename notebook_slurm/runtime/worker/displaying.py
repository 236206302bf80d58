"""Sends `display()` and matplotlib's figures to the run's folder.

It starts no IPython shell: that is slow, and makes libraries behave as if they were in a notebook.
"""

import base64
import builtins
import functools
import importlib
import io
import os
import sys
import types
from collections import deque
from collections.abc import Callable
from typing import Any

from notebook_slurm.payload.import_hooks import after_import
from notebook_slurm.store import displays
from notebook_slurm.store.folder import RunFolder

_MOST_UNWRITTEN = 100

_folder: RunFolder | None = None
_unwritten: deque[tuple[displays.Bundle, str | None]] = deque()  # each with its display id, oldest first
os.register_at_fork(after_in_child=_unwritten.clear)


def _png(figure: Any) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", bbox_inches="tight")
    return image.getvalue()


@functools.cache
def _formatter() -> Callable[..., tuple[dict[str, Any], dict[str, Any]]]:
    from IPython.core.formatters import DisplayFormatter

    formatter: Any = DisplayFormatter()
    formatter.formatters["image/png"].for_type_by_name("matplotlib.figure", "Figure", _png)
    return formatter.format  # type: ignore[no-any-return]


def _publish(data: dict[str, Any], metadata: dict[str, Any], display_id: str | None = None) -> None:
    data.pop("application/vnd.jupyter.widget-view+json", None)  # its model lives in no kernel
    if _folder is None or (data.keys() == {"text/plain"} and not display_id):
        print(data.get("text/plain", ""))
        return
    encoded = {
        kind: base64.b64encode(each).decode() if isinstance(each, bytes) else each for kind, each in data.items()
    }
    _unwritten.append(({"data": encoded, "metadata": metadata}, display_id))
    if not flush() and len(_unwritten) > _MOST_UNWRITTEN:
        _unwritten.popleft()
        print("[nbslurm] a displayed output is lost, because it could not be written", file=sys.stderr)


def flush() -> bool:
    """Write the outputs that are waiting, and return whether the disk took them. What it did not take is kept."""
    while _folder:
        try:
            oldest = _unwritten.popleft()
        except IndexError:  # asking first would not do, as other threads may display too
            break
        try:
            displays.add(_folder, *oldest)
        except OSError:
            _unwritten.appendleft(oldest)
            return False
    return True


def display(*objects: Any, raw: bool = False, display_id: str | bool | None = None, **_: Any) -> Any:
    """Stand in for IPython's `display`."""
    name = os.urandom(8).hex() if display_id is True else display_id
    for each in objects:
        data, metadata = (dict(each), {}) if raw else _formatter()(each)
        if data:  # an object may display itself, through further calls
            _publish(data, metadata, name or None)
    return importlib.import_module("IPython.display").DisplayHandle(name) if name else None


def _show_figure(figure: Any, *_: object, **__: object) -> None:
    _publish({"image/png": _png(figure), "text/plain": repr(figure)}, {})


def show_figures(*_: object, **__: object) -> None:
    """Show and close the open figures, as a notebook does on `plt.show()` and at the end of a cell."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot is None:
        return
    for figure in map(pyplot.figure, pyplot.get_fignums()):
        if figure.axes:
            _show_figure(figure)
    pyplot.close("all")


def _take_over_ipython(module: types.ModuleType) -> None:
    vars(module).update(display=display, clear_output=lambda wait=False: None)


def _take_over_pyplot(pyplot: Any) -> None:
    pyplot.show, pyplot.Figure.show = show_figures, _show_figure


def _take_over_tqdm(notebook: Any) -> None:
    notebook.tqdm = notebook.tqdm_notebook = sys.modules["tqdm.std"].tqdm
    notebook.trange = notebook.tnrange = sys.modules["tqdm.std"].trange


def capture(folder: RunFolder) -> None:
    """From now on, save what this process displays in the run's folder."""
    global _folder
    _folder = folder
    vars(builtins)["display"] = display
    for name in ("IPython.core.display_functions", "IPython.display"):
        after_import(name, _take_over_ipython)
    after_import("matplotlib.pyplot", _take_over_pyplot)
    after_import("tqdm.notebook", _take_over_tqdm)
