"""Saves and restores random generators: the global ones, and any that the user's objects hold."""

import pickle
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from notebook_slurm.resume import gpus, reachable

States = dict[str, Any]  # each generator's state, in a form that can be compared with ==
Access = tuple[Callable[[], Any], Callable[[Any], object]]  # the functions that get and set a generator's state
T = TypeVar("T")

_MOST_ENTRIES = 4000  # of 5 KB each


def _torch_access(generator: torch.Generator) -> Access:
    return (
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    )


def _gpu_access(device: torch.device) -> Access:
    backend = gpus.backend(device)
    return (
        lambda: backend.get_rng_state(device).numpy().tobytes(),
        lambda state: backend.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8), device),
    )


def _legacy_numpy_access(generator: Any) -> Access:
    def get() -> tuple[Any, ...]:
        kind, keys, *rest = generator.get_state()
        return kind, keys.tobytes(), *rest

    return get, lambda state: generator.set_state((state[0], np.frombuffer(state[1], np.uint32), *state[2:]))


def _access(value: object) -> Access | None:
    if isinstance(value, torch.Generator):
        return _torch_access(value)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if isinstance(value, np.random.RandomState):
        return _legacy_numpy_access(value)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: pickle.dumps(bits.state), lambda state: setattr(bits, "state", pickle.loads(state))
    return None


def is_generator(value: object) -> bool:
    return _access(value) is not None


class Generators:
    """The global random generators, those of the `devices`, and those that can be reached from the `roots`."""

    def __init__(self, roots: Mapping[str, object], devices: Sequence[torch.device] = ()) -> None:
        self._access: dict[str, Access] = {
            "torch": _torch_access(torch.default_generator),
            "random": (random.getstate, random.setstate),
            "numpy": _legacy_numpy_access(np.random),
        }
        # Named by their order, since a rank may get a GPU with another index in the next attempt.
        for place, device in enumerate(filter(gpus.is_gpu, devices)):
            self._access[device.type + "+" * place] = _gpu_access(device)
        # Helper files keep generators at their top level just as cells do.
        in_modules = {
            f"{name}:{attribute}": value
            for name, module in list(sys.modules.items())
            if name != "__main__" and reachable.is_users_module(name)
            for attribute, value in vars(module).items()
        }
        for path, value in (reachable.walk({**roots, **reachable.notebook_globals()}) | in_modules).items():
            if access := _access(value):
                self._access[path] = access

    def capture(self) -> States:
        return {name: get() for name, (get, _) in self._access.items()}

    def restore(self, saved: States) -> None:
        for name in saved.keys() & self._access.keys():
            self._access[name][1](saved[name])


class DrawRecorder:
    """Records the random states that a series of calls drew from, so that the calls can be replayed.

    Training draws other numbers between the calls, and does not during a replay. A generator's state is kept only
    before a call that uses it after something else has. Only the first `watched_calls` are recorded.
    """

    def __init__(self, generators: Generators, watched_calls: float = float("inf")) -> None:
        self._generators = generators
        self._watched_calls = watched_calls
        self._entries: dict[int, States] = {}
        self._after_last_use: States = {}
        self._calls = 0
        self._calls_to_replay = 0
        self.overflowed = False

    def call(self, function: Callable[[], T]) -> T:
        """Call the function, recording the random states that it uses or, during a replay, restoring them."""
        index, self._calls = self._calls, self._calls + 1
        if index < self._calls_to_replay:
            self._generators.restore(self._entries.get(index, {}))
        if index < self._calls_to_replay or index >= self._watched_calls or self.overflowed:
            return function()
        before = self._generators.capture()
        try:
            return function()
        finally:
            for name, state in self._generators.capture().items():
                if state != before[name]:
                    if before[name] != self._after_last_use.get(name):
                        self._entries.setdefault(index, {})[name] = before[name]
                    self._after_last_use[name] = state
            self.overflowed = len(self._entries) >= _MOST_ENTRIES

    def capture(self) -> dict[str, Any]:
        return {"entries": self._entries, "left": self._after_last_use, "calls": self._calls, "full": self.overflowed}

    def replay(self, saved: dict[str, Any]) -> None:
        """Start again from the first call, with the states that `capture` returned."""
        self._entries, self._after_last_use, self.overflowed = saved["entries"], saved["left"], saved["full"]
        self._calls, self._calls_to_replay = 0, saved["calls"]

    def finish_replay(self) -> None:
        """Record again from here on, even if fewer calls were replayed than had been recorded."""
        self._calls = max(self._calls, self._calls_to_replay)
