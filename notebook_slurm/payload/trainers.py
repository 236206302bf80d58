"""A Trainer travels as its arguments: a pickled one is frozen as CPU and rank 0."""

import copy
import copyreg
import functools
import inspect
import sys
import types
from dataclasses import dataclass
from typing import Any

from notebook_slurm.errors import UsageError
from notebook_slurm.payload import import_hooks

FAMILIES = ("lightning.pytorch", "pytorch_lightning")
_TRAINER_MODULES = tuple(f"{family}.trainer.trainer" for family in FAMILIES)


# The record lies in the Trainer itself. Its arguments lead back to the Trainer, so a table of them would keep it alive.
_RECORD = "_notebook_slurm_built"


@dataclass
class _Built:
    """How a Trainer was built."""

    arguments: dict[str, Any]
    callback_ids: set[int]
    limits: dict[str, int | None]

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """Become None in a pickled or deep-copied Trainer, whose callbacks are other objects."""
        return type(None), ()


def family_of(value: object, class_name: str) -> types.ModuleType | None:
    """Return the Lightning package in which `value` is an instance of the named class. This imports nothing."""
    for name in FAMILIES:
        kind = getattr(sys.modules.get(name), class_name, None)
        if kind is not None and isinstance(value, kind):
            return sys.modules[name]
    return None


def family_of_class(kind: type) -> types.ModuleType | None:
    """Return the Lightning package whose LightningModule `kind` derives from."""
    found = (sys.modules.get(name) for name in FAMILIES)
    return next((family for family in found if family and issubclass(kind, family.LightningModule)), None)


def as_list(value: Any) -> list[Any]:
    """Return a Trainer's callbacks or plugins as a list. It also takes a single one, or None."""
    if isinstance(value, list | tuple):
        return list(value)
    return [value] if value else []


def takes_config(kind: type) -> bool:
    """Return whether the constructor's first argument is the whole config, as in Ray's tutorials."""
    return next(iter(inspect.signature(kind).parameters), None) == "config"


def build_model(kind: type, config: dict[str, Any]) -> Any:
    """Return a model of this class for a trial's config."""
    return kind(config) if takes_config(kind) and "config" not in config else kind(**config)


def _limits(trainer: Any) -> dict[str, int | None]:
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
        setattr(self, _RECORD, _Built(arguments, set(map(id, self.callbacks)), _limits(self)))

    module.Trainer.__init__ = build_and_record


def with_each_trainer_module(listener: import_hooks.Listener) -> None:
    """Call the listener with the module that defines each Lightning package's Trainer, once that is imported."""
    for name in _TRAINER_MODULES:
        import_hooks.after_import(name, listener)


def watch_trainers() -> None:
    """Record the arguments of every Trainer built from now on."""
    with_each_trainer_module(_record_arguments)


def arguments_of(trainer: Any) -> dict[str, Any]:
    """Return the arguments that build this Trainer again, with the callbacks and limits that it was given since."""
    as_dict = "pass its arguments as a dict, such as dict(max_epochs=10)"
    built: _Built | None = getattr(trainer, _RECORD, None)
    if built is None:
        raise UsageError(
            f"This Trainer was built before notebook_slurm was loaded, or in a job. Run its cell again, or {as_dict}."
        )
    if inspect.unwrap(type(trainer).__init__).__module__ not in _TRAINER_MODULES:
        raise UsageError(f"{type(trainer).__name__} has its own __init__, so the job cannot rebuild it; {as_dict}.")
    arguments = dict(built.arguments)
    if added := [callback for callback in trainer.callbacks if id(callback) not in built.callback_ids]:
        arguments["callbacks"] = [*as_list(arguments.get("callbacks")), *added]
    return arguments | {name: value for name, value in _limits(trainer).items() if value != built.limits[name]}


def _is_lightning_logger(kind: type) -> bool:
    packages = tuple(f"{family}.loggers" for family in FAMILIES)
    return kind.__name__.endswith("Logger") and any(base.__module__.startswith(packages) for base in kind.__mro__)


def _reduce_without(value: object, attribute: str) -> Any:
    if attribute not in vars(value):
        return NotImplemented
    return copyreg.__newobj__, (type(value),), vars(value) | {attribute: None}  # type: ignore[attr-defined]


def reduce(value: Any) -> Any:
    """Return how to pickle an object without its workers, Trainer or connection, or NotImplemented if it has none."""
    data = sys.modules.get("torch.utils.data")
    if data and isinstance(value, data.DataLoader):
        return _reduce_without(value, "_iterator")
    if family_of(value, "LightningDataModule") and vars(value).get("trainer") is not None:  # it has been fitted here
        make, arguments, state, *rest = value.__reduce_ex__(5)
        if isinstance(state, dict):
            state = state | {"trainer": None}
        return make, arguments, state, *rest
    if _is_lightning_logger(type(value)):
        return _reduce_without(value, "_experiment")  # WandbLogger's own way would start a run in the kernel
    return NotImplemented
