"""What a sweep's trials ask for, and the allocation that they get."""

import inspect
import math
import os
import re
from typing import Any

from notebook_slurm.backends.choosing import placed
from notebook_slurm.config import options as option_rules
from notebook_slurm.config import settings
from notebook_slurm.config.layout import plan
from notebook_slurm.config.options import Options
from notebook_slurm.config.trial_slots import Slots
from notebook_slurm.errors import UsageError
from notebook_slurm.frameworks.ray.work import TrialRequest
from notebook_slurm.lifecycle.kinds import Kind

_TRAINS_WITH_RAY = re.compile(r"(Torch|DDPState|XGBoost|LightGBM|Tensorflow)Trainer")


def names_in(function: Any, depth: int = 2) -> set[str]:
    """Return the global names that a function uses, looking through wrappers such as `with_parameters`."""
    function = getattr(function, "func", function)
    if not inspect.isfunction(function):
        return set()
    inner = inspect.getclosurevars(function).nonlocals.values() if depth else []
    return {*function.__code__.co_names, *function.__code__.co_freevars}.union(
        *(names_in(each, depth - 1) for each in inner)
    )


def _own_request(trainable: Any, form: str) -> Any:
    """Return what the trainable asks for: a PlacementGroupFactory, a function of the config, or None."""
    from notebook_slurm.frameworks.ray import private

    if form == "class":
        try:
            return trainable.default_resource_request({})
        except Exception:  # the user's method needs a real config, so Tune calls it for each trial
            return trainable.default_resource_request
    return private.resources_of(trainable)


def of_trial(trainable: Any, form: str, cpus: float | None, gpus: float | None) -> tuple[TrialRequest, Any]:
    """Return what a trial asks for in numbers, and the trainable's own request if numbers cannot stand for that."""
    from ray.tune import PlacementGroupFactory

    if form == "trainer":
        total = trainable.scaling_config.total_resources
        return {"trial_cpus": total.get("CPU", 0), "trial_gpus": total.get("GPU", 0), "spreads": True}, None
    own = _own_request(trainable, form)
    spreads = own is None and any(map(_TRAINS_WITH_RAY.fullmatch, names_in(trainable)))
    is_overridden = cpus is not None or gpus is not None
    if isinstance(own, PlacementGroupFactory):
        total = own.required_resources
        cpus = total.get("CPU") if cpus is None else cpus
        gpus = total.get("GPU") if gpus is None else gpus
        is_only_numbers = len(own.bundles) == 1 and own.bundles[0].keys() <= {"CPU", "GPU"}
        if is_overridden or is_only_numbers:
            own = None
        spreads = own is not None and len(own.bundles) > 1
    elif is_overridden:
        own = None
    return {"trial_cpus": cpus, "trial_gpus": gpus, "spreads": spreads}, own


def allocate(call: Options, asked: TrialRequest) -> Options:
    """Return the sweep's options, with enough CPUs for the trials if the user named none."""
    options = placed(settings.resolve(call))
    if "save_signal" in call or "ckpt_path" in call:
        raise UsageError("A sweep's trials start afresh and save by themselves; leave out save_signal and ckpt_path.")
    if call.keys() & {"ntasks", "ntasks_per_node"}:
        raise UsageError("A sweep has one task on each node; give its CPUs with -c.")
    options = option_rules.combine(options, {"ntasks": None, "save_signal": None})
    layout = plan(options, Kind.SWEEP)
    if not _cpus(options) and not options.get("exclusive"):
        trial_cpus = asked["trial_cpus"] or 1
        if asked["spreads"]:
            options["cpus_per_task"] = math.ceil(trial_cpus / layout.nodes)
        else:
            trials_per_node = max(int(layout.gpus_per_node / (asked["trial_gpus"] or 1)), 1)
            options["cpus_per_task"] = math.ceil(trial_cpus * trials_per_node)
    if slots := slots_of(options, asked):
        slots.require_fit()
    return options


def _cpus(options: Options) -> int:
    """Return the CPUs of each node, or 0 if the options leave that to Slurm."""
    cpus: int = options.get("cpus_per_task") or options.get("cpus_per_gpu", 0) * plan(options, Kind.SWEEP).gpus_per_node
    return cpus or (len(os.sched_getaffinity(0)) if options["local"] else 0)


def slots_of(options: Options, asked: TrialRequest) -> Slots | None:
    """Return how the trials fit into the allocation, or None if Slurm decides how many CPUs there are."""
    layout, cpus = plan(options, Kind.SWEEP), _cpus(options)
    return Slots.of(layout.nodes, cpus, layout.gpus_per_node, **asked) if cpus else None
