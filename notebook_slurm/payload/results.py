"""Carries results and weights back from the job. They name the notebook's classes and never carry them."""

import functools
import pickle
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from notebook_slurm.payload.data.buffers import Storages
from notebook_slurm.payload.loading import sharded, unpickling, untrusted
from notebook_slurm.payload.loading.other_python import Inert, Recompiler
from notebook_slurm.payload.packing import Definition, aliases, by_name
from notebook_slurm.private import cloudpickle
from notebook_slurm.store.folder import whole_file


def dump(value: object, path: Path, definitions: list[Definition]) -> None:
    """Write a result, in which each of the payload's definitions stands as its index."""
    indexes = {id(definition): index for index, definition in enumerate(definitions)}
    storages = Storages(remembers_devices=False)  # the login node may have no GPU

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            return indexes.get(id(value))

        def reducer_override(self, value: Any) -> Any:
            if type(value) is types.CodeType:  # with its cell's name, by which another Python finds its source
                return cloudpickle.reduce_code(value, value.co_filename)
            reduction = storages.reduce(value)
            return super().reducer_override(value) if reduction is NotImplemented else reduction

    with whole_file(path) as part, part.open("wb") as file:
        Pickler(file, protocol=5).dump(value)


def load(path: Path, definition_at: Callable[[int], Definition], recompiler: Recompiler | None) -> Any:
    """Read a result. A definition is asked for only if the file names it, since that may load the payload."""

    class Unpickler(unpickling.Unpickler):
        def persistent_load(self, index: int) -> Definition:
            return definition_at(index)

    with path.open("rb") as file:
        return Unpickler(file, recompiler=recompiler).load()


def load_checkpoint(
    path: Path, definitions: Callable[[], Sequence[Definition | None]], is_trusted: bool
) -> dict[str, Any]:
    """Load a checkpoint onto the CPU. One that is not trusted may hold only objects that run no code."""
    import torch

    @functools.cache
    def from_cells() -> dict[str, Definition]:
        known = definitions()
        return {**aliases(known), **by_name(known)}

    if not is_trusted:
        return untrusted.load(path, from_cells)
    if path.is_dir():
        return sharded.load(path, from_cells())

    class Unpickler(unpickling.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            outer, *inner = name.split(".")
            found: Any = from_cells().get(outer) if module == "__main__" else None
            if found is not None:
                return functools.reduce(getattr, inner, found)
            # The weights are worth having even if a hyperparameter's class is not to be had.
            is_lost = module == "__main__" and outer not in vars(sys.modules["__main__"])
            return Inert if is_lost else super().find_class(module, name)

    module = types.SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=pickle.load)
    checkpoint: dict[str, Any] = torch.load(path, "cpu", pickle_module=module, weights_only=False)
    return checkpoint
