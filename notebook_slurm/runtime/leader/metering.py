"""Measures what the work uses: each supervisor its own task, and the leader the sum."""

import os
import threading
import time
from contextlib import suppress
from dataclasses import asdict

from notebook_slurm.runtime import gpus
from notebook_slurm.runtime.leader.journal import Journal
from notebook_slurm.runtime.task import Task, node_share
from notebook_slurm.runtime.wire import Message, Wire
from notebook_slurm.store import lines, usage
from notebook_slurm.store.history import History
from notebook_slurm.throttle import Throttle

_FIRST_SECONDS = 1
_SECONDS = 5
_IDLE_GPU_SECONDS = 120  # long enough for most work to load its data


def _gpus(count: int) -> dict[str, float]:
    if not (readings := gpus.read()[:count]):  # a local run sees all of its machine's
        return {}
    return {
        "gpus_busy": sum(each.busy for each in readings),
        "gpu_memory_used": sum(each.memory_used for each in readings),
        "gpu_memory": sum(each.memory for each in readings),
        "gpus_in_use": sum(each.is_in_use for each in readings),
    }


def _may_use_a_gpu() -> bool:
    import psutil

    for process in psutil.Process().children(recursive=True):
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):  # it has ended meanwhile
            if gpus.has_driver_open(process.pid):
                return True
    return False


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
        pace, then, busy_then = Throttle(_SECONDS, share=0.005), time.monotonic(), 0.0
        time.sleep(_FIRST_SECONDS)
        while wire.open:
            with pace.turn():
                now, (busy, memory) = time.monotonic(), _processes()
                sample = {"cpus_busy": max(busy - busy_then, 0) / (now - then), "memory_used": memory}
                sample |= (
                    _gpus(history.submission.gpus // history.submission.nodes)
                    if task.local_rank == 0 and history.submission.gpus
                    else {}
                )
                wire.send("usage", sample=sample, has_gpu_driver=bool(history.submission.gpus) and _may_use_a_gpu())
                then, busy_then = now, busy
            time.sleep(pace.wait)

    if task.local_rank == 0:
        cpus, memory = node_share(history.submission)
        wire.send("allocated", cpus=cpus, memory=memory)
    threading.Thread(target=keep_measuring, name="metering", daemon=True).start()


class IdleGpus:
    """Tells the user, once, of GPUs that the job holds and has not been seen to use."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._most_in_use: dict[int, float] = {}  # by the rank that measures each node
        self._has_opened_driver = False
        self._has_reported = journal.history.spec.kind == "session"  # whose GPUs wait for runs

    def hear(self, rank: int, in_use: float | None, has_driver_open: bool) -> None:
        self._has_opened_driver |= has_driver_open
        if in_use is not None:
            self._most_in_use[rank] = max(self._most_in_use.get(rank, 0), in_use)

    def report(self, when: str) -> None:
        submission = self._journal.history.submission
        is_measured = len(self._most_in_use) == submission.nodes
        used = int(sum(self._most_in_use.values()))
        if self._has_reported or used >= submission.gpus or (not is_measured and (used or self._has_opened_driver)):
            return
        self._has_reported = True
        if used:
            self._journal.note(f"only {used} of the job's {submission.gpus} GPUs had been seen in use {when}")
        else:
            advice = 'check for a device that was chosen on the login node, as "cpu"'
            self._journal.note(f"the job holds GPUs, and none had been seen in use {when}; {advice}")


class Meter:
    def __init__(self, journal: Journal) -> None:
        self._history = history = journal.history
        self._idle_gpus = IdleGpus(journal)
        attempt, before = history.attempts[-1], usage.latest(history.folder) or usage.Usage()
        self._usage = usage.Usage(attempt.time, attempt.number, gpus=history.submission.gpus)
        for total in ("cpu_seconds", "gpu_seconds", "busy_cpu_seconds"):
            setattr(self._usage, total, getattr(before, total))
        self._samples: dict[int, dict[str, float]] = {}
        self._heard: set[int] = set()
        self._ends: list[Message] = []

    def hear(self, rank: int, message: Message) -> None:
        if message["type"] == "allocated":
            self._usage.cpus += message["cpus"]
            self._usage.memory += message["memory"]
            return
        self._idle_gpus.hear(rank, message["sample"].pop("gpus_in_use", None), message["has_gpu_driver"])
        self._samples[rank] = message["sample"]
        self._heard.add(rank)
        if len(self._heard) == self._history.submission.tasks:
            self._heard.clear()
            self._write()
            if time.time() - self._history.attempts[-1].time > _IDLE_GPU_SECONDS:
                self._idle_gpus.report("so far")

    def hear_of_end(self, outcome: Message) -> None:
        self._ends.append(outcome)

    def finish(self) -> None:
        self._write()
        # Samples can miss brief work, so a short run is judged by what its workers say of themselves.
        idle = [end for end in self._ends if end["how"] == "returned" and not end["has_used_a_gpu"]]
        if len(idle) == self._history.submission.tasks and self._history.spec.kind != "tune":
            self._idle_gpus.report("while the work ran")

    def _write(self) -> None:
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
