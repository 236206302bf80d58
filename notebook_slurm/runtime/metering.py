"""Measures what the work uses: each supervisor its own task, and the leader the sum."""

import os
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import asdict

from notebook_slurm.pace import Pace
from notebook_slurm.runtime.task import Task, node_share
from notebook_slurm.runtime.wire import Message, Wire
from notebook_slurm.store import lines, usage
from notebook_slurm.store.history import History
from notebook_slurm.store.outlines import Outlines

_FIRST_SECONDS = 1
_SECONDS = 5
_GPU_QUERY = ["nvidia-smi", "--query-gpu=utilization.gpu,memory.used,memory.total", "--format=csv,noheader,nounits"]


def _gpus() -> dict[str, float]:
    """Empty where nvidia-smi is missing or cannot tell, as under MIG."""
    with suppress(OSError, ValueError, KeyError, subprocess.SubprocessError):
        table = subprocess.check_output(
            [*_GPU_QUERY, f"--id={os.environ['CUDA_VISIBLE_DEVICES']}"], text=True, timeout=20, stderr=subprocess.STDOUT
        )
        rows = [map(float, row.split(",")) for row in table.splitlines()]
        percent, used, total = map(sum, zip(*rows, strict=True))
        return {"gpus_busy": percent / 100, "gpu_memory_used": used * 2**20, "gpu_memory": total * 2**20}
    return {}


def _processes() -> tuple[float, float]:
    """CPU seconds and bytes of all that this process has started. Pages that forks share count once."""
    import psutil

    seconds, memory = sum(os.times()[2:4]), 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])
            memory += process.memory_full_info().pss
    return seconds, memory


def measure_task(wire: Wire, history: History, task: Task) -> None:
    """On a thread, since reading the memory map of a large process takes a while."""

    def keep_measuring() -> None:
        pace, then, busy_then = Pace(_SECONDS, share=0.005), time.monotonic(), 0.0
        time.sleep(_FIRST_SECONDS)
        while wire.open:
            with pace.turn():
                now, (busy, memory) = time.monotonic(), _processes()
                sample = {"cpus_busy": max(busy - busy_then, 0) / (now - then), "memory_used": memory}
                sample |= _gpus() if task.local_rank == 0 and history.submission.gpus else {}
                wire.send("usage", sample=sample)
                then, busy_then = now, busy
            time.sleep(pace.wait)

    if task.local_rank == 0:
        cpus, memory = node_share(history.submission)
        wire.send("allocated", cpus=cpus, memory=memory)
    threading.Thread(target=keep_measuring, name="metering", daemon=True).start()


class Meter:
    def __init__(self, history: History) -> None:
        self._history = history
        attempt, before = history.attempts[-1], usage.latest(history.folder) or usage.Usage()
        self._usage = usage.Usage(attempt.time, attempt.number, gpus=history.submission.gpus)
        for total in ("cpu_seconds", "gpu_seconds", "busy_cpu_seconds"):
            setattr(self._usage, total, getattr(before, total))
        self._samples: dict[int, dict[str, float]] = {}
        self._heard: set[int] = set()

    def hear(self, rank: int, message: Message) -> None:
        if message["type"] == "allocated":
            self._usage.cpus += message["cpus"]
            self._usage.memory += message["memory"]
            return
        self._samples[rank] = message["sample"]
        self._heard.add(rank)
        if len(self._heard) == self._history.submission.tasks:
            self._heard.clear()
            self.write()

    def write(self) -> None:
        now, used = time.time(), self._usage
        for name in {name for sample in self._samples.values() for name in sample}:
            setattr(used, name, sum(sample.get(name, 0) for sample in self._samples.values()))
        used.memory_peak = max(used.memory_peak, used.memory_used)
        used.cpu_seconds += used.cpus * (now - used.time)
        used.gpu_seconds += used.gpus * (now - used.time)
        used.busy_cpu_seconds += used.cpus_busy * (now - used.time)
        used.time = now
        with suppress(OSError):
            rounded = {name: value and round(value, 3) for name, value in asdict(used).items()}
            lines.append(self._history.folder.usage, rounded)


def keep_outlines(history: History) -> None:
    """So that whoever attaches later need not read every metric that was logged."""

    def keep_reading() -> None:
        time.sleep(_FIRST_SECONDS)
        outlines = Outlines(history.folder)
        while True:
            with suppress(OSError):
                outlines.refresh()
            time.sleep(_FIRST_SECONDS)

    threading.Thread(target=keep_reading, name="outlines", daemon=True).start()
