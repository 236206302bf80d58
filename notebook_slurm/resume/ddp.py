"""Saves and restores the state that DistributedDataParallel keeps outside the model."""

from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from notebook_slurm.private import torch as torch_private


class DDPState:
    """Records the order in which DDP's gradients became ready, so that a resume can group them the same way.

    After its first backward pass, DDP regroups the gradients into buckets in that order. With three or more ranks the
    buckets decide the order of additions, so the first step after a resume must already use the regrouped ones.
    """

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp = ddp
        self._parameters = [parameter for parameter in ddp.parameters() if parameter.requires_grad]
        self._order: list[int] = []
        self._regroups = dist.get_world_size() > 2 and not ddp.find_unused_parameters and not ddp.static_graph
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(lambda _, index=index: self._note_gradient(index))
            for index, parameter in enumerate(self._parameters if self._regroups else [])
        ]

    def _note_gradient(self, index: int) -> None:
        if len(self._order) < len(self._parameters):
            self._order.append(index)

    def stop_watching(self) -> None:
        """Remove the hooks once the order is known. Call this between steps, when no hook is running."""
        while self._hooks and self._order:
            self._hooks.pop().remove()

    def capture(self) -> dict[str, Any]:
        return {"order": self._order, "syncs_buffers": self._ddp.require_forward_param_sync}

    def restore(self, saved: dict[str, Any]) -> list[str]:
        """Restore the buckets, and return the reasons why the resume is not exact."""
        self._ddp.require_forward_param_sync = saved["syncs_buffers"]
        if self._regroups and sorted(saved["order"]) == list(range(len(self._parameters))):
            torch_private.rebuild_buckets(self._ddp, [self._parameters[index] for index in saved["order"]])
        if self._ddp.static_graph and dist.get_world_size() > 2:
            return ["DDP's static graph adds the first step's gradients in another order"]
        return []
