"""Turns logged values into floats without making a training step wait for its GPU."""

import math
import sys
from collections import defaultdict
from contextlib import suppress
from typing import Any, SupportsFloat


def _is_on_a_gpu(value: object) -> bool:
    return not getattr(value, "is_cpu", True)


def _can_be_fetched_later(tensor: Any) -> bool:
    """Return whether another thread may read this tensor.

    That thread must not start a DTensor's collective, and it would not wait for a side stream to finish.
    """
    torch = sys.modules["torch"]
    is_plain = tensor.numel() == 1 and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    is_on_side_stream = tensor.is_cuda and torch.cuda.current_stream(tensor.device) != torch.cuda.default_stream(
        tensor.device
    )
    return is_plain and not is_on_side_stream


def frozen_number(value: Any) -> SupportsFloat:
    """Return the value as it is now, without waiting for a GPU to compute it. Raises if it is not one number."""
    if type(value) is float:
        return value
    detached = value.detach() if hasattr(value, "detach") else value
    # A running total may be added to in place before it is written.
    return detached.clone() if _is_on_a_gpu(value) and _can_be_fetched_later(value) else float(detached)


def _fetch(tensors: list[Any]) -> list[float]:
    try:
        return list(map(float, sys.modules["torch"].stack([each.reshape(()) for each in tensors]).tolist()))
    except RuntimeError:  # they cannot be stacked, or the GPU has no room for that
        return list(map(float, tensors))


def as_floats(values: list[Any]) -> list[float]:
    """Return the values as floats. Those on a GPU are fetched together, since each fetch waits for the GPU."""
    if set(map(type, values)) <= {float}:
        return values
    floats = [math.nan if _is_on_a_gpu(value) else float(value) for value in values]
    alike: defaultdict[tuple[object, object], list[int]] = defaultdict(list)
    for place, value in enumerate(values):
        if _is_on_a_gpu(value):
            alike[value.device, value.dtype].append(place)
    for places in alike.values():
        # After a fault on the GPU its values are lost. The work raises that error itself, with its own traceback.
        with suppress(RuntimeError):
            for place, number in zip(places, _fetch([values[place] for place in places]), strict=True):
                floats[place] = number
    return floats
