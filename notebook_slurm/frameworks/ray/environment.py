"""The environment that Ray's processes and the trials inherit."""

import hashlib
import os
import re
import sys
from dataclasses import dataclass

from notebook_slurm.payload import code_copy
from notebook_slurm.runtime import gpus
from notebook_slurm.runtime.task import node_share
from notebook_slurm.runtime.worker.link import Link

FORK_SERVER = "NBSLURM_FORK_SERVER"
# With these, Lightning would take a trial on the second node for rank 1 of something, and name every trial's logs after
# the job. Slurm's other variables stay, since sites name their scratch folders in them.
_OF_THE_TASK = re.compile(
    r"""SLURM_(PROCID|LOCALID|NODEID|GTIDS|NPROCS|NNODES|JOB_?ID|JOB_NUM_NODES|(ARRAY|STEP|CPUS|CPU_BIND).*|.*TASK.*)
    |PMIX?_.*|TORCHELASTIC_.*|MASTER_.*|(\w+_)?(RANK|WORLD_SIZE)|RAY_ADDRESS""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class NodeResources:
    """The job's share of a node, under Ray's names. Memory is in bytes."""

    num_cpus: int
    num_gpus: int
    object_store_memory: int
    memory: int


def allocation(link: Link) -> NodeResources:
    """Return the job's share of this node. Left to itself, Ray would take the whole node.

    Call it before `prepare`, which removes the variables that it reads.
    """
    import psutil

    submission = link.history.submission
    cpus, memory = node_share(submission)
    memory = memory or psutil.virtual_memory().available
    shared = os.statvfs("/dev/shm")
    object_store = max(min(memory // 8, shared.f_bavail * shared.f_bsize // 2), 80 << 20)
    return NodeResources(
        num_cpus=link.options.get("cpus_per_task", cpus),
        num_gpus=submission.gpus // submission.nodes,
        object_store_memory=object_store,
        memory=max(memory - object_store, object_store),
    )


def prepare(link: Link) -> None:
    """Set this process's variables. Call it before Ray is imported, since Ray reads its settings then."""
    link.scratch.mkdir(mode=0o700)
    for name in [name for name in os.environ if _OF_THE_TASK.fullmatch(name)]:
        del os.environ[name]
    gpus.keep_forks_usable()
    # Ray refuses AMD's GPUs without HIP's variable, whose indices count within those that Slurm's leaves visible.
    if (of_slurm := os.environ.get("ROCR_VISIBLE_DEVICES")) is not None:
        count = len(of_slurm.split(",")) if of_slurm else 0
        os.environ.setdefault("HIP_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    os.environ.update(
        # Each node is told its address. This keeps Ray from looking up the route to a public one to guess it.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_AIR_NEW_OUTPUT="0",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=hashlib.sha256(b"ray" + link.attempt.token.encode()).hexdigest(),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_TMPDIR=str(link.scratch),
        RAY_memory_monitor_refresh_ms="0",  # it would kill trials for what other jobs on the node use
        RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0",  # an actor that waits for a cloud's notices
        TUNE_DISABLE_SIGINT_HANDLER="1",
        TUNE_DISABLE_STRICT_METRIC_CHECKING="1",  # one result without it would end the whole sweep
        TUNE_PRINT_ALL_TRIAL_ERRORS="0",
        PYTHONPATH=os.pathsep.join(filter(None, [*filter(code_copy.is_local, sys.path), os.environ.get("PYTHONPATH")])),
    )
    os.environ[FORK_SERVER] = str(link.scratch / "trials")
    if "OMP_NUM_THREADS" not in link.history.spec.environment:
        os.environ["OMP_NUM_THREADS"] = "1"  # each trial sets its own
