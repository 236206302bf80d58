"""How many nodes, tasks and GPUs a set of options comes to."""

import math
from dataclasses import dataclass
from typing import Any

from notebook_slurm.config.options import SBATCH, Options, split_gres
from notebook_slurm.errors import UsageError
from notebook_slurm.lifecycle.kinds import TRAITS, Kind

_TRANSLATED = ("ntasks", "gpus", "gpus_per_node", "gpus_per_task", "no_requeue", "requeue", "chdir")


@dataclass(frozen=True)
class Layout:
    nodes: int
    tasks_per_node: int
    gpus_per_node: int
    gpu_type: str

    @property
    def tasks(self) -> int:
        return self.nodes * self.tasks_per_node

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node


def device_count(devices: Any) -> int | None:
    """Return how many devices a Trainer's `devices` asks for, or None if it leaves that open."""
    if devices in (None, "auto", -1, "-1"):
        return None
    if isinstance(devices, str) and "," in devices:
        devices = [index for index in devices.split(",") if index.strip()]
    if isinstance(devices, list | tuple) and devices:
        return len(devices)
    if not str(devices).isdigit() or int(devices) < 1:
        raise UsageError(f"The Trainer's devices is {devices!r}; give a count, or leave it out.")
    return int(devices)


def _per_node(name: str, total: int, nodes: int) -> int:
    if total % nodes:
        raise UsageError(
            f"{name} is a total, and {total} does not divide by {nodes} nodes."
            f" Use --{name} {total + nodes - total % nodes}, or --{name}-per-node."
        )
    return total // nodes


def plan(options: Options, kind: Kind) -> Layout:
    """Return the layout that the options come to for this kind of work, or raise if they contradict each other."""
    traits = TRAITS[kind]
    nodes = options.get("nodes", 1)
    if "nodes" not in options and options.keys() >= {"ntasks", "ntasks_per_node"}:  # as sbatch works it out
        nodes = math.ceil(options["ntasks"] / options["ntasks_per_node"])
    if nodes > 1 and options.get("local"):
        raise UsageError(f"A local run has one node, not {nodes}. Use --ntasks {nodes} for several processes.")
    tasks = options.get("ntasks_per_node")
    if "ntasks" in options:
        tasks = _per_node("ntasks", options["ntasks"], nodes)
        if options.get("ntasks_per_node", tasks) != tasks:
            raise UsageError(f"ntasks is {options['ntasks']}, which is not nodes times ntasks-per-node.")

    asked: Options = {name: options[name] for name in ("gpus", "gpus_per_node", "gpus_per_task") if name in options}
    if by_gres := split_gres(options.get("gres", ""))[0]:
        asked["gres"] = by_gres
    if len(asked) > 1:
        raise UsageError(f"{' and '.join(asked)} both ask for GPUs; keep one.")
    gpu_type, _, typed = next(iter(asked.values()), "0").rpartition(":")
    gpus = int(typed)
    if "gpus" in asked:
        gpus = _per_node("gpus", gpus, nodes)
    elif "gpus_per_task" in asked:
        tasks = tasks or 1
        gpus *= tasks
    if traits.needs_gpu_per_task and tasks and 0 < gpus < tasks:
        raise UsageError(f"{tasks} tasks on a node cannot share {gpus} GPUs. Leave the tasks out: one per GPU.")
    if traits.hosts_runs:  # one worker on each node starts the tasks of its runs
        tasks = 1
    return Layout(nodes, tasks or (max(gpus, 1) if traits.has_task_per_gpu else 1), gpus, gpu_type)


def sbatch_options(options: Options, layout: Layout) -> Options:
    """Return what sbatch is told. GPUs go per node with no binding, since NCCL needs to see its peers' devices."""
    told = {
        name: value
        for name, value in options.items()
        if name in SBATCH and name not in _TRANSLATED and value is not False
    }
    told |= {"nodes": layout.nodes, "ntasks_per_node": layout.tasks_per_node}
    if layout.gpus and not split_gres(options.get("gres", ""))[0]:
        told["gpus_per_node"] = f"{layout.gpu_type}:{layout.gpus_per_node}".lstrip(":")
    told["no_requeue" if options.get("no_requeue") or options.get("requeue") is False else "requeue"] = True
    return told
