"""`ns.tune`."""

import importlib.util
import inspect
import math
import os
import random
import re
import sys
from collections.abc import Mapping
from typing import Any

from notebook_slurm.client import fitting, searching, submitting
from notebook_slurm.client.sweep import Sweep
from notebook_slurm.cluster import jobs, settings, values
from notebook_slurm.cluster import options as option_rules
from notebook_slurm.cluster.layout import plan
from notebook_slurm.cluster.options import Options
from notebook_slurm.cluster.slots import Slots
from notebook_slurm.errors import UsageError, did_you_mean
from notebook_slurm.shipping import recipe

_TRAINS_WITH_RAY = re.compile(r"(Torch|DataParallel|XGBoost|LightGBM|Tensorflow)Trainer")


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise UsageError(
            f'Sweeps need Ray. In this package\'s checkout, run: {sys.executable} -m pip install ".[tune]"'
        )


def form_of(trainable: Any) -> str:
    from ray import tune

    if isinstance(trainable, type) and recipe.family_of_class(trainable):
        return "module"
    if isinstance(trainable, type) and issubclass(trainable, tune.Trainable):
        return "class"
    if hasattr(trainable, "train_loop_per_worker"):
        return "trainer"
    if recipe.family_of(trainable, "LightningModule"):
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


def _number(name: str, value: Any, parse: Any) -> Any:
    try:
        return None if value is None else parse(value)
    except ValueError as error:
        raise UsageError(f"{name} takes {error}, not {value!r}.") from None


def _names_in(function: Any, depth: int = 2) -> set[str]:
    """The global names that a function uses, looking through wrappers such as `with_parameters`."""
    function = getattr(function, "func", function)
    if not inspect.isfunction(function):
        return set()
    inner = inspect.getclosurevars(function).nonlocals.values() if depth else []
    return {*function.__code__.co_names, *function.__code__.co_freevars}.union(
        *(_names_in(each, depth - 1) for each in inner)
    )


def _own_request(trainable: Any, form: str) -> Any:
    """A PlacementGroupFactory, a function of the config that returns one, or None."""
    from notebook_slurm.private import ray as private

    if form == "class":
        try:
            return trainable.default_resource_request({})
        except Exception:  # it depends on the config
            return trainable.default_resource_request
    return private.resources_of(trainable)


def _resources(trainable: Any, form: str, cpus: float | None, gpus: float | None) -> tuple[dict[str, Any], Any]:
    """What a trial asks for in numbers, and its own request if numbers cannot stand for that."""
    from ray.tune import PlacementGroupFactory

    if form == "trainer":
        total = trainable.scaling_config.total_resources
        return {"trial_cpus": total.get("CPU", 0), "trial_gpus": total.get("GPU", 0), "spreads": True}, None
    own = _own_request(trainable, form)
    spreads = own is None and any(map(_TRAINS_WITH_RAY.fullmatch, _names_in(trainable)))
    if isinstance(own, PlacementGroupFactory):
        total, is_plain = own.required_resources, len(own.bundles) == 1 and own.bundles[0].keys() <= {"CPU", "GPU"}
        own = None if is_plain or cpus is not None or gpus is not None else own
        cpus, gpus = total.get("CPU") if cpus is None else cpus, total.get("GPU") if gpus is None else gpus
        spreads = own is not None and len(own.bundles) > 1
    elif cpus is not None or gpus is not None:
        own = None
    return {"trial_cpus": cpus, "trial_gpus": gpus, "spreads": spreads}, own


def _allocate(call: Options, asked: dict[str, Any]) -> tuple[Options, Slots | None]:
    """The options, with enough CPUs for the trials if none were named; and the slots, unless Slurm decides."""
    options = jobs.placed(settings.resolve(call))
    if "save_signal" in call or "ckpt_path" in call:
        raise UsageError("A sweep's trials start afresh and save by themselves; leave out save_signal and ckpt_path.")
    if call.keys() & {"ntasks", "ntasks_per_node"}:
        raise UsageError("A sweep has one task on each node; give its CPUs with -c.")
    options = option_rules.combine(options, {"ntasks": None, "save_signal": None})
    layout = plan(options, "tune")
    cpus = options.get("cpus_per_task") or options.get("cpus_per_gpu", 0) * layout.gpus_per_node
    if not cpus and options["local"]:
        cpus = len(os.sched_getaffinity(0))
    if not cpus and options.get("exclusive"):
        return options, None
    if not cpus:
        trials = max(int(layout.gpus_per_node / (asked["trial_gpus"] or 1)), 1)
        each = (asked["trial_cpus"] or 1) / (layout.nodes if asked["spreads"] else 1)
        cpus = options["cpus_per_task"] = math.ceil(each * (1 if asked["spreads"] else trials))
    slots = Slots.of(layout.nodes, cpus, layout.gpus_per_node, **asked)
    slots.require_fit()
    return options, slots


def _module_work(kind: type, space: Mapping[str, Any], data: Any, trainer: Any, call: Options) -> dict[str, Any]:
    lightning = recipe.family_of_class(kind)
    assert lightning
    parameters = inspect.signature(kind).parameters
    if not recipe.takes_config(kind):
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
    arguments = fitting.trainer_arguments(trainer, lightning)
    arguments |= {name: call.pop(name) for name in ("max_epochs", "max_steps") if name in call}
    if not fitting.has_stopping_rule(arguments):
        print(fitting.NO_STOPPING_RULE)
    return {"family": lightning.__name__, "data": fitting.named_data(kind, given, lightning), "trainer": arguments}


def tune(
    trainable: Any,
    /,
    space: Mapping[str, Any] | None = None,
    *,
    samples: int = 1,
    metric: str | None = None,
    mode: str | None = None,
    scheduler: Any = None,
    search: Any = None,
    trial_cpus: float | None = None,
    trial_gpus: float | None = None,
    max_concurrent: int | None = None,
    stop: Any = None,
    data: Any = None,
    trainer: Any = None,
    **options: Any,
) -> Sweep:
    """Run Ray Tune in a job, on a Ray cluster of its own.

    `trainable` is a function of a config, a Trainable class, a Ray Train trainer, or a LightningModule class, whose
    constructor gets the config. That last also takes `data` (a DataModule, a loader, or a tuple of the training and
    validation loaders) and `trainer`. `scheduler` and `search` are Ray's objects, or "asha", "pbt" and "optuna".
    """
    require_ray()
    form, call = form_of(trainable), option_rules.parse(options)
    if not isinstance(space := {} if space is None else space, Mapping):
        raise UsageError(f"The search space must be a dict, not {type(space).__name__}.")
    work: dict[str, Any] = {"form": form, "trainable": trainable, "space": dict(space)}
    if form == "module":
        work |= _module_work(trainable, space, data, trainer, call)
    elif data is not None or trainer is not None or call.keys() & {"max_epochs", "max_steps"}:
        raise UsageError("Data, a Trainer and its limits go with a LightningModule class; a function makes its own.")
    work |= searching.resolve(space, metric, mode, scheduler, search)
    if stop is not None and not isinstance(stop, Mapping) and not callable(stop):
        raise UsageError(f'stop is a dict such as {{"training_iteration": 10}}, a function or a Stopper, not {stop!r}.')
    if form == "class" and stop is None and scheduler is None:
        print("With no `stop` and no scheduler, each trial runs until its step() returns done=True.")
    work["tune_arguments"] |= {"stop": stop} | ({"checkpoint_at_end": True} if form == "class" else {})
    cpus, gpus = _number("trial_cpus", trial_cpus, values.share), _number("trial_gpus", trial_gpus, values.share)
    if cpus == 0:
        raise UsageError("A trial needs some CPU; trial_cpus may be a fraction, such as 0.5.")
    work["resources"], work["own_resources"] = _resources(trainable, form, cpus, gpus)
    work["max_concurrent"] = _number("max_concurrent", max_concurrent, values.count)
    if work["resources"]["spreads"] and work["resources"]["trial_cpus"] is None:
        work["max_concurrent"] = work["max_concurrent"] or 1  # how many workers it will ask for is not known
    work["samples"] = _number("samples", samples, values.count)
    work["uses_ray"] = work["resources"]["spreads"] or "remote" in _names_in(trainable)
    work["seed"] = random.getrandbits(32)
    resolved, slots = _allocate(call, work["resources"])

    if work["resources"]["spreads"] and work["resources"]["trial_cpus"] is None:
        print("Each trial starts its own Ray Train workers, so -c and --gpus must cover them.")
    elif slots and (work["own_resources"] is None or hasattr(work["own_resources"], "bundles")):
        trials = math.inf if "grid_search" in repr(space) else work["samples"]
        print(slots.describe(min(work["max_concurrent"] or math.inf, trials)))
    else:
        print("How many trials run at once is known only in the job.")
    name = getattr(getattr(trainable, "func", trainable), "__name__", type(trainable).__name__).strip("<>")
    parts = {name: trainable, "space": space, "data": data, "scheduler": scheduler, "search": search}
    return submitting.ship("tune", name.lower(), work, parts, resolved)  # type: ignore[return-value]
