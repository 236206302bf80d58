"""Walks the user's objects, naming each by a path that is the same in every attempt."""

import functools
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping

from notebook_slurm.payload import code_copy

_MAX_DEPTH = 6
_MAX_ITEMS = 64  # a larger container is taken for data, and is not searched
_LEAVES = (type, types.ModuleType, types.FunctionType, str, bytes, int, float, type(None))
_SKIPPED_ATTRIBUTES = ("_trainer", "trainer", "_iterator", "_parameters", "_buffers")


def notebook_globals() -> dict[str, object]:
    """Return the notebook's variables, each under ":name", so that class Net and a root "Net" differ."""
    return {f":{name}": value for name, value in vars(sys.modules["__main__"]).items() if not name.startswith("__")}


is_users_module = functools.cache(code_copy.is_users_module)


def is_users(value: object) -> bool:
    """Return whether the value's class, or one of its bases, is from the user's own code."""
    return any(is_users_module(kind.__module__) for kind in type(value).__mro__)


def _children(value: object) -> Iterator[tuple[object, object]]:
    if type(value) in (dict, list, tuple) and isinstance(value, dict | list | tuple):
        if len(value) <= _MAX_ITEMS:
            yield from value.items() if isinstance(value, dict) else enumerate(value)
    elif isinstance(value, types.MethodType):
        yield "__self__", value.__self__
    elif type(value).__name__ != "Trainer":
        attributes = getattr(value, "__dict__", {})
        yield from ((name, child) for name, child in attributes.items() if name not in _SKIPPED_ATTRIBUTES)


def walk(roots: Mapping[str, object], but_not_into: type | tuple[()] = ()) -> dict[str, object]:
    """Return the objects that can be reached from the roots, each under its shortest path."""
    found: dict[str, object] = {}
    seen: set[int] = set()
    waiting = deque((path, value, 0) for path, value in roots.items())
    while waiting:
        path, value, depth = waiting.popleft()
        if id(value) in seen or isinstance(value, _LEAVES):
            continue
        seen.add(id(value))
        found[path] = value
        if depth < _MAX_DEPTH and not isinstance(value, but_not_into):
            waiting.extend((f"{path}.{name}", child, depth + 1) for name, child in _children(value))
    return found
