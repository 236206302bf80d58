"""What a function trial's process and its Ray actor say to each other.

The actor sends one `Start`. The trial then sends any number of reports, each of which the actor answers when the
scheduler lets the trial go on, and ends with `Done`, `Failed` or `NeedsRay`.
"""

from dataclasses import dataclass
from typing import Any

from notebook_slurm.frameworks.ray.private import TrialContext


@dataclass(frozen=True)
class DriverAddress:
    host: str
    port: int
    token: str


@dataclass(frozen=True)
class Start:
    config: bytes  # pickled
    context: TrialContext
    iteration: int  # how many results the trial had reported at its checkpoint
    checkpoint: str | None
    environment: dict[str, str]  # the variables that name its GPUs
    driver: DriverAddress


@dataclass(frozen=True)
class Report:
    metrics: dict[str, Any]
    checkpoint: Any  # a `tune.Checkpoint`, or None


@dataclass(frozen=True)
class CountFrom:
    """The trial resumes a saved fit, which had reported this many results. Ray knows only of its last checkpoint."""

    iteration: int


@dataclass(frozen=True)
class Done:
    pass


@dataclass(frozen=True)
class Failed:
    cause: str
    traceback: str


@dataclass(frozen=True)
class NeedsRay:
    """The trial has called Ray, which a fork cannot do, so it must start again in a Ray worker."""


FromTrial = Report | CountFrom | Done | Failed | NeedsRay
