"""How a sweep's trials fit into its allocation."""

import math
from dataclasses import dataclass

from notebook_slurm.errors import UsageError


def _amount(count: float, noun: str) -> str:
    return f"{count:g} {noun}{'s' * (count != 1)}"


def _both(cpus: float, gpus: float) -> str:
    return " and ".join([_amount(cpus, "CPU")] + [_amount(gpus, "GPU")] * bool(gpus))


def _times(have: float, need: float) -> float:
    return math.floor(have / need + 1e-9) if need else math.inf


@dataclass(frozen=True)
class Slots:
    nodes: int
    cpus: int  # on each node
    gpus: int
    trial_cpus: float
    trial_gpus: float
    spreads: bool = False  # a trial is several processes, which may be on different nodes

    @classmethod
    def of(
        cls, nodes: int, cpus: int, gpus: int, trial_cpus: float | None, trial_gpus: float | None, spreads: bool = False
    ) -> "Slots":
        """What is not asked for is chosen so that every GPU goes to a trial."""
        if trial_gpus is None:
            trial_gpus = gpus and max(gpus // max(_times(cpus, trial_cpus), 1), 1) if trial_cpus else min(gpus, 1)
        if trial_cpus is None:
            share = cpus / max(_times(gpus, trial_gpus), 1) if trial_gpus else 1
            trial_cpus = math.floor(share) or math.floor(share * 1000) / 1000
        return cls(nodes, cpus, gpus, trial_cpus, trial_gpus, spreads)

    @property
    def at_once(self) -> int:
        together, groups = (self.nodes, 1) if self.spreads else (1, self.nodes)
        fitting = min(_times(self.cpus * together, self.trial_cpus), _times(self.gpus * together, self.trial_gpus))
        return int(min(fitting, self.cpus * 1000)) * groups

    def require_fit(self) -> None:
        if self.at_once:
            return
        scale = self.nodes if self.spreads else 1
        way_out = f"-c {math.ceil(self.trial_cpus / scale)}"
        if self.trial_gpus > self.gpus * scale:
            way_out = f"--gpus {math.ceil(self.trial_gpus / scale) * self.nodes}"
        raise UsageError(
            f"A trial needs {_both(self.trial_cpus, self.trial_gpus)}, but {'the job' if self.spreads else 'a node'}"
            f" has {_both(self.cpus * scale, self.gpus * scale)}. Ask for {way_out}, or for smaller trials."
        )

    def describe(self, at_most: float = math.inf) -> str:
        cpus, gpus, at_once = self.cpus * self.nodes, self.gpus * self.nodes, int(min(self.at_once, at_most))
        text = f"{_both(cpus, gpus)}, trials of {_both(self.trial_cpus, self.trial_gpus)}: {at_once} at a time"
        idle_cpus, idle_gpus = cpus - at_once * self.trial_cpus, gpus - at_once * self.trial_gpus
        idle = [_amount(count, noun) for count, noun in ((idle_cpus, "CPU"), (idle_gpus, "GPU")) if count >= 1]
        if not idle:
            return text
        text += f", {' and '.join(idle)} idle"
        if at_once < self.at_once or self.spreads or not self.trial_gpus or not self.trial_cpus:
            return text
        by_cpus, by_gpus = _times(self.cpus, self.trial_cpus), _times(self.gpus, self.trial_gpus)
        if by_cpus >= 2 * by_gpus:
            # A trial's share cannot span two GPUs.
            share = math.floor(1000 / (by_cpus // self.gpus)) / 1000 if by_cpus >= self.gpus else 1
            better = Slots(self.nodes, self.cpus, self.gpus, self.trial_cpus, share)
            return f"{text}; `--trial-gpus {share:g}` gives {better.at_once}"
        if by_gpus > by_cpus:
            return f"{text}; `-c {math.ceil(by_gpus * self.trial_cpus)}` gives {int(by_gpus) * self.nodes}"
        return text
