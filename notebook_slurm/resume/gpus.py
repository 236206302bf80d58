"""Finds the GPUs, of any maker, that the work computes on, and names the state on them that cannot be saved."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from notebook_slurm.private import torch as torch_private

CPU = torch.device("cpu")
KINDS = ("cuda", "xpu")  # torch calls AMD's GPUs "cuda" too


def is_gpu(device: torch.device) -> bool:
    """Return whether the device is a GPU. Not every other device is the CPU: offloaded weights are on `meta`."""
    return device.type in KINDS


def backend(device: torch.device) -> Any:
    """Return the module, such as `torch.cuda`, that manages this device."""
    return getattr(torch, device.type)


def current(only_if_started: bool) -> list[torch.device]:
    """Return the GPU that a plain `.cuda()` would use, in a list that is empty if there is none."""
    backends = {kind: getattr(torch, kind) for kind in KINDS}
    return [
        torch.device(kind, module.current_device())
        for kind, module in backends.items()
        if (module.is_initialized() if only_if_started else module.is_available())
    ]


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, torch.nn.Module):
        yield from value.parameters()
        yield from value.buffers()
    elif isinstance(value, torch.optim.Optimizer):
        yield from (parameter for group in value.param_groups for parameter in group["params"])
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            if isinstance(item, torch.Tensor | torch.nn.Module):
                yield from _tensors_in(item)


def devices_of(objects: Iterable[object]) -> list[torch.device]:
    """Return the GPUs that the objects' tensors are on, in the order in which they first appear."""
    found = dict.fromkeys(tensor.device for each in objects for tensor in _tensors_in(each))
    return [device for device in found if is_gpu(device)]


def unsaveable_state(modules: Iterable[torch.nn.Module]) -> list[str]:
    """Return what may make a resume differ, and can be neither saved nor checked."""
    found = []
    for layer in (each for module in modules for each in module.modules() if isinstance(each, torch.nn.RNNBase)):
        is_on_gpu = any(device.type == "cuda" for device in devices_of([layer]))
        if layer.dropout and layer.num_layers > 1 and is_on_gpu and torch.backends.cudnn.enabled:
            found.append(f"cuDNN keeps the random state of {type(layer).__name__}'s dropout to itself")
    if torch_private.has_generated_kernels():
        found.append("torch.compile may choose other kernels than it had before")
    return list(dict.fromkeys(found))
