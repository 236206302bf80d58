"""Acts on a module as soon as it is imported, without being the one to import it."""

import importlib
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

Listener = Callable[[types.ModuleType], None]
_listeners: defaultdict[str, list[Listener]] = defaultdict(list)


class _Finder:
    """Finds modules as Python does, and calls their listeners once they have run."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _listeners else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_tell(module: types.ModuleType) -> None:
                execute(module)
                for listener in _listeners[name]:
                    listener(module)

            spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec


def if_imported(name: str) -> Any:
    """Return a module if it has been imported, or None. If a panel's thread is still importing it, wait for that."""
    return importlib.import_module(name) if sys.modules.get(name) else None


def after_import(name: str, listener: Listener) -> None:
    """Call the listener once the module is imported, which may be now. One that is given twice is called once."""
    if not _listeners:
        sys.meta_path.insert(0, _Finder())
    if listener not in _listeners[name]:
        _listeners[name].append(listener)
        if name in sys.modules:
            listener(sys.modules[name])
