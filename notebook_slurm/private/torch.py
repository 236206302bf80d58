"""torch's storages, DDP reducer and loader workers. Importing this does not import torch."""

from __future__ import annotations

import signal
from collections.abc import Iterable
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch.nn.parallel import DistributedDataParallel

LOADER_WORKER_TARGET = "_worker_loop"


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    import torch

    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def times_written(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def rebuild_buckets(ddp: DistributedDataParallel, in_order: Iterable[torch.Tensor]) -> None:
    """Lay out DDP's buckets as if gradients had become ready in this order in a first backward."""
    import torch

    ddp.reducer.prepare_for_forward()
    ddp.reducer.prepare_for_backward([])
    for parameter in in_order:
        parameter.backward(torch.zeros_like(parameter))
    ddp.reducer._rebuild_buckets()
    ddp.zero_grad()


def has_live_workers(loader: object) -> bool:
    return getattr(loader, "persistent_workers", False) and getattr(loader, "_iterator", None) is not None


def set_loader_field(loader: object, name: str, value: object) -> None:
    """DataLoader refuses to have its samplers replaced."""
    vars(loader)[name] = value


def shield_loader_workers(signals: set[signal.Signals]) -> None:
    """Start loader workers with these signals blocked. A site may signal every process of a job,
    and a worker that dies takes the step, and so the save, with it."""
    start = BaseProcess.start

    def start_shielded(self: Any) -> None:
        if getattr(getattr(self, "_target", None), "__name__", "") != LOADER_WORKER_TARGET:
            return start(self)
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        try:
            start(self)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        # Its owner must still be able to end it.
        self._popen.terminate = self._popen.kill
        return None

    BaseProcess.start = start_shielded  # type: ignore[method-assign]
