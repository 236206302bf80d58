"""The work, pickled with the classes and functions that cells define."""

import io
import os
import pickle
import sys
import types
from dataclasses import dataclass
from typing import IO, Any

from notebook_slurm.private import cloudpickle
from notebook_slurm.shipping import buffers, recipe
from notebook_slurm.shipping.buffers import Buffers, DataFile
from notebook_slurm.shipping.cells import Cells
from notebook_slurm.store.folder import RunFolder

Definition = type | types.FunctionType
_MAIN = "main"


@dataclass
class Payload:
    work: Any
    definitions: list[Definition]  # what travelled by value, in the same order on both sides


class Packer(cloudpickle.Pickler):
    def __init__(self, file: IO[bytes], data: Buffers) -> None:
        super().__init__(file, protocol=5, buffer_callback=self._keep_in_band)
        self._data = data
        self._main = self.stand_in_for_globals(vars(sys.modules["__main__"]))
        self.out_of_band: list[str] = []
        self.definitions: list[Definition] = []
        self.cells = Cells()

    def _keep_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < buffers.LARGE:
            return True
        self.out_of_band.append(self._data.put(buffer.raw()))
        return False

    def persistent_id(self, value: object) -> str | None:
        if value is self._main:
            return _MAIN
        return value.name if type(value) is DataFile else None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType or issubclass(kind, type):
            reduction = super().reducer_override(value)
            if reduction is not NotImplemented:
                self.definitions.append(value)
            return reduction
        if kind is types.CodeType:
            return cloudpickle.reduce_code(value, self.cells.add(value))
        if value is os.environ:  # the job has its own, and this one holds secrets
            return getattr, (os, "environ")
        if kind is io.TextIOWrapper and value not in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            raise pickle.PicklingError(f"cannot pickle the open file {value.name!r}")
        reduction = self._data.reduce(value)
        reduction = recipe.reduce(value) if reduction is NotImplemented else reduction
        return super().reducer_override(value) if reduction is NotImplemented else reduction


def dump(work: object, folder: RunFolder, data: Buffers) -> Packer:
    """Writes the work, its definitions, the names of its buffers, and where those names start."""
    with folder.payload.open("wb") as file:
        packer = Packer(file, data)
        packer.dump(work)
        packer.dump(list(packer.definitions))
        names_start = file.tell()
        pickle.dump(packer.out_of_band, file)
        file.write(names_start.to_bytes(8))
    packer.cells.write(folder.cells)
    return packer


def load(folder: RunFolder, main: dict[str, Any]) -> Payload:
    """Unpickle, with `main` as the globals of the cells' functions."""
    folder.require_own()

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, name: str) -> object:
            return main if name == _MAIN else buffers.map_file(folder.data / name)

    with folder.payload.open("rb") as file:
        file.seek(-8, os.SEEK_END)
        file.seek(int.from_bytes(file.read()))
        mapped = [buffers.map_file(folder.data / name) for name in pickle.load(file)]
        file.seek(0)
        unpacker = Unpacker(file, buffers=mapped)
        return Payload(unpacker.load(), unpacker.load())


def by_name(definitions: list[Definition]) -> dict[str, Definition]:
    """The definitions that plain pickle, and so a checkpoint, knows as `__main__.NAME`."""
    return {
        definition.__qualname__: definition
        for definition in reversed(definitions)
        if definition.__module__ == "__main__" and definition.__qualname__.isidentifier()
    }
