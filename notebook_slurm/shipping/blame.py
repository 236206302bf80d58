"""Finds what in the user's objects cannot be pickled, and the way to it."""

import os
import types
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from notebook_slurm.shipping.buffers import Buffers
from notebook_slurm.shipping.payload import Packer

_WIDEST = 200


class _NoFiles(Buffers):
    def put(self, memory: memoryview) -> str:
        return ""


class _Probe(Packer):
    """Stops at what the search has already passed through, so that a cycle is not blamed."""

    passed: frozenset[int] = frozenset()

    def persistent_id(self, value: object) -> str | None:
        return "passed" if id(value) in self.passed else super().persistent_id(value)


def _pickles(value: object, passed: frozenset[int]) -> bool:
    with open(os.devnull, "wb") as nowhere:
        probe = _Probe(nowhere, _NoFiles(Path()))
        probe.passed = passed
        try:
            probe.dump(value)
        except Exception:
            return False
    return True


def _names_used(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_used(constant)


def _parts(value: Any, path: str) -> Iterator[tuple[str, object]]:
    if isinstance(value, types.FunctionType):
        for name in _names_used(value.__code__):
            if name in value.__globals__:
                yield f"{path} -> {name}", value.__globals__[name]
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield f"{path} -> {name}", cell.cell_contents
    elif isinstance(value, types.MethodType):
        yield from ((path, value.__self__), (path, value.__func__))
    elif isinstance(value, Mapping):
        for key, item in islice(value.items(), _WIDEST):
            yield f"{path}.{key}" if str(key).isidentifier() else f"{path}[{key!r}]", item
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value[:_WIDEST]):
            yield f"{path}[{index}]", item
    else:
        for name, item in getattr(value, "__dict__", {}).items():
            if name not in ("__dict__", "__weakref__", "_abc_impl"):
                yield path if name == "_modules" else f"{path}.{name}", item
        for kind in value.__bases__ if isinstance(value, type) else [type(value)]:
            yield kind.__name__, kind


def culprit(roots: Mapping[str, object]) -> str | None:
    """A path such as `Net.training_step -> lookup -> DB`."""
    found, passed = None, frozenset[int]()
    parts = iter(roots.items())
    while True:
        failing = ((path, part) for path, part in parts if id(part) not in passed and not _pickles(part, passed))
        if (step := next(failing, None)) is None:
            return found
        found, value = step
        passed |= {id(value)}
        parts = _parts(value, found)
