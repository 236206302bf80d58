"""One rank's state beyond Lightning's checkpoint, gathered from the parts that each know one kind."""

import sys
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from notebook_slurm.private.lightning import Internals
from notebook_slurm.workloads.lightning.position import DataPosition
from notebook_slurm.workloads.state import reachable, verify
from notebook_slurm.workloads.state.attributes import Attributes
from notebook_slurm.workloads.state.ddp import DataParallel
from notebook_slurm.workloads.state.randomness import Generators
from notebook_slurm.workloads.state.tensors import ModuleTensors


class Snapshots:
    def __init__(self, internals: Internals, position: DataPosition, is_sharded: bool) -> None:
        self._internals, self._position = internals, position
        self._trainer = trainer = internals.trainer
        self._device: torch.device = trainer.strategy.root_device
        model = trainer.lightning_module
        modules = dict(model.named_modules(prefix=type(model).__name__))
        callbacks = {f"{type(each).__name__}{index}": each for index, each in enumerate(trainer.callbacks)}
        self._roots = {**modules, **callbacks, "datamodule": trainer.datamodule}
        namespaces = {
            path: vars(value)
            for path, value in reachable.walk(self._roots | reachable.notebook_globals()).items()
            if hasattr(value, "__dict__")
            and not isinstance(value, Dataset | DataLoader)
            and (reachable.is_users(value) or (path in modules and not is_sharded))
        }
        namespaces[""] = vars(sys.modules["__main__"])
        self.parallel = DataParallel(trainer.model) if isinstance(trainer.model, DistributedDataParallel) else None
        # In the order of restoring: regrouping DDP's buckets clears the gradients.
        self._parts: dict[str, Any] = {
            "parallel": self.parallel,
            "attributes": Attributes(namespaces, internals.attribute_names_of_its_own() | {"trainer"}),
            "tensors": None if is_sharded else ModuleTensors(model, not model.automatic_optimization),
        }

    def generators(self) -> Generators:
        validation = {"validation": self._internals.validation_loaders}
        return Generators(self._position.roots | validation | self._roots, self._device)

    def capture(self) -> dict[str, Any]:
        return {
            "conditions": verify.conditions(self._trainer.world_size, self._device),
            "loops": self._internals.capture_loops(),
            "data": self._position.capture(),
            "logged": self._internals.capture_logged(),
            "parts": {name: part.capture() for name, part in self._parts.items() if part},
            "random": self.generators().capture(),
        }

    def restore(self, saved: dict[str, Any], saved_world_size: int) -> list[str]:
        """Returns what keeps it from being exact."""
        world_size = self._trainer.world_size
        differing = verify.differences(saved["conditions"], verify.conditions(world_size, self._device))
        self._internals.restore_loops(saved["loops"])
        for name, part in self._parts.items():
            if part and name in saved["parts"]:
                differing += part.restore(saved["parts"][name])
        if saved_world_size == world_size:
            differing += self._position.restore(saved["data"])
        else:
            self._position.restore_roughly(saved["data"], saved_world_size / world_size)
        self._internals.restore_logged(saved["logged"])
        self.generators().restore(saved["random"])
        return differing

    def restore_data(self, saved: dict[str, Any]) -> None:
        """Again, after a look at the next batch."""
        self._position.restore(saved["data"])
        self.generators().restore(saved["random"])
