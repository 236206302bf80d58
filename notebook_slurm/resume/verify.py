"""Computes what a resume compares to tell whether it is exact, and turns saved state into bytes and back."""

import io
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from notebook_slurm.payload.data import devices
from notebook_slurm.resume import gpus


def _device_name(device: torch.device) -> str:
    if gpus.is_gpu(device):
        return str(gpus.backend(device).get_device_name(device))
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return named[1] if named else platform.machine()


def conditions(world_size: int, device: torch.device) -> dict[str, object]:
    """Return what, other than the saved state, decides the last bits of a result."""
    return {
        "the number of processes": world_size,
        "the device": _device_name(device),
        "the number of threads": None if gpus.is_gpu(device) else torch.get_num_threads(),
        "torch": str(torch.__version__),
    }


def differences(then: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    """Return a phrase for each of the `conditions` that has changed."""
    return [f"{name} changed from {then[name]} to {now[name]}" for name in now if then[name] != now[name]]


def describe_resume(step: int, differing: list[str], doubts: list[str]) -> str:
    """Return the line of a run's history that says how exactly it resumed.

    `differing` names what is known to have changed. `doubts` names what may have changed and cannot be checked.
    """
    if differing or doubts:
        how = "not exactly" if differing else "perhaps not exactly"
        return f"resumed at step {step:,}, {how}: {'; '.join(dict.fromkeys(differing + doubts))}"
    return f"resumed exactly at step {step:,}"


def _contents(value: Any, depth: int = 0) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        if value.layout == torch.strided and not value.is_nested and not value.is_meta and value.numel():
            yield value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.tobytes()
    elif isinstance(value, str | bytes | int | float):
        yield repr(value).encode()
    elif isinstance(value, torch.nn.Module):
        yield from _contents(value.state_dict(), depth)
    elif depth < 6:
        items = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", {})
        for item in items.values() if isinstance(items, Mapping) else items:
            yield from _contents(item, depth + 1)


def digest(value: object) -> str:
    """Return a hash of the tensors, arrays, numbers and text that the value holds."""
    hashed = xxhash.xxh3_64()
    for content in _contents(value):
        hashed.update(content)
    return hashed.hexdigest()


def sample_of_weights(module: torch.nn.Module) -> str:
    """Return a hash of a few numbers from each parameter, which shows if they were swapped or made anew."""
    return digest([parameter.detach().flatten()[:8] for parameter in module.parameters()])


def write(state: object, path: Path) -> None:
    # Through a Python file, because torch's own writer hides why a write failed.
    with path.open("wb") as file:
        torch.save(state, file)


def to_bytes(state: object) -> bytes:
    """Return the state as the bytes of a `torch.save` archive."""
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def load(frozen: bytes | Path, device: torch.device, others: Sequence[torch.device] = ()) -> Any:
    """Load what `freeze` or `write` saved.

    A tensor that was on a GPU comes back on that GPU if it is among the `others`, and otherwise on `device`.
    """

    def place(storage: Any, location: str) -> Any:
        if location in ("cpu", "meta") or device == gpus.CPU:
            return storage
        return devices.copy_to(storage, next((each for each in others if str(each) == location), device))

    return torch.load(io.BytesIO(frozen) if isinstance(frozen, bytes) else frozen, place, weights_only=False)
