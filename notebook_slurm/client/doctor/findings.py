"""What the doctor finds, and how it waits for its jobs."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from notebook_slurm.client import cleaning, controls
from notebook_slurm.client.run import Run
from notebook_slurm.config.options import Options

QUEUE_SECONDS = 600
_LEAVING_SECONDS = 60


@dataclass
class Finding:
    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    text: str


def options_for_job(call: Options, name: str) -> Options:
    """Return the user's options, less those that would keep a job of the doctor's from running as itself."""
    return {"time": "5m"} | call | {"name": name, "check": False, "dry_run": False, "session": False, "after": None}


def happens(run: Run, condition: Callable[[], object], seconds: float) -> bool:
    """Wait until the condition holds, the run ends or the time is up, and return whether it holds."""
    controls.wait_until(run.tracker, lambda: condition() or not run.tracker.is_live, seconds)
    return bool(condition())


def state_of(run: Run) -> str:
    return f"the run is {run.state}: {run.summary().reason}".removesuffix(": ").rstrip(".")


def where_to_look(run: Run) -> Finding:
    return Finding("note", "job", f"`nbslurm show {run.id}` and `nbslurm logs {run.id}` say more")


def await_end_of_job(run: Run) -> None:
    give_up = time.monotonic() + _LEAVING_SECONDS
    while run.path in cleaning.with_jobs() and time.monotonic() < give_up:
        time.sleep(0.3)


def remove(run: Run) -> None:
    """Delete a completed run, once its job has left the queue."""
    await_end_of_job(run)
    cleaning.carry_out(cleaning.Plan({run.path: "completed"}))
