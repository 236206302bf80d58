"""Reaches into torch's storages, compiled code, DDP reducer and loader workers, and imports torch only on use."""

from __future__ import annotations

import inspect
import io
import operator
import signal
import sys
import types
from collections.abc import Callable, Iterable
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch.nn.parallel import DistributedDataParallel

LOADER_WORKER_TARGET = "_worker_loop"
STORAGE_LOADER = ("torch.storage", "_load_from_bytes")  # what a pickled tensor names
_COMPILED_CALL = "_compiled_call_impl"


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    import torch

    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def load_storage(placement: Callable[[Any, str], Any], saved: bytes) -> Any:
    """Stand in for STORAGE_LOADER, which puts a storage on the very GPU that it came from."""
    import torch

    # This way of loading fills a storage only after it has been placed, so the device is noted first.
    locations: list[str] = []

    def note_location(empty: torch.types.Storage, location: str) -> torch.types.Storage:
        locations.append(location)
        return empty

    loaded = torch.load(io.BytesIO(saved), note_location, weights_only=False)
    return typed(placement(untyped(loaded), locations[0]), loaded.dtype)


def has_generated_kernels() -> bool:
    """Return whether torch.compile's own backend, inductor, has compiled anything in this process."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return bool(utilities and any(utilities.counters["inductor"].values()))


def uncompiled(model: Any) -> Any:
    """Return the module that `torch.compile` wrapped, or the model itself if it is not compiled."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    return model._orig_mod if dynamo and isinstance(model, dynamo.OptimizedModule) else model


def _compile_arguments(context: Any) -> dict[str, Any]:
    """Return the arguments of the `torch.compile` call that made this dynamo context."""
    backend = context.callback
    while inner := getattr(backend, "_torchdynamo_orig_backend", getattr(backend, "_torchdynamo_orig_callable", None)):
        backend = inner
    arguments = {"dynamic": backend.dynamic, "fullgraph": getattr(context, "fullgraph", False)}
    if not hasattr(backend, "kwargs"):
        return arguments | {"backend": "inductor", "options": backend.config}
    is_named = backend.compiler_name in sys.modules["torch"].compiler.list_backends(exclude_tags=())
    return arguments | {"backend": backend.compiler_name if is_named else backend.compiler_fn, **backend.kwargs}


def compiler(arguments: dict[str, Any]) -> Any:
    """Return a dynamo context, which compiles what it is called with. Stored pickles name this function."""
    import torch

    compiled: Any = torch.compile(torch.nn.Identity(), **arguments)
    return compiled.dynamo_ctx


def reduce_compiled(value: Any) -> Any:
    """Pickle compiled code as its original and `torch.compile`'s arguments.

    Return NotImplemented for any other value, as a Pickler's `reducer_override` does.
    """
    if (dynamo := sys.modules.get("torch._dynamo.eval_frame")) is None:
        return NotImplemented
    if type(value) is dynamo.OptimizeContext:
        return compiler, (_compile_arguments(value),)
    if type(value) is types.FunctionType and value.__code__.co_filename == dynamo.__file__:
        context = inspect.getclosurevars(value).nonlocals.get("self")
        if context is not None and hasattr(value, "_torchdynamo_orig_callable"):
            return operator.call, (context, value._torchdynamo_orig_callable)
    if isinstance(value, sys.modules["torch"].nn.Module) and (call := vars(value).get(_COMPILED_CALL)):
        make, arguments, state, *rest = value.__reduce_ex__(5)  # which leaves out what `Module.compile` did
        if isinstance(state, dict):
            state = state | {_COMPILED_CALL: call}
        return make, arguments, state, *rest
    return NotImplemented


def times_written(tensor: torch.Tensor) -> int:
    """Return torch's count of in-place writes to the tensor. It keeps none for inference tensors."""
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
    """Return whether the loader's persistent workers have been started."""
    return getattr(loader, "persistent_workers", False) and getattr(loader, "_iterator", None) is not None


def set_loader_field(loader: object, name: str, value: object) -> None:
    """Set a DataLoader's attribute directly, since it refuses to have its samplers replaced."""
    vars(loader)[name] = value


def shield_loader_workers(signals: set[signal.Signals]) -> None:
    """Start loader workers with these signals blocked.

    A site may signal every process of a job. A worker that died of that would fail the step, and so prevent the save.
    """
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
