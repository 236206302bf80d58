"""`ns.fit`: checks the model, the data and the Trainer, and submits them."""

import inspect
import os
import types
from collections.abc import Iterable, Mapping
from typing import Any

from notebook_slurm.client.submit import common, session_choice
from notebook_slurm.client.submit.checks import gpu_requests, trainer_devices
from notebook_slurm.client.submit.session_choice import Placement
from notebook_slurm.client.watching.tracker import Tracker
from notebook_slurm.config import settings
from notebook_slurm.config.options import Options
from notebook_slurm.errors import UsageError, did_you_mean
from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.payload import trainers
from notebook_slurm.payload.loading import untrusted
from notebook_slurm.private.torch import uncompiled

NO_STOPPING_RULE = "No max_epochs or max_steps is set, so Lightning's 1,000 epochs apply; --max-epochs sets them."


def has_own_data(kind: Any) -> bool:
    lightning = trainers.family_of_class(kind)
    return lightning is not None and kind.train_dataloader is not lightning.LightningModule.train_dataloader


def is_data(value: object) -> bool:
    """Return True for a DataModule, and for what `Trainer.fit` takes as loaders, in lists and dicts too."""
    from torch import Tensor, nn

    if trainers.family_of(value, "LightningDataModule"):
        return True
    if isinstance(value, Mapping):  # a list in a dict is more likely a Trainer's callbacks
        return bool(value) and all(is_data(each) and not isinstance(each, list | tuple) for each in value.values())
    return (
        isinstance(value, Iterable)
        and not isinstance(value, str | bytes | Tensor | nn.Module)
        and not hasattr(value, "__array__")
    )


def family(model: Any) -> types.ModuleType:
    if lightning := trainers.family_of(model, "LightningModule"):
        return lightning
    if isinstance(model, type):
        raise UsageError(f"{model.__name__} is a class; make a model of it first: model = {model.__name__}(...).")
    raise UsageError(
        f"The model must be a LightningModule, not {type(model).__name__}. For other work, use ns.submit(function)."
    )


def require_data(value: object, name: str) -> None:
    from torch.utils.data import Dataset

    if isinstance(value, Dataset) and not isinstance(value, Iterable):
        raise UsageError(f"{name} is a Dataset; wrap it in a loader: DataLoader(dataset, batch_size=32).")
    if isinstance(value, type):
        raise UsageError(f"{name} is a class; make one first: {value.__name__}(...).")
    if not is_data(value):
        raise UsageError(f"{name} is of type {type(value).__name__}, where a DataModule or a DataLoader belongs.")


def named_data(kind: type, data: tuple[Any, ...], lightning: types.ModuleType) -> dict[str, Any]:
    for value in data:
        if trainers.family_of(value, "Trainer"):
            raise UsageError("Pass the Trainer by name: ns.fit(model, data, trainer=trainer).")
        require_data(value, "The data")
    if any(trainers.family_of(value, "LightningDataModule") for value in data):
        if len(data) > 1:
            raise UsageError("Give one LightningDataModule, or DataLoaders, but not both.")
        _require_same_family(data[0], "LightningDataModule", lightning)
        return {"datamodule": data[0]}
    if len(data) > 2:
        raise UsageError("Give at most two loaders, training then validation; several of a kind go in a list.")
    if not data and not has_own_data(kind):
        raise UsageError(f"{kind.__name__} has no train_dataloader, so name a DataModule or DataLoader too.")
    return dict(zip(("train_dataloaders", "val_dataloaders"), data, strict=False))


def _require_same_family(value: object, class_name: str, lightning: types.ModuleType) -> None:
    if (other := trainers.family_of(value, class_name)) and other is not lightning:
        raise UsageError(
            f"The model is from {lightning.__name__}, but its {class_name} from {other.__name__}; use one."
        )


def trainer_arguments(trainer: Any, lightning: types.ModuleType) -> dict[str, Any]:
    if trainers.family_of(trainer, "Trainer"):
        _require_same_family(trainer, "Trainer", lightning)
        return trainers.arguments_of(trainer)
    if trainer is not None and not isinstance(trainer, Mapping):
        raise UsageError(f"trainer must be a Trainer or a dict of its arguments, not {type(trainer).__name__}.")
    known = inspect.signature(lightning.Trainer).parameters
    if unknown := [str(name) for name in trainer or {} if name not in known]:
        raise UsageError(f"Trainer has no argument {unknown[0]}.{did_you_mean(unknown[0], known)}")
    return dict(trainer or {})


def has_stopping_rule(arguments: dict[str, Any]) -> bool:
    limits = (arguments.get(name) for name in ("max_epochs", "max_time"))
    return any(limit is not None for limit in limits) or arguments.get("max_steps", -1) != -1


def submit_fit(
    model: Any, data: tuple[Any, ...], trainer: Any, call: Options, fork: common.Fork | None = None
) -> Tracker | None:
    as_given, model = model, uncompiled(model)
    lightning = family(model)
    from notebook_slurm.client import weights

    loaders = named_data(type(model), data, lightning)
    arguments = trainer_arguments(trainer, lightning)

    def resolve() -> Options:
        with settings.inheriting("its parent", fork.options if fork else {}):
            return trainer_devices.reconcile(arguments, call)

    resolved, session = session_choice.place(Kind.FIT, call, resolve)
    if session is None:
        resolved = gpu_requests.with_cpus_for_loaders(loaders or {"model": model}, resolved)
    for limit in (arguments.keys() & {"max_epochs", "max_steps"}) - call.keys():
        resolved.pop(limit, None)  # a default from the settings gives way to the Trainer
    if "save_signal" in call:
        raise UsageError("A fit saves by itself; save_signal is for scripts and functions.")
    resolved.pop("save_signal", None)
    if "ckpt_path" in resolved and "://" not in resolved["ckpt_path"]:
        resolved["ckpt_path"] = os.path.abspath(os.path.expanduser(resolved["ckpt_path"]))
        if not os.path.exists(resolved["ckpt_path"]):
            raise UsageError(f"ckpt_path is {resolved['ckpt_path']}, and there is no such file.")
        untrusted.require_loadable(resolved["ckpt_path"])

    work = {
        "model": model,
        "data": loaders,
        "trainer": arguments,
        "trainer_class": type(trainer) if trainers.family_of(trainer, "Trainer") else lightning.Trainer,
        "family": lightning.__name__,
    }
    if as_given is not model:
        work["compiled"] = as_given
    name = type(model).__name__
    parts = {name: model, **loaders, "trainer": arguments}
    if fork:
        about = {"lr": fork.lr, "parents_lr": fork.parents_lr, "definitions": fork.definitions}
        work |= {"trainer_class": fork.trainer_class, "fork": about}
    tracker = common.pack_and_queue(Kind.FIT, name.lower(), work, parts, Placement(resolved, session), fork)
    if not has_stopping_rule(arguments | resolved) and not arguments.get("fast_dev_run"):
        print(NO_STOPPING_RULE)
    if tracker:
        tracker.outputs.model, tracker.outputs.weights_as_submitted = model, weights.fingerprint(model)
    return tracker
