"""Reaches the Trainers that the user's own code builds. Importing this does not import Lightning."""

import functools
import types
from collections.abc import Callable
from typing import Any

from notebook_slurm.payload import trainers


def _family(module: types.ModuleType) -> str:
    return module.__name__.removesuffix(".trainer.trainer")


def route_fits_through(manager: Callable[..., None]) -> None:
    """Make every `Trainer.fit` call `manager` with the Trainer, its package's name and the arguments.

    While `manager` runs, `trainer.fit` is Lightning's own again.
    """

    def take_over(module: types.ModuleType) -> None:
        original = module.Trainer.fit

        @functools.wraps(original)
        def fit(trainer: Any, *args: Any, **kwargs: Any) -> None:
            trainer.fit = types.MethodType(original, trainer)
            try:
                manager(trainer, _family(module), *args, **kwargs)
            finally:
                del trainer.fit

        module.Trainer.fit = fit

    trainers.with_each_trainer_module(take_over)


def adapt_arguments(adapt: Callable[[dict[str, Any], str], dict[str, Any]]) -> None:
    """Pass every new Trainer's arguments, with its package's name, through `adapt`."""

    def take_over(module: types.ModuleType) -> None:
        original = module.Trainer.__init__

        @functools.wraps(original)
        def build(trainer: Any, **arguments: Any) -> None:
            original(trainer, **adapt(arguments, _family(module)))

        module.Trainer.__init__ = build

    trainers.with_each_trainer_module(take_over)
