"""Checks, before a run is queued, that the GPUs which it asks for will not stand idle."""

import argparse
import functools
import re
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress

from notebook_slurm.backends.slurm_tools import commands
from notebook_slurm.config.layout import plan
from notebook_slurm.config.options import Options, combine, flag, split_gres
from notebook_slurm.errors import SlurmError, warn
from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.payload import code_copy
from notebook_slurm.payload.inspection import parts

_MOST_PARTS = 5000
_CONTAINERS = (dict, list, tuple, functools.partial, argparse.Namespace, types.SimpleNamespace)
_ONE_PROCESS_PER_GPU = re.compile(r"LOCAL_RANK|init_process_group\(|\bAccelerator\(")
_STARTS_ITS_OWN_PROCESSES = re.compile(r"\b(spawn|start_processes|Process|Popen|launch|notebook_launcher)\(")


def _users_values(roots: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """Yield the nearest parts of the work with their paths, looking into the user's own code and plain containers."""
    waiting, seen = deque(roots.items()), set[int]()
    for _ in range(_MOST_PARTS):
        if not waiting:
            return
        path, value = waiting.popleft()
        yield path, value
        owner = value if isinstance(value, type | types.FunctionType) else type(value)
        is_container = issubclass(type(value), _CONTAINERS)
        if (is_container or code_copy.is_users_module(str(owner.__module__))) and id(value) not in seen:
            seen.add(id(value))
            with suppress(ValueError):  # a closure's variable that has no value yet
                waiting.extend(parts.of(value, path))


def _says_cpu(path: str, value: object) -> bool:
    """Return whether the value looks like a choice of the CPU, such as `device = "cpu"` or `use_cuda = False`."""
    name = re.split(r"[. ]", path)[-1].lower()
    if name.startswith("_") or name == "accelerator":  # Lightning's own, which the job sets
        return False
    if type(value) is getattr(sys.modules.get("torch"), "device", None):
        return str(value) == "cpu"
    if type(value) is str:
        return value == "cpu" and ("dev" in name or path.startswith("argument"))
    return value is False and bool(re.fullmatch(r"(use_|has_|on_|is_)?(cuda|gpu)(_available)?", name))


def warn_of_cpu_variables(roots: Mapping[str, object], options: Options, kind: Kind) -> None:
    """Warn of variables that choose the CPU in a job that asks for GPUs.

    `device = "cuda" if torch.cuda.is_available() else "cpu"` is "cpu" on a login node, and reaches the job as that.
    """
    if plan(options, kind).gpus:
        found = {path: value for path, value in _users_values(roots) if _says_cpu(path, value)}
        if named := [f"{path} is {value!r}" for path, value in found.items()][:3]:
            warn(
                f"The job asks for GPUs, but {', and '.join(named)}, as it was set here. The job will not work that out"
                " again. Set it for the GPU before you submit, or choose the device inside the code that the job runs."
            )


def _cpus_per_gpu(options: Options) -> int | None:
    """Return a GPU's share of the CPUs of the nodes that the job may get, unless the site has a default for that."""
    cluster = options.get("clusters")
    try:
        config = [commands.command("scontrol", "show", what, cluster=cluster) for what in ("config", "partition")]
        if "DefCpuPerGPU" in "".join(config):
            return None
        node_types = list(commands.table("sinfo", "-h", "-e", "-o", "%P|%c|%G", cluster=cluster))
    except SlurmError:  # the job then gets Slurm's default, and sbatch reports a controller that stays silent
        return None
    wanted, shares = options.get("partition", "").split(","), []
    for partition, cpus, gres in node_types:
        is_wanted = partition.rstrip("*") in wanted if "partition" in options else partition.endswith("*")
        kinds = (split_gres(each)[0] for each in re.sub(r"\(.*?\)", "", gres).split(","))
        if is_wanted and (gpus := sum(int(each.rpartition(":")[2]) for each in kinds if each)):
            shares.append(int(cpus) // gpus)
    return min(shares, default=None)


def _loader_workers(path: str, value: object) -> int:
    """Return the number of loader workers that this part of the data asks for, or 0."""
    count = value if path.endswith("workers") else getattr(value, "__dict__", {}).get("num_workers")
    return count if type(count) is int else 0


def with_cpus_for_loaders(data: Mapping[str, object], options: Options) -> Options:
    """Return the options with CPUs for the loader's workers, unless the user has chosen a number.

    Slurm gives a task one CPU by default, which the workers would have to share with the training process.
    """
    has_cpus = options.keys() & {"cpus_per_task", "cpus_per_gpu", "exclusive", "mincpus"}
    if has_cpus or options.get("local") or not plan(options, Kind.FIT).gpus:
        return options
    workers = max((_loader_workers(path, value) for path, value in _users_values(data)), default=0)
    if workers < 1 or not commands.is_present():
        return options
    cpus = min(workers + 1, _cpus_per_gpu(options) or 1)
    if cpus < 2:
        return options
    noun = "worker" if workers == 1 else "workers"
    warn(f"Each task asks for {cpus} CPUs, since its loader has {workers} {noun}; -c changes that.")
    return options | {"cpus_per_task": cpus}


def _gpu_request(options: Options) -> str:
    """Return how to name, in a message, the option that asks for the GPUs."""
    for name in ("gpus", "gpus_per_node"):
        if name in options:
            return flag(name)
    return "the GPUs in --gres"


def with_a_task_per_gpu(source: str, options: Options) -> Options:
    """Return the options with a task for each GPU, if the script is written for torchrun.

    Options that were copied from a job script for torchrun ask for one task on each node, because torchrun itself
    starts a process for each GPU.
    """
    layout = plan(options, Kind.SCRIPT)
    gpus, tasks = layout.gpus_per_node, layout.tasks_per_node
    if gpus <= tasks or "gpus_per_task" in options:
        return options
    if tasks > 1 or not _ONE_PROCESS_PER_GPU.search(source) or _STARTS_ITS_OWN_PROCESSES.search(source):
        how_often = "once" if tasks == 1 else f"{tasks} times"
        warn(
            f"Each node runs the script {how_often} for {gpus} GPUs, so the others"
            " stay idle unless it uses them itself. For a process per GPU, leave out the number of tasks."
        )
        return options
    per_task = f"{layout.gpu_type}:{gpus}" if layout.gpu_type else gpus
    warn(
        f"The script is written for torchrun, so each node runs it {gpus} times, once for each GPU."
        f" For one process with all of them, replace {_gpu_request(options)} with --gpus-per-task {per_task}."
    )
    cpus = {"cpus_per_task": max(options["cpus_per_task"] // gpus, 1)} if "cpus_per_task" in options else {}
    return combine(options, {"ntasks_per_node": gpus} | cpus)
