"""Reconciles a Trainer's `devices` and `num_nodes` with the options, so that the user need give them only once."""

from typing import Any

from notebook_slurm.config import settings
from notebook_slurm.config.layout import device_count, plan
from notebook_slurm.config.options import Options, asks_for_gpus, combine
from notebook_slurm.errors import UsageError
from notebook_slurm.lifecycle.kinds import Kind


def _conflict(trainer_says: str, options_say: str) -> UsageError:
    return UsageError(f"The Trainer has {trainer_says}, but the options ask for {options_say}. Leave one out.")


def reconcile(trainer: dict[str, Any], call: Options) -> Options:
    """Return the run's options. The Trainer's arguments win over the settings, and must agree with the call."""
    devices, nodes = device_count(trainer.get("devices")), trainer.get("num_nodes")
    accelerator = trainer.get("accelerator", "auto")
    wants_gpus = accelerator in ("gpu", "cuda") or type(accelerator).__name__ == "CUDAAccelerator"
    from_trainer: Options = {}
    if nodes is not None:
        if not isinstance(nodes, int) or nodes < 1:
            raise UsageError(f"The Trainer's num_nodes is {nodes!r}; give a count, or leave it out.")
        if (call.get("nodes") or nodes) != nodes:
            raise _conflict(f"num_nodes={nodes}", f"--nodes {call['nodes']}")
        from_trainer["nodes"] = nodes

    resolved = combine(settings.resolve(call), from_trainer)
    layout = plan(resolved, Kind.FIT)
    if asks_for_gpus(combine(call)):
        if accelerator == "cpu" and layout.gpus:
            raise _conflict('accelerator="cpu"', f"{layout.gpus} GPUs")
        if wants_gpus and not layout.gpus:
            raise _conflict(f"accelerator={accelerator!r}", "no GPUs")
    elif accelerator == "cpu":
        resolved = combine(resolved, {"gpus": None})
    elif (wants_gpus and not layout.gpus) or (devices and layout.gpus):
        count = devices or layout.tasks_per_node
        resolved = combine(resolved, {"gpus_per_node": f"{layout.gpu_type}:{count}".lstrip(":")})

    layout = plan(resolved, Kind.FIT)
    if devices and devices != layout.tasks_per_node:
        if call.keys() & {"ntasks", "ntasks_per_node"}:
            raise _conflict(f"devices={devices} on each node", f"{layout.tasks_per_node} tasks on each")
        if layout.gpus and asks_for_gpus(combine(call)):
            raise _conflict(f"devices={devices} on each node", f"{layout.gpus_per_node} GPUs on each")
        resolved = combine(resolved, {"ntasks_per_node": devices})
    return resolved
