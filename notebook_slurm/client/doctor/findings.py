"""What the doctor finds, and how it waits for its jobs."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum

from notebook_slurm.client import cleaning, controls
from notebook_slurm.client.run import Run
from notebook_slurm.config.options import Options
from notebook_slurm.lifecycle.states import State

QUEUE_SECONDS = 600
_LEAVING_SECONDS = 60


class Result(StrEnum):
    """How a check came out. The values are printed, and are the "verdict" of the JSON report."""

    OK = "ok"
    NOTE = "note"
    FAIL = "FAIL"


@dataclass
class Finding:
    """The result of one check, which is one line of the doctor's output."""

    result: Result
    subject: str
    text: str


def has_failure(findings: Iterable[Finding]) -> bool:
    return any(finding.result is Result.FAIL for finding in findings)


def options_for_job(call: Options, name: str) -> Options:
    """Return the user's options for one of the doctor's jobs, which must go straight to the queue."""
    return {"time": "5m"} | call | {"name": name, "check": False, "dry_run": False, "session": False, "after": None}


def wait_for(run: Run, condition: Callable[[], object], seconds: float) -> bool:
    """Wait until the condition holds, the run ends or the time is up, and return whether it holds."""
    controls.wait_until(run.tracker, lambda: condition() or not run.tracker.is_live, seconds)
    return bool(condition())


def describe_state(run: Run) -> str:
    return f"the run is {run.state}: {run.summary().reason}".removesuffix(": ").rstrip(".")


def where_to_look(run: Run) -> Finding:
    return Finding(Result.NOTE, "job", f"`nbslurm show {run.id}` and `nbslurm logs {run.id}` say more")


def await_end_of_job(run: Run) -> None:
    give_up = time.monotonic() + _LEAVING_SECONDS
    while run.path in cleaning.with_jobs() and time.monotonic() < give_up:
        time.sleep(0.3)


def remove(run: Run) -> None:
    """Delete a completed run, once its job has left the queue."""
    await_end_of_job(run)
    cleaning.carry_out(cleaning.Plan({run.path: State.COMPLETED}))
