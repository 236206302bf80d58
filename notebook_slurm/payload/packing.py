"""The work, pickled with the classes and functions that cells define."""

import functools
import io
import json
import mmap
import os
import pickle
import sys
import types
from dataclasses import dataclass
from typing import IO, Any

from notebook_slurm.errors import UsageError
from notebook_slurm.payload import trainers, versions
from notebook_slurm.payload.cell_sources import Cells
from notebook_slurm.payload.data import devices, files
from notebook_slurm.payload.data.buffers import Buffers
from notebook_slurm.payload.data.files import DataFiles
from notebook_slurm.payload.loading.other_python import Recompiler
from notebook_slurm.payload.loading.unpickling import Unpickler
from notebook_slurm.private import cloudpickle
from notebook_slurm.private import torch as torch_private
from notebook_slurm.store.folder import RunFolder, require_private

Definition = type | types.FunctionType
_MAIN = "main"


@dataclass
class Payload:
    work: Any
    definitions: list[Definition]  # what travelled by value, in the same order on both sides


def belongs_to_kernel(value: object) -> bool:
    """A widget or an open file, which would pickle as a copy that nobody sees."""
    if type(value) is io.TextIOWrapper:
        return value not in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return issubclass(type(value), getattr(sys.modules.get("ipywidgets"), "Widget", ()))


def main_globals() -> dict[str, Any]:
    """A payload names this where the notebook's globals belong, and `load` puts its own in its place."""
    return vars(sys.modules["__main__"])


class _MainGlobals(dict[str, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return main_globals, ()


class Packer(cloudpickle.Pickler):
    def __init__(self, file: IO[bytes], data: DataFiles) -> None:
        self._data = Buffers(data)
        super().__init__(file, protocol=5, buffer_callback=self._data.keep_in_band)
        self.stand_in_for_globals(vars(sys.modules["__main__"]), _MainGlobals())
        self.definitions: list[Definition] = []
        self.named: list[Definition] = []  # what the job imports
        self.modules: dict[str, None] = {}
        self.cells = Cells()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType or issubclass(kind, type):
            reduction = super().reducer_override(value)
            if reduction is NotImplemented:
                self.named.append(value)
                self.modules[str(value.__module__)] = None
            elif (compiled := torch_private.reduce_compiled(value)) is not NotImplemented:
                return compiled
            else:
                self.definitions.append(value)
            return reduction
        if issubclass(kind, types.ModuleType):
            self.modules[value.__name__] = None
        if kind is types.CodeType:
            return cloudpickle.reduce_code(value, self.cells.add(value))
        if value is os.environ:  # the job has its own, and this one holds secrets
            return getattr, (os, "environ")
        if belongs_to_kernel(value):
            what = (
                f"the open file {value.name!r}"
                if isinstance(value, io.TextIOWrapper)
                else f"the widget {kind.__name__}"
            )
            raise pickle.PicklingError(f"cannot pickle {what}")
        for reduce in (self._data.reduce, trainers.reduce, torch_private.reduce_compiled):
            if (reduction := reduce(value)) is not NotImplemented:
                return reduction
        return super().reducer_override(value)


def dump(work: object, folder: RunFolder, data: DataFiles) -> Packer:
    """Writes the work, its definitions, the names of its buffers, and where those names start."""
    with folder.payload.open("wb") as file:
        packer = Packer(file, data)
        packer.dump(work)
        packer.dump(list(packer.definitions))
        names_start = file.tell()
        pickle.dump(data.places(), file)
        file.write(names_start.to_bytes(8))
    packer.cells.write(folder.cells)
    return packer


def recompiler_for(folder: RunFolder) -> Recompiler | None:
    """Return what this Python needs to load the run's code, or None if it is of the version that submitted it."""
    if versions.is_this_python(folder.read_spec().versions):
        return None
    return Recompiler(json.loads(folder.cells.read_bytes()) if folder.cells.exists() else {})


def load(folder: RunFolder, main: dict[str, Any], placement: devices.Placement = devices.on_own_device) -> Payload:
    """Unpickle, with `main` as the globals of the cells' functions."""
    folder.require_own()

    def damaged(path: object, error: Exception) -> UsageError:
        return UsageError(f"{path} is missing or damaged ({error}), so the work has to be submitted again.")

    def buffer(place: str | files.Place) -> object:
        if isinstance(place, str):  # in format 1
            return mapped(place)
        name, offset, size = place
        file = mapped(name) if size >= files.LARGE else pack(name)
        if len(file) < offset + size:
            raise damaged(f"A data file of {folder.id}", EOFError(f"{name} is cut short"))
        return file if size >= files.LARGE else memoryview(file)[offset : offset + size]

    def mapped(name: str) -> mmap.mmap:
        try:
            require_private(folder.data)
            return files.map_file(folder.data / name)
        except (FileNotFoundError, ValueError) as error:
            raise damaged(f"A data file of {folder.id}", error) from None

    pack = functools.cache(mapped)  # a large buffer gets a map of its own, since an equal one shares its file

    class Unpacker(Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return (lambda: main) if found is main_globals else found

        def persistent_load(self, name: str) -> object:  # in format 1
            return main if name == _MAIN else mapped(name)

    try:
        with folder.payload.open("rb") as file:
            file.seek(-8, os.SEEK_END)
            file.seek(int.from_bytes(file.read()))
            names = pickle.load(file)
    except Exception as error:
        raise damaged(folder.payload, error) from None
    with folder.payload.open("rb") as file:
        unpacker = Unpacker(
            file, placement=placement, recompiler=recompiler_for(folder), buffers=list(map(buffer, names))
        )
        return Payload(unpacker.load(), unpacker.load())


def by_name(definitions: list[Definition]) -> dict[str, Definition]:
    """The definitions that plain pickle, and so a checkpoint, knows as `__main__.NAME`."""
    return {
        definition.__qualname__: definition
        for definition in reversed(definitions)
        if definition.__module__ == "__main__" and definition.__qualname__.isidentifier()
    }


def aliases(definitions: list[Definition]) -> dict[str, type]:
    """Names for cells' classes that have lost theirs to a later definition."""
    return {
        f"{definition.__name__}__{place}": definition
        for place, definition in enumerate(definitions)
        if isinstance(definition, type) and definition.__module__ == "__main__"
    }
