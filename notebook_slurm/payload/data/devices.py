"""Which device a tensor is loaded onto. Its bytes always travel through the CPU, with the name of where they were."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

# It takes a storage on the CPU and a name such as "cuda:1", as `map_location` does in torch.load.
Placement = Callable[["torch.UntypedStorage", str], "torch.UntypedStorage"]


def copy_to(storage: torch.UntypedStorage, device: torch.device) -> torch.UntypedStorage:
    import torch

    copy = torch.UntypedStorage(storage.nbytes(), device=device)
    copy.copy_(storage)
    return copy


def on_cpu(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
    return storage


def own_device(location: str) -> torch.device:
    """Return this task's counterpart of a device of the kernel, or the CPU if it has none of that kind.

    The tasks of a node see all of the job's GPUs there, and share them out in order.
    """
    import torch

    kind, _, index = location.partition(":")
    if kind == "cpu" or not getattr(torch, kind).is_available():
        return torch.device("cpu")
    count = getattr(torch, kind).device_count()
    per_task = max(count // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
    first_of_task = int(os.environ.get("LOCAL_RANK", 0)) * per_task
    return torch.device(kind, (first_of_task + int(index or 0) % per_task) % count)


def on_own_device(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
    """Return the storage on this task's device. A payload names this function for each that was on a GPU."""
    device = own_device(location)
    return storage if device.type == "cpu" else copy_to(storage, device)
