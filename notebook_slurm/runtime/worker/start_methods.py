"""Lets the processes that the work starts, such as loader workers, use the classes and functions of cells."""

import io
import pickle
import sys
import types
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

from notebook_slurm.private import python


def _is_from_a_cell(value: object) -> bool:
    return isinstance(value, type | types.FunctionType) and value.__module__ == "__main__"


def _load_and_name(pickled: bytes) -> object:
    """Unpickle a cell's class or function in a spawned process, and add it to the empty `__main__` there.

    What the process sends back is pickled by name, so those names must exist.
    """
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    value = unpickler.load()
    for definition in unpickler.load():
        vars(sys.modules["__main__"]).setdefault(definition.__qualname__, definition)
    return value


def _reduce_cell_definition(self: ForkingPickler, value: Any) -> Any:
    # Pickle by value only while a process is being started. After that, items of queues go by name, as usual.
    if not _is_from_a_cell(value) or not get_spawning_popen():
        return NotImplemented
    definitions = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, part: Any) -> Any:
            if _is_from_a_cell(part) and part.__qualname__.isidentifier():
                definitions.append(part)
            return super().reducer_override(part)

    pickler = Pickler(buffer := io.BytesIO())
    pickler.dump(value)
    pickler.dump(list(definitions))
    return _load_and_name, (buffer.getvalue(),)


def prepare() -> None:
    """Fork by default, as Python did before 3.14, since then a process has all of the notebook's names at once."""
    python.fork_by_default()
    ForkingPickler.reducer_override = _reduce_cell_definition  # type: ignore[method-assign,assignment]
