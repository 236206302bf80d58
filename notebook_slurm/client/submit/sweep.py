"""`ns.tune`."""

import importlib.util
import inspect
import math
import random
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from notebook_slurm.client.submit import common, fit, session_choice
from notebook_slurm.client.submit.checks import sweep_search, sweep_size
from notebook_slurm.client.watching.tracker import Tracker
from notebook_slurm.config import options as option_rules
from notebook_slurm.config import values
from notebook_slurm.config.options import Options, checked
from notebook_slurm.errors import UsageError, did_you_mean
from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.payload import trainers


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise UsageError(
            f'Sweeps need Ray. In this package\'s checkout, run: {sys.executable} -m pip install ".[tune]"'
        )


def form_of(trainable: Any) -> str:
    from ray import tune

    if isinstance(trainable, type) and trainers.family_of_class(trainable):
        return "module"
    if isinstance(trainable, type) and issubclass(trainable, tune.Trainable):
        return "class"
    if hasattr(trainable, "train_loop_per_worker"):
        return "trainer"
    if trainers.family_of(trainable, "LightningModule"):
        raise UsageError(f"Give the class, {type(trainable).__name__}, and not a model: each trial builds its own.")
    if isinstance(trainable, type) or not callable(trainable):
        raise UsageError(
            f"A trainable is a function of a config, a LightningModule class, a Trainable class or a TorchTrainer,"
            f" not {getattr(trainable, '__name__', type(trainable).__name__)}."
        )
    try:
        inspect.signature(trainable).bind({})
    except TypeError as error:
        raise UsageError(
            f"A trainable function takes one config ({error}); tune.with_parameters gives it more."
        ) from None
    return "function"


def _module_work(kind: type, space: Mapping[str, Any], data: Any, trainer: Any, call: Options) -> dict[str, Any]:
    lightning = trainers.family_of_class(kind)
    assert lightning
    parameters = inspect.signature(kind).parameters
    if not trainers.takes_config(kind):
        if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
            for name in space.keys() - parameters.keys():
                raise UsageError(f"{kind.__name__} has no argument {name}.{did_you_mean(name, parameters)}")
        try:
            inspect.signature(kind).bind(**space)
        except TypeError as error:
            raise UsageError(
                f"{kind.__name__} cannot be built from the space: {error}. Add it as a constant."
            ) from None
    given = () if data is None else data if isinstance(data, tuple) else (data,)
    arguments = fit.trainer_arguments(trainer, lightning)
    arguments |= {name: call.pop(name) for name in ("max_epochs", "max_steps") if name in call}
    if not fit.has_stopping_rule(arguments):
        print(fit.NO_STOPPING_RULE)
    return {"family": lightning.__name__, "data": fit.named_data(kind, given, lightning), "trainer": arguments}


@dataclass
class Search:
    """How a sweep searches. These are the arguments of `ns.tune` that have these names."""

    samples: int
    metric: str | None
    mode: str | None
    scheduler: Any
    search: Any
    trial_cpus: float | None
    trial_gpus: float | None
    max_concurrent: int | None
    stop: Any


def submit_sweep(
    trainable: Any, space: Mapping[str, Any] | None, how: Search, data: Any, trainer: Any, given: Mapping[str, object]
) -> Tracker | None:
    scheduler, search, stop = how.scheduler, how.search, how.stop
    require_ray()
    form, call = form_of(trainable), option_rules.parse(given)
    if not isinstance(space := {} if space is None else space, Mapping):
        raise UsageError(f"The search space must be a dict, not {type(space).__name__}.")
    work: dict[str, Any] = {"form": form, "trainable": trainable, "space": dict(space)}
    if form == "module":
        work |= _module_work(trainable, space, data, trainer, call)
    elif data is not None or trainer is not None or call.keys() & {"max_epochs", "max_steps"}:
        raise UsageError("Data, a Trainer and its limits go with a LightningModule class; a function makes its own.")
    work |= sweep_search.resolve(space, how.metric, how.mode, scheduler, search)
    if stop is not None and not isinstance(stop, Mapping) and not callable(stop):
        raise UsageError(f'stop is a dict such as {{"training_iteration": 10}}, a function or a Stopper, not {stop!r}.')
    if form == "class" and stop is None and scheduler is None:
        print("With no `stop` and no scheduler, each trial runs until its step() returns done=True.")
    work["tune_arguments"] |= {"stop": stop} | ({"checkpoint_at_end": True} if form == "class" else {})
    cpus, gpus = (
        checked("trial_cpus", how.trial_cpus, values.share),
        checked("trial_gpus", how.trial_gpus, values.share),
    )
    if cpus == 0:
        raise UsageError("A trial needs some CPU; trial_cpus may be a fraction, such as 0.5.")
    work["resources"], work["own_resources"] = sweep_size.of_trial(trainable, form, cpus, gpus)
    work["max_concurrent"] = checked("max_concurrent", how.max_concurrent, values.count)
    if work["resources"]["spreads"] and work["resources"]["trial_cpus"] is None:
        work["max_concurrent"] = work["max_concurrent"] or 1  # how many workers it will ask for is not known
    work["samples"] = checked("samples", how.samples, values.count)
    work["uses_ray"] = work["resources"]["spreads"] or "remote" in sweep_size.names_in(trainable)
    work["seed"] = random.getrandbits(32)
    placement = session_choice.place(Kind.SWEEP, call, lambda: sweep_size.allocate(call, work["resources"]))
    slots = sweep_size.slots_of(placement.options, work["resources"])

    if work["resources"]["spreads"] and work["resources"]["trial_cpus"] is None:
        print("Each trial starts its own Ray Train workers, so -c and --gpus must cover them.")
    elif slots and (work["own_resources"] is None or hasattr(work["own_resources"], "bundles")):
        trials = math.inf if "grid_search" in repr(space) else work["samples"]
        print(slots.describe(min(work["max_concurrent"] or math.inf, trials)))
    else:
        print("How many trials run at once is known only in the job.")
    name = getattr(getattr(trainable, "func", trainable), "__name__", type(trainable).__name__).strip("<>")
    parts = {name: trainable, "space": space, "data": data, "scheduler": scheduler, "search": search}
    return common.pack_and_queue(Kind.SWEEP, name.lower(), work, parts, placement)
