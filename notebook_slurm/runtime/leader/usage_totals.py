"""Adds up what the tasks use of their allocation, and tells the user of GPUs that stand idle."""

import time
from contextlib import suppress
from dataclasses import asdict

from notebook_slurm.lifecycle.messages import Allocated, Message, UsageSample, WorkEnded
from notebook_slurm.runtime.journal import Journal
from notebook_slurm.store import usage
from notebook_slurm.store.files import lines

_IDLE_GPU_SECONDS = 120  # long enough for most work to load its data


class IdleGpus:
    """Tells the user, once, of GPUs that the job holds and has not been seen to use."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._most_in_use: dict[int, float] = {}  # by the rank that measures each node
        self._has_opened_driver = False
        self._has_reported = journal.history.traits.hosts_runs  # a session's GPUs wait for runs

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


class UsageTotals:
    def __init__(self, journal: Journal) -> None:
        self._history = history = journal.history
        self._tasks = history.submission.tasks
        self._idle_gpus = IdleGpus(journal)
        self._attempt = attempt = history.attempts[-1]
        self._usage = usage.Usage(attempt.time, attempt.number, gpus=history.submission.gpus)
        self._has_earlier_totals = attempt.number == 1
        self._samples: dict[int, UsageSample] = {}
        self._heard: set[int] = set()
        self._ends: list[WorkEnded] = []

    def hear(self, rank: int, message: Message) -> None:
        match message:
            case Allocated(cpus, memory):
                self._usage.cpus += cpus
                self._usage.memory += memory
            case WorkEnded():
                self._ends.append(message)
            case UsageSample():
                self._take_sample(rank, message)

    def _take_sample(self, rank: int, sample: UsageSample) -> None:
        self._idle_gpus.hear(rank, sample.gpus.in_use if sample.gpus else None, sample.has_gpu_driver_open)
        self._samples[rank] = sample
        self._heard.add(rank)
        if len(self._heard) == self._tasks:
            self._heard.clear()
            self._write()
            if time.time() - self._attempt.time > _IDLE_GPU_SECONDS:
                self._idle_gpus.report("so far")

    def finish(self) -> None:
        self._write()
        # Samples can miss brief work, so a short run is judged by what its workers say of themselves.
        idle = [end for end in self._ends if end.has_returned and not end.has_used_a_gpu]
        if len(idle) == self._tasks and self._history.traits.tasks_are_ranks:
            self._idle_gpus.report("while the work ran")

    def _add_up(self) -> None:
        now, used, samples = time.time(), self._usage, self._samples.values()
        used.cpus_busy = sum(sample.cpus_busy for sample in samples)
        used.memory_used = sum(sample.memory_used for sample in samples)
        if gpus := [sample.gpus for sample in samples if sample.gpus]:
            used.gpus_busy = sum(each.busy for each in gpus)
            used.gpu_memory_used = sum(each.memory_used for each in gpus)
            used.gpu_memory = sum(each.memory for each in gpus)
        used.memory_peak = max(used.memory_peak, used.memory_used)
        used.cpu_seconds += used.cpus * (now - used.time)
        used.gpu_seconds += used.gpus * (now - used.time)
        used.busy_cpu_seconds += used.cpus_busy * (now - used.time)
        used.time = now

    def _write(self) -> None:
        self._add_up()
        used = self._usage
        with suppress(OSError):  # each line holds the totals, so the next makes up for one that is lost
            if not self._has_earlier_totals:
                earlier = usage.latest(self._history.folder) or usage.Usage()
                used.cpu_seconds += earlier.cpu_seconds
                used.gpu_seconds += earlier.gpu_seconds
                used.busy_cpu_seconds += earlier.busy_cpu_seconds
                self._has_earlier_totals = True
            rounded = {name: value and round(value, 3) for name, value in asdict(used).items()}
            lines.append(self._history.folder.usage, rounded)
