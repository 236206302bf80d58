"""Makes the worker look, to the work, like the kernel that it came from."""

import gc
import pickle
import sys
import types
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

from notebook_slurm.shipping import ambient, cells, payload
from notebook_slurm.shipping.payload import Payload
from notebook_slurm.store.folder import RunFolder


def _cells_by_value(self: ForkingPickler, value: Any) -> Any:
    # A spawned process has an empty __main__. Forked ones get queue items by name, as usual.
    from multiprocessing.context import get_spawning_popen

    if isinstance(value, type | types.FunctionType) and value.__module__ == "__main__" and get_spawning_popen():
        return pickle.loads, (cloudpickle.dumps(value),)
    return NotImplemented


def unpack(folder: RunFolder) -> Payload:
    main = vars(sys.modules["__main__"])
    cells.install(folder.cells)
    loaded = payload.load(folder, main)
    # torch.save looks classes up by name.
    for name, definition in payload.by_name(loaded.definitions).items():
        main.setdefault(name, definition)
    ForkingPickler.reducer_override = _cells_by_value  # type: ignore[method-assign,assignment]
    gc.freeze()  # what was imported stays, so later collections need not look at it
    gc.enable()
    ambient.apply(loaded.work["ambient"])
    return loaded
