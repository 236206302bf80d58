"""A Trainer travels as its arguments: a pickled one is frozen as CPU and rank 0."""

import copy
import copyreg
import functools
import inspect
import sys
import types
import weakref
from dataclasses import dataclass
from typing import Any

from notebook_slurm.errors import UsageError
from notebook_slurm.payload import import_hooks

FAMILIES = ("lightning.pytorch", "pytorch_lightning")
_TRAINER_MODULES = tuple(f"{family}.trainer.trainer" for family in FAMILIES)


@dataclass
class _Built:
    arguments: dict[str, Any]
    callback_ids: set[int]
    limits: dict[str, Any]


_built: "weakref.WeakKeyDictionary[Any, _Built]" = weakref.WeakKeyDictionary()


def family_of(value: object, class_name: str) -> types.ModuleType | None:
    """The Lightning package whose class of that name `value` is an instance of. Imports neither."""
    for name in FAMILIES:
        kind = getattr(sys.modules.get(name), class_name, None)
        if kind is not None and isinstance(value, kind):
            return sys.modules[name]
    return None


def family_of_class(kind: type) -> types.ModuleType | None:
    """The Lightning package whose LightningModule `kind` derives from."""
    found = (sys.modules.get(name) for name in FAMILIES)
    return next((family for family in found if family and issubclass(kind, family.LightningModule)), None)


def as_list(value: Any) -> list[Any]:
    """A Trainer takes one callback or plugin, or a list."""
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def takes_config(kind: type) -> bool:
    """As in Ray's tutorials, where the constructor's one argument is the whole config."""
    return next(iter(inspect.signature(kind).parameters), None) == "config"


def build_model(kind: type, config: dict[str, Any]) -> Any:
    return kind(config) if takes_config(kind) and "config" not in config else kind(**config)


def _limits(trainer: Any) -> dict[str, Any]:
    return {"max_epochs": trainer.max_epochs, "max_steps": trainer.max_steps}


def _record_arguments(module: types.ModuleType) -> None:
    build = module.Trainer.__init__

    @functools.wraps(build)
    def build_and_record(self: Any, *args: Any, **kwargs: Any) -> None:
        # Lightning adds to the list of callbacks and fills in the strategy, so both are copied first.
        arguments = {
            name: copy.copy(value) if name == "strategy" or type(value) is list else value
            for name, value in kwargs.items()
        }
        build(self, *args, **kwargs)
        _built[self] = _Built(arguments, set(map(id, self.callbacks)), _limits(self))

    module.Trainer.__init__ = build_and_record


def with_each_trainer_module(listener: import_hooks.Listener) -> None:
    for name in _TRAINER_MODULES:
        import_hooks.after_import(name, listener)


def watch_trainers() -> None:
    """Record the arguments of every Trainer built from now on."""
    with_each_trainer_module(_record_arguments)


def arguments_of(trainer: Any) -> dict[str, Any]:
    as_dict = "pass its arguments as a dict, such as dict(max_epochs=10)"
    if (built := _built.get(trainer)) is None:
        raise UsageError(
            f"This Trainer was built before notebook_slurm was loaded, or in a job. Run its cell again, or {as_dict}."
        )
    if inspect.unwrap(type(trainer).__init__).__module__ not in _TRAINER_MODULES:
        raise UsageError(f"{type(trainer).__name__} has its own __init__, so the job cannot rebuild it; {as_dict}.")
    arguments = dict(built.arguments)
    if added := [callback for callback in trainer.callbacks if id(callback) not in built.callback_ids]:
        arguments["callbacks"] = [*as_list(arguments.get("callbacks")), *added]
    return arguments | {name: value for name, value in _limits(trainer).items() if value != built.limits[name]}


def reduce(value: Any) -> Any:
    """How to pickle what holds a connection, workers or a Trainer; NotImplemented for anything else."""
    data = sys.modules.get("torch.utils.data")
    if data and isinstance(value, data.DataLoader):
        live = "_iterator"
    elif family_of(value, "LightningDataModule") and vars(value).get("trainer") is not None:
        make, arguments, state, *rest = value.__reduce_ex__(5)  # it has been fitted here
        return make, arguments, state | {"trainer": None} if isinstance(state, dict) else state, *rest
    elif type(value).__name__.endswith("Logger") and any(
        kind.__module__.startswith(tuple(f"{family}.loggers" for family in FAMILIES)) for kind in type(value).__mro__
    ):
        live = "_experiment"  # WandbLogger's own way would start a run in the kernel
    else:
        return NotImplemented
    if live not in vars(value):
        return NotImplemented
    return copyreg.__newobj__, (type(value),), vars(value) | {live: None}  # type: ignore[attr-defined]
