"""Saves the tensors that a module's state_dict leaves out, or holds for rank 0 only."""

from typing import Any

import torch
from torch import nn

from notebook_slurm.private import torch as torch_private

_SMALL = 1 << 16  # elements


def put_gradient(parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
    """Set a parameter's gradient, which may have been saved on another device, as before a move to GPUs."""
    parameter.grad = None if gradient is None else gradient.to(parameter.device)


class ModuleTensors:
    """Saves this rank's buffers, which parameters are frozen, and gradients that the user accumulates."""

    def __init__(self, module: nn.Module, with_gradients: bool) -> None:
        self._module = module
        self._with_gradients = with_gradients
        self._first = {name: (each, torch_private.times_written(each)) for name, each in module.named_buffers()}

    def _may_have_changed(self, name: str, buffer: torch.Tensor) -> bool:
        # Batch norm writes its small buffers without counting the write.
        first, written = self._first.get(name, (None, 0))
        return buffer.numel() <= _SMALL or buffer is not first or torch_private.times_written(buffer) != written

    def capture(self) -> dict[str, Any]:
        parameters = dict(self._module.named_parameters())
        buffers = self._module.named_buffers()
        return {
            "buffers": {name: buffer for name, buffer in buffers if self._may_have_changed(name, buffer)},
            "frozen": {name for name, parameter in parameters.items() if not parameter.requires_grad},
            "gradients": {name: each.grad for name, each in parameters.items() if self._with_gradients},
        }

    def restore(self, saved: dict[str, Any]) -> list[str]:
        buffers = dict(self._module.named_buffers())
        for name, value in saved["buffers"].items():
            if name in buffers and buffers[name].shape == value.shape:
                buffers[name].detach().copy_(value)
            else:
                owner, _, attribute = name.rpartition(".")
                setattr(self._module.get_submodule(owner), attribute, value)
        for name, parameter in self._module.named_parameters():
            parameter.requires_grad_(name not in saved["frozen"])
            put_gradient(parameter, saved["gradients"].get(name))
        return []
