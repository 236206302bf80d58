"""References that do not keep the user's objects alive. Unlike `weakref`, they also work for dicts and lists."""

import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any

Reference = Callable[[], Any]  # returns the object, or None once it has been freed
_FULL_COLLECTION = 2


class _Holder:
    """Holds an object that Python cannot refer to weakly, until a collection finds that nothing else holds it."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __call__(self) -> Any:
        return self.value

    def count_references(self) -> int:
        return sys.getrefcount(self.value)


# One for each object, by its id. Two holders of one object would each take the other for its user.
_holders: "weakref.WeakValueDictionary[int, _Holder]" = weakref.WeakValueDictionary()


def _release_unused(phase: str, collection: dict[str, int]) -> None:
    if phase != "start" or collection["generation"] != _FULL_COLLECTION:
        return
    count_if_unused = _Holder([]).count_references()
    for entry in _holders.valuerefs():
        holder = entry()
        if holder is not None and holder.count_references() <= count_if_unused:
            holder.value = None


def reference(value: object) -> Reference:
    """Return a reference to the value that lets the garbage collector free it."""
    if type(value).__weakrefoffset__:
        return weakref.ref(value)
    if _release_unused not in gc.callbacks:
        gc.callbacks.append(_release_unused)
    holder = _holders.get(id(value))
    if holder is None or holder.value is not value:
        holder = _holders[id(value)] = _Holder(value)
    return holder
