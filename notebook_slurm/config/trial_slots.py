"""Works out how many of a sweep's trials fit into its allocation at once."""

import math
from dataclasses import dataclass

from notebook_slurm.errors import UsageError


def _amount(count: float, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:g} {noun}s"


def _cpus_and_gpus(cpus: float, gpus: float) -> str:
    if gpus:
        return f"{_amount(cpus, 'CPU')} and {_amount(gpus, 'GPU')}"
    return _amount(cpus, "CPU")


def _how_many_fit(have: float, need: float) -> float:
    return math.floor(have / need + 1e-9) if need else math.inf


@dataclass(frozen=True)
class Slots:
    """The resources of an allocation, and those that each trial takes."""

    nodes: int
    cpus: int  # on each node
    gpus: int
    trial_cpus: float
    trial_gpus: float
    spreads: bool = False  # whether a trial is several processes, which may be on different nodes

    @classmethod
    def of(
        cls, nodes: int, cpus: int, gpus: int, trial_cpus: float | None, trial_gpus: float | None, spreads: bool = False
    ) -> "Slots":
        """Return the slots, choosing what the user left open so that every GPU goes to a trial."""
        if trial_gpus is None:
            if gpus and trial_cpus:
                trials_per_node = max(_how_many_fit(cpus, trial_cpus), 1)
                trial_gpus = max(gpus // trials_per_node, 1)
            else:
                trial_gpus = min(gpus, 1)
        if trial_cpus is None:
            share = cpus / max(_how_many_fit(gpus, trial_gpus), 1) if trial_gpus else 1
            trial_cpus = math.floor(share) or math.floor(share * 1000) / 1000
        return cls(nodes, cpus, gpus, trial_cpus, trial_gpus, spreads)

    @property
    def at_once(self) -> int:
        """Return how many trials can run at the same time."""
        together, groups = (self.nodes, 1) if self.spreads else (1, self.nodes)
        fitting = min(
            _how_many_fit(self.cpus * together, self.trial_cpus), _how_many_fit(self.gpus * together, self.trial_gpus)
        )
        return int(min(fitting, self.cpus * 1000)) * groups

    def require_fit(self) -> None:
        """Raise UsageError, with the option to ask for, if not even one trial fits."""
        if self.at_once:
            return
        nodes_per_trial = self.nodes if self.spreads else 1
        if self.trial_gpus > self.gpus * nodes_per_trial:
            advice = f"--gpus {math.ceil(self.trial_gpus / nodes_per_trial) * self.nodes}"
        else:
            advice = f"-c {math.ceil(self.trial_cpus / nodes_per_trial)}"
        needed = _cpus_and_gpus(self.trial_cpus, self.trial_gpus)
        available = _cpus_and_gpus(self.cpus * nodes_per_trial, self.gpus * nodes_per_trial)
        place = "the job" if self.spreads else "a node"
        raise UsageError(
            f"A trial needs {needed}, but {place} has {available}. Ask for {advice}, or for smaller trials."
        )

    def describe(self, at_most: float = math.inf) -> str:
        """Return a line that says how many trials run at once, what stays idle, and which option would use it."""
        cpus, gpus, at_once = self.cpus * self.nodes, self.gpus * self.nodes, int(min(self.at_once, at_most))
        each_trial = _cpus_and_gpus(self.trial_cpus, self.trial_gpus)
        text = f"{_cpus_and_gpus(cpus, gpus)}, trials of {each_trial}: {at_once} at a time"
        idle_cpus, idle_gpus = cpus - at_once * self.trial_cpus, gpus - at_once * self.trial_gpus
        idle = [_amount(count, noun) for count, noun in ((idle_cpus, "CPU"), (idle_gpus, "GPU")) if count >= 1]
        if not idle:
            return text
        text += f", {' and '.join(idle)} idle"
        if at_once < self.at_once or self.spreads or not self.trial_gpus or not self.trial_cpus:
            return text
        by_cpus, by_gpus = _how_many_fit(self.cpus, self.trial_cpus), _how_many_fit(self.gpus, self.trial_gpus)
        if by_cpus >= 2 * by_gpus:
            # A trial's share cannot span two GPUs.
            share = math.floor(1000 / (by_cpus // self.gpus)) / 1000 if by_cpus >= self.gpus else 1
            better = Slots(self.nodes, self.cpus, self.gpus, self.trial_cpus, share)
            return f"{text}; `--trial-gpus {share:g}` gives {better.at_once}"
        if by_gpus > by_cpus:
            return f"{text}; `-c {math.ceil(by_gpus * self.trial_cpus)}` gives {int(by_gpus) * self.nodes}"
        return text
