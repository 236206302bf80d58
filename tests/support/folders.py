"""Run folders made without a job."""

import shutil
from pathlib import Path

FORMATS = Path(__file__).parents[1] / "formats"


def released_copy(name="net-0001", format=1):
    """A run folder as that format was first written. It must open in every later release."""
    return Path(shutil.copytree(FORMATS / str(format), f"slurm_runs/{name}")).absolute()
