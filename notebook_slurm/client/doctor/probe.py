"""The work of the doctor's first job. This runs on the nodes."""

import importlib.metadata
import os
import platform
import signal
import socket
import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from notebook_slurm.store.files import locks
from notebook_slurm.store.folder import RunFolder

READY, SIGNALLED, RESTARTED = "waiting for a signal", "the signal arrived", "started again"
GROUP_SECONDS = 60
_LIBRARIES = ("notebook-slurm", "torch", "lightning", "cloudpickle", "numpy")


@dataclass
class Observations:
    """What rank 0 found on its node."""

    host: str
    python: str
    versions: dict[str, str]
    lock_fault: str | None
    group_backend: str | None  # None if there is only one task
    group_fault: str | None


def versions() -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for name in _LIBRARIES:
        found[name] = next((each.version for each in importlib.metadata.distributions(name=name)), "missing")
    return found


def lock_held_by_doctor(folder: RunFolder) -> Path:
    return folder.jobs / "doctor.lock"


def _try_locks(folder: RunFolder) -> str | None:
    """Return what is wrong with locks in the run's folder, or None if they work."""
    try:
        if locks.try_to_take(lock_held_by_doctor(folder), "probe"):
            return "it could take a lock that this machine holds"
        with folder.requests_lock():
            return None
    except OSError as error:
        return f"it cannot take a lock: {error.strerror}"


def _try_process_group(backend: str) -> str | None:
    """Return what went wrong when the ranks added up a tensor, or None if it worked."""
    try:
        import torch
        import torch.distributed as dist

        device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if backend == "nccl" else torch.device("cpu")
        ones = torch.ones(1, device=device)
        dist.init_process_group(backend, timeout=timedelta(seconds=GROUP_SECONDS))
        dist.all_reduce(ones)
        total, size = int(ones.item()), dist.get_world_size()
        dist.destroy_process_group()
    except Exception as error:  # torch reports a missing GPU, a refused connection and a time-out in different ways
        return f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
    return None if total == size else f"{size} ranks added up their ones to {total}"


def run(root: Path, has_gpus: bool) -> Observations:
    """Wait for the request to save. After the requeue that follows, try the rest."""
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        signal.signal(signal.SIGUSR1, lambda *_: print(SIGNALLED))
        print(READY)
        time.sleep(3600)
    print(RESTARTED)
    backend = group_fault = None
    if os.environ["WORLD_SIZE"] != "1":
        backend = "nccl" if has_gpus else "gloo"
        group_fault = _try_process_group(backend)
    lock_fault = _try_locks(RunFolder(root / os.environ["TORCHELASTIC_RUN_ID"]))
    return Observations(socket.gethostname(), sys.executable, versions(), lock_fault, backend, group_fault)
