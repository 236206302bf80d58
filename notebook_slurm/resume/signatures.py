"""Tells what kind of value an attribute holds, and whether it has changed."""

import enum
import sys
from collections import deque
from collections.abc import Collection, Mapping
from itertools import islice

import numpy as np
import torch
from torch import nn

from notebook_slurm.private import torch as torch_private
from notebook_slurm.resume import reachable, verify

_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic, enum.Enum, torch.device, torch.dtype)
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_SAMPLED_ITEMS = 1024  # items of a container
_SAMPLED_ELEMENTS = 1 << 16  # elements of a tensor or an array
# Lightning restores the objects of these packages, or else they do not affect the weights.
_IGNORED_PACKAGES = {"torch", "lightning", "pytorch_lightning", "notebook_slurm", "wandb", "tqdm", "rich", "matplotlib"}


def size_if_plain(value: object, owned: Collection[int], depth: int = 0) -> int | None:
    """Return the rough size in bytes of plain data that can be saved, or None for any other value.

    `owned` holds the ids of the model's own modules and tensors, which the checkpoint saves already.
    """
    if isinstance(value, _SCALARS):
        return 8
    if id(value) in owned or depth > 8:
        return None
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    if isinstance(value, np.ndarray):
        return None if value.dtype.hasobject else value.nbytes
    if isinstance(value, nn.Module):
        parts: Collection[object] = [*value.parameters(), *value.buffers()]
    elif isinstance(value, _CONTAINERS):
        parts = list(value.items()) if isinstance(value, Mapping) else value
    else:
        return None
    sizes = [size_if_plain(part, owned, depth + 1) for part in parts]
    return None if None in sizes else sum(filter(None, sizes))


def _is_from_unknown_library(value: object) -> bool:
    package = type(value).__module__.partition(".")[0]
    return package not in _IGNORED_PACKAGES and package not in sys.stdlib_module_names and not reachable.is_users(value)


def signature(value: object, owned: Collection[int], depth: int = 0) -> object:
    """Return something that differs once the value is replaced or written to. Large values are only sampled."""
    if isinstance(value, _SCALARS):
        return repr(value) if isinstance(value, float | np.generic) else value  # NaN differs from itself
    if id(value) in owned or (depth > 3 and not isinstance(value, tuple)):  # a dict's pairs are new each time
        return id(value)
    if isinstance(value, torch.Tensor):
        # The count of writes misses those through `.data`, as a moving average makes them.
        is_dense = type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_meta
        sample = value.detach().flatten()[:: value.numel() // _SAMPLED_ELEMENTS + 1] if is_dense else None
        return id(value), torch_private.times_written(value), verify.digest(sample)
    if isinstance(value, np.ndarray):
        return id(value), value.flat[:: value.size // _SAMPLED_ELEMENTS + 1].tobytes()
    if isinstance(value, nn.Module):
        return id(value), [signature(part, owned) for part in (*value.parameters(), *value.buffers())]
    if isinstance(value, _CONTAINERS):
        items = islice(value.items() if isinstance(value, dict) else value, 0, None, len(value) // _SAMPLED_ITEMS + 1)
        return len(value), [signature(item, owned, depth + 1) for item in items]
    if depth == 0 and hasattr(value, "__dict__") and not callable(value) and _is_from_unknown_library(value):
        public = {name: each for name, each in vars(value).items() if "cache" not in name}
        return id(value), signature(public, owned, depth + 1)
    return id(value)
