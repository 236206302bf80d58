"""Makes the worker look, to the work, like the kernel that it came from."""

import gc
import pickle
import sys
import types
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

from notebook_slurm.runtime import link
from notebook_slurm.shipping import ambient, cells, payload, versions
from notebook_slurm.shipping.payload import Payload
from notebook_slurm.store.folder import RunFolder


def _cells_by_value(self: ForkingPickler, value: Any) -> Any:
    # A spawned process has an empty __main__. Forked ones get queue items by name, as usual.
    from multiprocessing.context import get_spawning_popen

    if isinstance(value, type | types.FunctionType) and value.__module__ == "__main__" and get_spawning_popen():
        return pickle.loads, (cloudpickle.dumps(value),)
    return NotImplemented


def unpack(folder: RunFolder) -> Payload:
    differing = versions.differences(folder.read_spec().versions)
    if differing and link.current and link.current.rank == 0:
        link.current.note(differing)
    main = vars(sys.modules["__main__"])
    cells.install(folder.cells)
    try:
        loaded = payload.load(folder, main)
    except Exception as error:
        if differing:
            error.add_note(f"The likely cause: {differing}.")
        raise
    # torch.save looks classes up by name.
    for name, definition in payload.by_name(loaded.definitions).items():
        main.setdefault(name, definition)
    for alias, kind in payload.aliases(loaded.definitions).items():
        if main.get(kind.__qualname__, kind) is not kind:
            kind.__qualname__, main[alias] = alias, kind
    ForkingPickler.reducer_override = _cells_by_value  # type: ignore[method-assign,assignment]
    if not (link.current and link.current.history.submission.session):  # which has done so already
        gc.freeze()  # what was imported stays, so later collections need not look at it
    gc.enable()
    ambient.apply(loaded.work["ambient"])
    return loaded
