"""Writes and reads the payload: the work, pickled with the classes and functions that cells define."""

import io
import json
import os
import pickle
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any

from notebook_slurm.payload import trainers, versions
from notebook_slurm.payload.cell_sources import Cells
from notebook_slurm.payload.data import devices, files
from notebook_slurm.payload.data.buffers import Buffers
from notebook_slurm.payload.data.files import BufferStore, DataFiles
from notebook_slurm.payload.data.reading import Damaged, Reader
from notebook_slurm.payload.loading.other_python import Recompiler
from notebook_slurm.payload.loading.unpickling import Unpickler
from notebook_slurm.private import cloudpickle
from notebook_slurm.private import torch as torch_private
from notebook_slurm.store.folder import RunFolder

Definition = type | types.FunctionType
_MAIN = "main"  # how format 1 names the notebook's globals
_OFFSET_BYTES = 8


@dataclass
class Payload:
    work: Any
    definitions: list[Definition]  # what travelled by value, in the same order on both sides


def belongs_to_kernel(value: object) -> bool:
    """Return whether it is a widget or an open file, which would pickle as a copy that nobody sees."""
    if type(value) is io.TextIOWrapper:
        return value not in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return issubclass(type(value), getattr(sys.modules.get("ipywidgets"), "Widget", ()))


def main_globals() -> dict[str, Any]:
    """Return the notebook's globals. A payload names this function, and `load` puts its own in its place."""
    return vars(sys.modules["__main__"])


def make_definition(index: int, make: Callable[..., Definition], arguments: tuple[object, ...]) -> Definition:
    """Make an empty class or function. A payload names this, so that `load` can give the original in its place."""
    return make(*arguments)


def fill_definition(definition: Definition, state: tuple[Callable[[Definition, object], None], object]) -> None:
    """Fill a new class or function. A payload names this, so that `load` can leave an original as it is."""
    fill, contents = state
    fill(definition, contents)


def _numbered(reduction: tuple[Any, ...], index: int) -> tuple[Any, ...]:
    """Return cloudpickle's way to pickle a definition, routed through `make_definition` and `fill_definition`."""
    match reduction:
        case (make, arguments, contents, None, None, fill):
            return make_definition, (index, make, arguments), (fill, contents), None, None, fill_definition
    return reduction  # a built-in type, which is looked up and not made


class _MainGlobals(dict[str, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return main_globals, ()


class Packer(cloudpickle.Pickler):
    """Pickles the work, and notes which definitions, modules and cells it needs."""

    def __init__(self, file: IO[bytes], data: BufferStore) -> None:
        self._data = Buffers(data)
        super().__init__(file, protocol=5, buffer_callback=self._data.keep_in_band)
        self.stand_in_for_globals(vars(sys.modules["__main__"]), _MainGlobals())
        self.definitions: list[Definition] = []
        self.named: list[Definition] = []  # what the job imports
        self.modules: dict[str, None] = {}
        self.cells = Cells()

    def _reduce_definition(self, definition: Definition) -> Any:
        reduction = super().reducer_override(definition)
        if reduction is NotImplemented:
            self.named.append(definition)
            self.modules[str(definition.__module__)] = None
            return NotImplemented
        if (compiled := torch_private.reduce_compiled(definition)) is not NotImplemented:
            return compiled
        self.definitions.append(definition)
        return _numbered(reduction, len(self.definitions) - 1)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType or issubclass(kind, type):
            return self._reduce_definition(value)
        if issubclass(kind, types.ModuleType):
            self.modules[value.__name__] = None
        if kind is types.CodeType:
            return cloudpickle.reduce_code(value, self.cells.add(value))
        if value is os.environ:  # the job has its own, and this one holds secrets
            return getattr, (os, "environ")
        if belongs_to_kernel(value):
            if isinstance(value, io.TextIOWrapper):
                raise pickle.PicklingError(f"cannot pickle the open file {value.name!r}")
            raise pickle.PicklingError(f"cannot pickle the widget {kind.__name__}")
        for reduce in (self._data.reduce, trainers.reduce, torch_private.reduce_compiled):
            if (reduction := reduce(value)) is not NotImplemented:
                return reduction
        return super().reducer_override(value)


def dump(work: object, folder: RunFolder, data: DataFiles) -> Packer:
    """Write the payload: the work, its definitions, the list of where its buffers lie, and that list's offset."""
    with folder.payload.open("wb") as file:
        packer = Packer(file, data)
        packer.dump(work)
        packer.dump(list(packer.definitions))
        places_offset = file.tell()
        pickle.dump(data.places(), file)
        file.write(places_offset.to_bytes(_OFFSET_BYTES))
    files.link_into(folder, data.paths)
    packer.cells.write(folder.cells)
    return packer


def recompiler_for(folder: RunFolder) -> Recompiler | None:
    """Return what this Python needs to load the run's code, or None if it is of the version that submitted it."""
    if versions.is_this_python(folder.read_spec().versions):
        return None
    return Recompiler(json.loads(folder.cells.read_bytes()) if folder.cells.exists() else {})


def _read_places(folder: RunFolder) -> list[files.Place | str]:
    try:
        with folder.payload.open("rb") as file:
            file.seek(-_OFFSET_BYTES, os.SEEK_END)
            file.seek(int.from_bytes(file.read()))
            return list(pickle.load(file))
    except Exception as error:  # a damaged pickle can raise almost anything
        raise Damaged(folder.payload, error) from None


def load(
    folder: RunFolder,
    main: dict[str, Any],
    placement: devices.Placement = devices.on_own_device,
    originals: Sequence[Definition | None] = (),
) -> Payload:
    """Unpickle the payload, with `main` as the globals of the cells' functions.

    The process that submitted it may give the `originals` of its definitions, with None for any that it no longer has.
    The work is then made of those, and not of copies.
    """
    folder.require_own()
    places = _read_places(folder)
    reader = Reader(folder, places)
    original_ids = set(map(id, originals))

    def make_unless_original(index: int, make: Callable[..., Definition], arguments: tuple[object, ...]) -> Definition:
        original = originals[index] if originals else None
        return make(*arguments) if original is None else original

    def fill_unless_original(definition: Definition, state: Any) -> None:
        if id(definition) not in original_ids:
            fill_definition(definition, state)

    class Unpacker(Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            if found is main_globals:
                return lambda: main
            if found is make_definition:
                return make_unless_original
            return fill_unless_original if found is fill_definition else found

        def persistent_load(self, name: str) -> object:  # in format 1
            return main if name == _MAIN else reader.buffer(name)

    buffers = [reader.buffer(place) for place in places]
    with folder.payload.open("rb") as file:
        unpacker = Unpacker(file, placement=placement, recompiler=recompiler_for(folder), buffers=buffers)
        return Payload(work=unpacker.load(), definitions=unpacker.load())


def by_name(definitions: Sequence[Definition | None]) -> dict[str, Definition]:
    """Return the definitions that plain pickle, and so a checkpoint, knows as `__main__.NAME`."""
    return {
        definition.__qualname__: definition
        for definition in reversed(definitions)
        if definition is not None and definition.__module__ == "__main__" and definition.__qualname__.isidentifier()
    }


def aliases(definitions: Sequence[Definition | None]) -> dict[str, type]:
    """Return a second name for each of the cells' classes, since a later definition may have taken its own."""
    return {
        f"{definition.__name__}__{index}": definition
        for index, definition in enumerate(definitions)
        if isinstance(definition, type) and definition.__module__ == "__main__"
    }
