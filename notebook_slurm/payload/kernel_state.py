"""Gives the job the kernel's random streams, torch's flags and the user's signal handlers."""

import operator
import os
import random
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypedDict

import psutil

from notebook_slurm.payload import code_copy
from notebook_slurm.payload.import_hooks import if_imported

if TYPE_CHECKING:
    from torch import Tensor, dtype

_BACKEND_FLAGS = ("cudnn.benchmark", "cudnn.deterministic", "cudnn.enabled", "cudnn.allow_tf32")
# From torch 2.9; reading the older flags raises once these have been set.
_PRECISION_FLAGS = ("fp32_precision", "cuda.matmul.fp32_precision", "cudnn.conv.fp32_precision")

_Handler = Callable[..., object]


class _TorchState(TypedDict, total=False):
    """A plain dict, as stored payloads hold it."""

    seed: int
    random: "Tensor"
    dtype: "dtype"
    deterministic: bool
    warn_only: bool
    matmul: str
    backends: dict[str, bool | str]  # by their path under `torch.backends`
    threads: int


@dataclass
class Ambient:
    """The kernel's state. Stored payloads name this class and its fields."""

    python: tuple[Any, ...]  # as `random.getstate` gives it
    numpy: Any = None  # as `numpy.random.get_state` gives it, if NumPy was imported
    torch: _TorchState = field(default_factory=_TorchState)  # empty if torch was not imported
    handlers: dict[int, _Handler] = field(default_factory=dict)  # by the signal's number


def _torch_state(torch: Any, same_cpus: bool) -> _TorchState:
    state: _TorchState = {
        "seed": torch.initial_seed(),
        "random": torch.get_rng_state(),
        "dtype": torch.get_default_dtype(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
    }
    try:
        state["matmul"] = torch.get_float32_matmul_precision()
        state["backends"] = {name: operator.attrgetter(name)(torch.backends) for name in _BACKEND_FLAGS}
    except RuntimeError:  # the newer flags are in use
        state.pop("matmul", None)
        names = _BACKEND_FLAGS[:-1] + _PRECISION_FLAGS
        state["backends"] = {name: operator.attrgetter(name)(torch.backends) for name in names}
    # The login node's own count says nothing about the job's; one that the user lowered does.
    usual = min(psutil.cpu_count(logical=False) or 1, len(os.sched_getaffinity(0)))
    if same_cpus or (torch.get_num_threads() < usual and "OMP_NUM_THREADS" not in os.environ):
        state["threads"] = torch.get_num_threads()
    return state


def _users_handlers() -> dict[int, _Handler]:
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    return {
        int(number): handler
        for number, handler in handlers.items()
        if number not in (signal.SIGTERM, signal.SIGUSR2, signal.SIGINT, signal.SIGALRM)
        and callable(handler)
        and code_copy.is_users_module(getattr(handler, "__module__", ""))
    }


def _restore_random(ambient: Ambient) -> None:
    random.setstate(ambient.python)
    if ambient.numpy is not None:
        import numpy

        numpy.random.set_state(ambient.numpy)
    if ambient.torch:
        import torch

        torch.set_rng_state(ambient.torch["random"])


def branch(number: int) -> None:
    """Reseed the streams from themselves and a number. Only drawing would give the same stream, shifted."""
    random.seed(random.getrandbits(64) + number)
    if numpy := if_imported("numpy"):
        numpy.random.seed(numpy.random.randint(2**32, size=4) ^ number)
    if torch := if_imported("torch"):
        torch.default_generator.manual_seed(int(torch.randint(2**62, (), device="cpu")) + number)


@contextmanager
def taken(same_cpus: bool) -> Iterator[Ambient]:
    """Yield the kernel's state. Unless the block fails, its random streams move on, as if the work had run here."""
    ambient = Ambient(random.getstate(), handlers=_users_handlers())
    if numpy := if_imported("numpy"):
        ambient.numpy = numpy.random.get_state()
    if torch := if_imported("torch"):
        ambient.torch = _torch_state(torch, same_cpus)
    branch(0)
    try:
        yield ambient
    except BaseException:
        _restore_random(ambient)
        raise


def apply(ambient: Ambient) -> None:
    """Give this process the kernel's state."""
    if state := ambient.torch:
        import torch

        torch.manual_seed(state["seed"])  # for the GPUs, whose streams the kernel never started
        torch.set_default_dtype(state["dtype"])
        if state["deterministic"]:
            torch.use_deterministic_algorithms(True, warn_only=state["warn_only"])
        if state.get("matmul", "highest") != "highest":
            torch.set_float32_matmul_precision(state["matmul"])
        for name, value in state["backends"].items():
            *owners, flag = name.split(".")
            owner = operator.attrgetter(".".join(["backends", *owners]))(torch)
            if getattr(owner, flag) != value:
                setattr(owner, flag, value)
        if "threads" in state:
            torch.set_num_threads(state["threads"])
    _restore_random(ambient)
    for number, handler in ambient.handlers.items():
        signal.signal(number, handler)
