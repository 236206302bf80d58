"""What a run uses of its allocation. Each line holds the totals so far, so only the last is ever read."""

from dataclasses import dataclass

import msgspec

from notebook_slurm.store.files.lines import Follower
from notebook_slurm.store.folder import RunFolder


@dataclass
class Usage:
    """These are sums over all nodes. Memory is in bytes, and a limit of 0 means that there is none."""

    time: float = 0
    attempt: int = 0
    cpus: float = 0
    cpus_busy: float = 0
    memory: float = 0
    memory_used: float = 0
    memory_peak: float = 0
    gpus: float = 0
    gpus_busy: float | None = None
    gpu_memory: float = 0
    gpu_memory_used: float = 0
    cpu_seconds: float = 0  # allocated, over all attempts
    gpu_seconds: float = 0
    busy_cpu_seconds: float = 0


def latest(folder: RunFolder) -> Usage | None:
    records = Follower(folder.usage).records(at_most=1 << 11)
    return msgspec.convert(records[-1], Usage) if records else None
