"""Makes the worker look, to the work, like the kernel that it came from."""

import gc
import sys

from notebook_slurm.payload import cell_sources, kernel_state, packing, versions
from notebook_slurm.payload.data import devices
from notebook_slurm.payload.packing import Payload
from notebook_slurm.runtime.worker import link, start_methods
from notebook_slurm.store.files.patience import SERVER_FAULTS, patiently
from notebook_slurm.store.folder import RunFolder


def unpack(folder: RunFolder, placement: devices.Placement = devices.on_own_device) -> Payload:
    differing = versions.differences(patiently(folder.read_spec, only=SERVER_FAULTS).versions)
    if differing and link.current and link.current.rank == 0:
        link.current.note(differing)
    main = vars(sys.modules["__main__"])
    patiently(lambda: cell_sources.install(folder.cells), only=SERVER_FAULTS)
    try:
        loaded = patiently(lambda: packing.load(folder, main, placement), only=SERVER_FAULTS)
    except Exception as error:
        if differing:
            error.add_note(f"The likely cause: {differing}.")
        raise
    # torch.save looks classes up by name.
    for name, definition in packing.by_name(loaded.definitions).items():
        main.setdefault(name, definition)
    for alias, kind in packing.aliases(loaded.definitions).items():
        if main.get(kind.__qualname__, kind) is not kind:
            kind.__qualname__, main[alias] = alias, kind
    start_methods.prepare()
    if not (link.current and link.current.history.submission.session):  # which has done so already
        gc.freeze()  # what was imported stays, so later collections need not look at it
    gc.enable()
    kernel_state.apply(loaded.work["ambient"])
    return loaded
