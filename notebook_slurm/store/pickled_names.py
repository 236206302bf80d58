"""Where the names that older payloads and results refer to are now.

A pickle names a function or a class by its module. Whoever moves one that a released version has pickled adds it here.
"""

_MOVED_SINCE_FORMAT_2 = {
    "notebook_slurm.shipping.ambient": "notebook_slurm.payload.kernel_state",
    "notebook_slurm.shipping.buffers": "notebook_slurm.payload.data.buffers",
    "notebook_slurm.shipping.payload": "notebook_slurm.payload.packing",
    # The work itself may call ns.attach, ns.submit and the other public functions.
    "notebook_slurm.client.cells": "notebook_slurm",
    "notebook_slurm.client.finding": "notebook_slurm",
    "notebook_slurm.client.fitting": "notebook_slurm",
    "notebook_slurm.client.mapping": "notebook_slurm",
    "notebook_slurm.client.sessions": "notebook_slurm",
    "notebook_slurm.client.submitting": "notebook_slurm",
    "notebook_slurm.client.tuning": "notebook_slurm",
}


def current_module(pickled_module: str) -> str:
    """Return the module that now holds what a pickle looks for in this one."""
    return _MOVED_SINCE_FORMAT_2.get(pickled_module, pickled_module)
