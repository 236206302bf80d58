"""Captures and restores all of one rank's state that Lightning's checkpoint leaves out."""

import itertools
import sys
from argparse import Namespace
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, Sampler

from notebook_slurm.frameworks.lightning.private import Internals
from notebook_slurm.frameworks.lightning.saving.position import DataPosition
from notebook_slurm.resume import gpus, reachable, verify
from notebook_slurm.resume.attributes import Attributes
from notebook_slurm.resume.ddp import DDPState
from notebook_slurm.resume.randomness import Generators
from notebook_slurm.resume.tensors import ModuleTensors


class Snapshots:
    """Gathers a rank's state from the parts that each know one kind. Build it before `on_fit_start`."""

    def __init__(self, internals: Internals, position: DataPosition, is_sharded: bool) -> None:
        self._internals, self._position, self._is_sharded = internals, position, is_sharded
        self._trainer = trainer = internals.trainer
        self._device: torch.device = trainer.strategy.root_device
        model = trainer.lightning_module
        self._modules = dict(model.named_modules(prefix=type(model).__name__))
        self._roots: dict[str, object] = {**self._modules, "datamodule": trainer.datamodule}
        for callback in trainer.callbacks:
            names = (type(callback).__name__ + "'" * count for count in itertools.count())
            self._roots[next(name for name in names if name not in self._roots)] = callback
        self._attributes = Attributes(self._namespaces, internals.attribute_names_of_its_own(), model, self._device)
        self.parallel = DDPState(trainer.model) if isinstance(trainer.model, DistributedDataParallel) else None
        # These are restored in this order, since regrouping DDP's buckets clears the gradients.
        self._parts: dict[str, DDPState | ModuleTensors | None] = {
            "parallel": self.parallel,
            "tensors": None if is_sharded else ModuleTensors(model, not model.automatic_optimization),
        }

    def begin_training(self) -> None:
        self._attributes.begin_training()

    def _namespaces(self) -> dict[str, dict[str, Any]]:
        """Return the namespaces that may hold the user's state.

        A Dataset's is left to DataPosition, since it may hold a cache of any size.
        """
        found = reachable.walk(self._roots | self._position.roots | reachable.notebook_globals(), but_not_into=Dataset)
        holders = (SimpleNamespace, Namespace, Sampler)
        namespaces = {
            path: vars(value)
            for path, value in found.items()
            if hasattr(value, "__dict__") and not isinstance(value, Dataset | DataLoader)
            if reachable.is_users(value)
            or isinstance(value, holders)
            or (path in self._modules and not self._is_sharded)
        }
        for path, value in self._roots.items():
            if isinstance(hyperparameters := getattr(value, "hparams", None), dict):
                namespaces[f"{path}.hparams"] = hyperparameters
        return namespaces | {"": vars(sys.modules["__main__"])}

    def generators(self) -> Generators:
        validation = {"validation": self._internals.validation_loaders}
        return Generators(self._position.roots | validation | self._roots, [self._device])

    def capture(self) -> dict[str, Any]:
        return {
            "conditions": verify.conditions(self._trainer.world_size, self._device),
            "doubts": gpus.unsaveable_state([self._trainer.lightning_module]),
            "loops": self._internals.capture_loops(),
            "data": self._position.capture(),
            "logged": self._internals.capture_logged(),
            "attributes": self._attributes.capture(),
            "parts": {name: part.capture() for name, part in self._parts.items() if part},
            "random": self.generators().capture(),
        }

    def restore(self, saved: dict[str, Any], saved_world_size: int) -> list[str]:
        """Restore what `capture` returned, and return the reasons why the resume is not exact."""
        world_size = self._trainer.world_size
        differing = verify.differences(saved["conditions"], verify.conditions(world_size, self._device))
        self._internals.restore_loops(saved["loops"])
        differing += self._attributes.restore(saved["attributes"], is_resized=saved_world_size != world_size)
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
        """Return to the saved place in the data once more, after the next batch was taken to check it."""
        self._position.restore(saved["data"])
        self.generators().restore(saved["random"])

    def capture_end(self) -> dict[str, Any]:
        """Return the state that a finished fit leaves to the code after it."""
        return {
            "attributes": self._attributes.capture(),
            "random": self.generators().capture(),
            "metrics": dict(self._trainer.callback_metrics),
        }

    def restore_end(self, saved: dict[str, Any]) -> None:
        self._internals.set_up_loaders()
        self.begin_training()
        self._attributes.restore(saved["attributes"], is_resized=False)
        self._trainer.callback_metrics.update(saved["metrics"])
        self.generators().restore(saved["random"])
