"""Measures what one task uses, for the leader to add up."""

import os
import threading
import time
from contextlib import suppress

from notebook_slurm.lifecycle.events import Submission
from notebook_slurm.lifecycle.messages import Allocated, GpuUsage, ToSupervisor, UsageSample
from notebook_slurm.runtime import gpus
from notebook_slurm.runtime.task import Task, node_share
from notebook_slurm.runtime.wire import Wire
from notebook_slurm.throttle import Throttle

_FIRST_SECONDS = 1
_SECONDS = 5


def _gpus(count: int) -> GpuUsage | None:
    if not (readings := gpus.read()[:count]):  # a local run sees all of its machine's
        return None
    return GpuUsage(
        busy=sum(each.busy for each in readings),
        memory_used=sum(each.memory_used for each in readings),
        memory=sum(each.memory for each in readings),
        in_use=sum(each.is_in_use for each in readings),
    )


def _may_use_a_gpu() -> bool:
    import psutil

    for process in psutil.Process().children(recursive=True):
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):  # it has ended meanwhile
            if gpus.has_driver_open(process.pid):
                return True
    return False


def _processes() -> tuple[float, float]:
    """Return the CPU seconds and the bytes of all that this process has started. Pages that forks share count once."""
    import psutil

    seconds, memory = sum(os.times()[2:4]), 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):  # it has ended meanwhile
            seconds += sum(process.cpu_times()[:4])
            memory += process.memory_full_info().pss
    return seconds, memory


def measure_task(wire: Wire[ToSupervisor], submission: Submission, task: Task) -> None:
    """Keep measuring on a thread, since reading the memory map of a large process takes a while."""
    gpus_to_measure = submission.gpus // submission.nodes if task.local_rank == 0 else 0

    def keep_measuring() -> None:
        throttle, then, busy_then = Throttle(_SECONDS, share=0.005), time.monotonic(), 0.0
        time.sleep(_FIRST_SECONDS)
        while wire.is_open:
            with throttle.measure():
                now, (busy, memory) = time.monotonic(), _processes()
                sample = UsageSample(
                    cpus_busy=max(busy - busy_then, 0) / (now - then),
                    memory_used=memory,
                    gpus=_gpus(gpus_to_measure) if gpus_to_measure else None,
                    has_gpu_driver_open=bool(submission.gpus) and _may_use_a_gpu(),
                )
                wire.send(sample)
                then, busy_then = now, busy
            time.sleep(throttle.seconds_until_due)

    if task.local_rank == 0:
        wire.send(Allocated(*node_share(submission)))
    threading.Thread(target=keep_measuring, name="metering", daemon=True).start()
