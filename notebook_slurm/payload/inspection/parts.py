"""The parts of the user's objects, under the paths that the user would call them by."""

import functools
import types
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from notebook_slurm.payload import packing
from notebook_slurm.payload.data.files import LARGE, Chunks

_MOST_ITEMS = 200  # of one dict or list


class _ByteCounter:
    """A file that only counts what is written to it."""

    size = 0

    def write(self, data: bytes) -> None:
        self.size += memoryview(data).nbytes


class _BufferSizes:
    """Measures the large buffers, and stores none."""

    def __init__(self) -> None:
        self.sizes_by_address: dict[int, int] = {}

    def add_large(self, chunks: Chunks, size: int) -> None:
        self.sizes_by_address[-size] = size  # of an array with gaps, which has no one address

    def add(self, memory: memoryview) -> bool:
        import numpy

        if memory.nbytes >= LARGE:
            self.sizes_by_address[numpy.frombuffer(memory, numpy.uint8).ctypes.data] = memory.nbytes
        return memory.nbytes >= LARGE


def probe(value: object, passed: frozenset[int]) -> tuple[int, dict[int, int]]:
    """Pickle to nowhere, stopping at the objects `passed` on the way here, so that a cycle is not counted.

    Return the pickle's size, and the sizes of its large buffers by address.
    """

    class Probe(packing.Packer):
        def persistent_id(self, value: object) -> str | None:
            return "passed" if id(value) in passed else None

    counter: Any = _ByteCounter()
    buffers = _BufferSizes()
    Probe(counter, buffers).dump(value)
    return counter.size, buffers.sizes_by_address


def _names_used(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_used(constant)


def of(value: Any, path: str) -> Iterator[tuple[str, object]]:
    """Yield what the value directly holds or uses, each with its path. `path` is the value's own."""
    if isinstance(value, types.FunctionType):
        for name in dict.fromkeys(_names_used(value.__code__)):
            if name in value.__globals__:
                yield f"{path} -> {name}", value.__globals__[name]
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield f"{path} -> {name}", cell.cell_contents
    elif isinstance(value, types.MethodType):
        yield from ((path, value.__self__), (path, value.__func__))
    elif isinstance(value, staticmethod | classmethod):
        yield path, value.__func__
    elif isinstance(value, property):
        yield from ((path, value.fget), (path, value.fset))
    elif isinstance(value, functools.partial):
        yield from ((path, value.func), (f"{path}.args", value.args), (path, value.keywords))
    elif isinstance(value, Mapping):
        for key, item in islice(value.items(), _MOST_ITEMS):
            yield f"{path}.{key}" if str(key).isidentifier() else f"{path}[{key!r}]", item
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value[:_MOST_ITEMS]):
            yield f"{path}[{index}]", item
    elif not packing.belongs_to_kernel(value):
        for name, item in getattr(value, "__dict__", {}).items():
            if name not in ("__dict__", "__weakref__", "_abc_impl", "_trainer", "trainer"):
                yield path if name in ("_modules", "_parameters", "_buffers") else f"{path}.{name}", item
        for kind in value.__bases__ if isinstance(value, type) else [type(value)]:
            yield kind.__name__, kind
