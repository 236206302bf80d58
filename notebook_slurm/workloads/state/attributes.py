"""Plain attributes that training changes: counters, flags, lists of outputs, torchmetrics' running sums."""

import enum
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from notebook_slurm.private import torch as torch_private

_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic, enum.Enum)
_MAPPINGS = (dict, OrderedDict, defaultdict, Counter)
_SEQUENCES = (list, set, frozenset, deque)
_LOOKED_AT = 256  # elements of a container or an array, to tell whether it changed


def _is_plain(value: object, depth: int = 0) -> bool:
    if isinstance(value, _SCALARS) or type(value) is torch.Tensor:
        return True
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    if depth > 8:
        return False
    if isinstance(value, defaultdict) and not isinstance(value.default_factory, type | None):
        return False
    if type(value) in _MAPPINGS and isinstance(value, dict):
        return all(_is_plain(item, depth + 1) for item in value.items())
    if (type(value) in _SEQUENCES or isinstance(value, tuple)) and isinstance(value, Collection):
        return all(_is_plain(item, depth + 1) for item in value)
    return False


def _signature(value: object, depth: int = 0) -> object:
    """Cheap, and different once the value has been replaced or written to."""
    if isinstance(value, _SCALARS):
        return repr(value) if isinstance(value, float | np.generic) else value  # NaN differs from itself
    if isinstance(value, torch.Tensor):
        return id(value), torch_private.times_written(value) if type(value) is torch.Tensor else 0
    if isinstance(value, np.ndarray):
        return id(value), value.flat[:: value.size // (_LOOKED_AT * 64) + 1].tobytes()
    if isinstance(value, (*_MAPPINGS, *_SEQUENCES, tuple)) and depth < 3:
        items = value.items() if isinstance(value, dict) else value
        looked_at = islice(items, 0, None, len(value) // _LOOKED_AT + 1)
        return len(value), [_signature(item, depth + 1) for item in looked_at]
    return id(value)


def assign(namespace: dict[str, Any], name: str, value: Any) -> None:
    if not refill(namespace.get(name), value):
        namespace[name] = value


def refill(container: Any, value: Any) -> bool:
    """Restore in place, since other objects may hold the same container."""
    if type(container) is not type(value) or not isinstance(value, list | deque | dict | set):
        return False
    container.clear()
    (container.extend if isinstance(value, list | deque) else container.update)(value)
    return True


class Attributes:
    """Built after the start-up hooks, which run again on resume; whatever changes later is training's doing."""

    def __init__(self, namespaces: Mapping[str, dict[str, Any]], ignored: Collection[str]) -> None:
        self._namespaces = namespaces
        self._ignored = ignored
        # The values are held so that their ids are not reused.
        self._first = {
            path: {name: (value, _signature(value)) for name, value in self._items(namespace)}
            for path, namespace in namespaces.items()
        }

    def _items(self, namespace: dict[str, Any]) -> list[tuple[str, Any]]:
        return [item for item in namespace.items() if item[0] not in self._ignored and item[0][:2] != "__"]

    def capture(self) -> dict[str, Any]:
        changed, unsaved = {}, []
        for path, namespace in self._namespaces.items():
            first = self._first[path]
            differing = {
                name: value
                for name, value in self._items(namespace)
                if name not in first or first[name][1] != _signature(value)
            }
            plain = {name: value for name, value in differing.items() if _is_plain(value)}
            if others := [name for name in differing if name not in plain and not callable(differing[name])]:
                unsaved += [f"{path}.{name}".lstrip(".") for name in others]
                # A flag such as `is_open` must not come back without the thing that it stands for.
                plain = {name: value for name, value in plain.items() if value is not True or name == "training"}
            if plain:
                changed[path] = plain
        return {"changed": changed, "unsaved": unsaved}

    def restore(self, saved: dict[str, Any]) -> list[str]:
        for path in saved["changed"].keys() & self._namespaces.keys():
            for name, value in saved["changed"][path].items():
                assign(self._namespaces[path], name, value)
        return [f"{path} changed in training and cannot be saved" for path in saved["unsaved"]]
