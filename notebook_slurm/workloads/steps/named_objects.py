"""Saves and restores the objects that are named in a call of `job.steps`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from notebook_slurm.errors import UsageError
from notebook_slurm.resume import attributes, gpus, verify
from notebook_slurm.resume.ddp import DDPState
from notebook_slurm.resume.randomness import Generators, is_generator
from notebook_slurm.resume.tensors import put_gradient


class NamedObjects:
    """The objects named in one call of `job.steps`."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        for name, value in objects.items():
            kinds = (torch.Tensor, np.ndarray, dict, list, set)
            if not (hasattr(value, "load_state_dict") or isinstance(value, kinds) or is_generator(value)):
                raise UsageError(
                    f"job.steps cannot restore {name}, a {type(value).__name__}. Pass objects that have"
                    " load_state_dict, tensors, arrays, random generators, or a dict or list that holds the rest."
                )
        self._all = objects
        self._parallel = {
            name: DDPState(value) for name, value in objects.items() if isinstance(value, DistributedDataParallel)
        }
        self._saved = {
            name: value.module if name in self._parallel else value
            for name, value in objects.items()
            if not is_generator(value)
        }

    def devices(self, has_used_a_gpu: bool = False) -> list[torch.device]:
        """Return the GPUs that the objects are on. A loop that names nothing on one may still draw numbers there."""
        return gpus.devices_of(self._all.values()) or gpus.current(only_if_started=not has_used_a_gpu) or [gpus.CPU]

    def _generators(self) -> Generators:
        return Generators(self._all, list(dict.fromkeys([*self.devices(), *gpus.current(only_if_started=True)])))

    def between_steps(self) -> None:
        for part in self._parallel.values():
            part.stop_watching()

    def capture(self) -> dict[str, Any]:
        """Return the objects' state, as a checkpoint holds it."""
        modules = {name: value for name, value in self._saved.items() if isinstance(value, torch.nn.Module)}
        return {
            "objects": {
                name: value.state_dict() if hasattr(value, "state_dict") else value
                for name, value in self._saved.items()
            },
            "training": {name: [each.training for each in module.modules()] for name, module in modules.items()},
            # A loop that accumulates over several steps has gradients in flight.
            "gradients": {name: [each.grad for each in module.parameters()] for name, module in modules.items()},
            "parallel": {name: part.capture() for name, part in self._parallel.items()},
            "random": self._generators().capture(),
            "doubts": gpus.unsaveable_state(modules.values()),
        }

    def restore(self, saved: dict[str, Any]) -> list[str]:
        """Put a captured state back, and return a phrase for each thing that is not as it was."""
        if missing := sorted(self._saved.keys() - saved["objects"].keys()):
            raise UsageError(
                f"This job.steps loop names {', '.join(missing)}, which its checkpoint lacks, so the work has taken"
                " another way than before. Name in job.steps all that decides which loops run, and submit it again."
            )
        differing = []
        for name, value in self._saved.items():
            state = saved["objects"][name]
            if hasattr(value, "load_state_dict"):
                value.load_state_dict(state)
            elif not attributes.refill(value, state):
                with torch.no_grad():
                    value[...] = state.to(value.device) if isinstance(value, torch.Tensor) else state
        for name in self._parallel.keys() & saved["parallel"].keys():
            differing += self._parallel[name].restore(saved["parallel"][name])
        for name, modes in saved["training"].items():
            for module, training in zip(self._saved[name].modules(), modes, strict=True):
                module.training = training
            for parameter, gradient in zip(self._saved[name].parameters(), saved["gradients"][name], strict=True):
                put_gradient(parameter, gradient)
        now = self.capture()["objects"]
        differing += [
            f"{name} did not take its saved state"
            for name in now
            if verify.digest(now[name]) != verify.digest(saved["objects"][name])
        ]
        self._generators().restore(saved["random"])
        return differing


def _is_plain(tensor: torch.Tensor) -> bool:
    """Return whether its numbers can simply be read, unlike those of a lazy, sharded or sparse tensor."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_dense


def outline_of(named: Mapping[str, Any]) -> str:
    """Return a quick hash that changes if the objects get new weights, or a shape that an older state does not fit."""
    modules = [value for value in named.values() if isinstance(value, torch.nn.Module)]
    parameters = [parameter for module in modules for parameter in module.parameters()]
    buffers = [buffer for module in modules for buffer in module.buffers()]
    tensors = [value for value in named.values() if isinstance(value, torch.Tensor)]
    arrays = [value for value in named.values() if isinstance(value, np.ndarray)]
    optimizers = [value for value in named.values() if hasattr(value, "param_groups")]
    shapes = [
        [name for module in modules for name, _ in module.named_modules()],
        [tuple(tensor.shape) if _is_plain(tensor) else None for tensor in parameters + buffers + tensors],
        [array.shape for array in arrays],
        [len(group["params"]) for optimizer in optimizers for group in optimizer.param_groups],
    ]
    # Beside a model, a tensor is more likely a running sum, which starts anew in each epoch.
    samples: list[object] = [tensor.detach().flatten()[:8] for tensor in filter(_is_plain, parameters or tensors)]
    if not parameters:
        samples += [array.flat[:8] for array in arrays]
    return verify.digest([repr(shapes), samples])
