"""Results and weights on their way back. They name the notebook's classes and never carry them."""

import pickle
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from notebook_slurm.private import cloudpickle
from notebook_slurm.private import torch as torch_private
from notebook_slurm.shipping import payload
from notebook_slurm.shipping.payload import Definition, aliases, by_name
from notebook_slurm.store.folder import whole_file

# Called only if the file names one, since a new kernel has to load the payload for them.
Definitions = Callable[[], list[Definition]]


def dump(value: object, path: Path, definitions: list[Definition]) -> None:
    places = {id(definition): place for place, definition in enumerate(definitions)}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            return places.get(id(value))

        def reducer_override(self, value: Any) -> Any:
            torch = sys.modules.get("torch")
            if torch and type(value) is torch.TypedStorage and torch_private.untyped(value).is_cuda:
                # The login node may have no GPU.
                return torch_private.typed(torch_private.untyped(value).cpu(), value.dtype).__reduce__()
            return super().reducer_override(value)

    with whole_file(path) as part, part.open("wb") as file:
        Pickler(file).dump(value)


def load(path: Path, definitions: Definitions) -> Any:
    class Unpickler(payload.Unpickler):
        def persistent_load(self, place: int) -> Definition:
            return definitions()[place]

    with path.open("rb") as file:
        return Unpickler(file).load()


def load_checkpoint(path: Path, definitions: Definitions) -> dict[str, Any]:
    """One of the user's own checkpoints, in full and on the CPU."""
    import torch

    if path.is_dir():
        from notebook_slurm.private import lightning

        return lightning.load_sharded(path)

    class Unpickler(payload.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            outer, *inner = name.split(".")
            found: Any = (aliases(definitions()) | by_name(definitions())).get(outer) if module == "__main__" else None
            if found is None:
                return super().find_class(module, name)
            for attribute in inner:
                found = getattr(found, attribute)
            return found

    module = types.SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=pickle.load)
    checkpoint: dict[str, Any] = torch.load(path, "cpu", pickle_module=module, weights_only=False)
    return checkpoint
