"""Tells why a job got SIGTERM, and what its site does with a job that is preempted.

With a GraceTime, Slurm only signals the job's tasks, and logs that just as it logs `scancel`. The job stays RUNNING,
and one that exits in that time may count as completed. So the job has to find out, and to requeue itself.
"""

import re
from contextlib import suppress

from notebook_slurm.backends.slurm import commands
from notebook_slurm.errors import SlurmError

PREEMPTED = "preempted"


def _field(name: str, described: str) -> str:
    found = re.search(rf"(?:^|\s){name}\s*=\s*(\S+)", described)
    return found[1] if found else ""


def is_in_grace_time(job_id: str) -> bool:
    """Return whether the job has been preempted and is still running. A silent controller counts as no."""
    with suppress(SlurmError):
        job = commands.command("scontrol", "show", "job", job_id, patience=5)
        return _field("JobState", job) == "RUNNING" and _field("PreemptTime", job).isdigit()
    return False


def cause_of_sigterm(job_id: str, job_log: str) -> str | None:
    """Return why Slurm is ending the job, or None if it has not said."""
    cause = commands.cause_in_log(job_log)
    return PREEMPTED if cause in (None, "cancelled") and is_in_grace_time(job_id) else cause


def forbid_requeue(job_id: str) -> None:
    """From 24.05, Slurm requeues a job that once had a grace time whenever it ends, even with its work done."""
    with suppress(SlurmError):  # the job would then start once more, find nothing to do, and end
        commands.command("scontrol", "update", f"JobId={job_id}", "Requeue=0", patience=5)


def will_be_requeued(job_id: str) -> bool:
    """Return False if the job may not be requeued, or its partition or QOS cancels the jobs that it preempts."""
    mode = ""
    # Where this cannot be found out, the run goes on rather than waits for its user.
    with suppress(SlurmError):
        job, config = (
            commands.command("scontrol", "show", "job", job_id),
            commands.command("scontrol", "show", "config"),
        )
        if _field("Requeue", job) == "0":
            return False
        if _field("PreemptType", config) == "preempt/qos":
            mode = _field("PreemptMode", config)
            own = commands.command(
                "sacctmgr", "-nP", "show", "qos", _field("QOS", job), "format=PreemptMode", patience=5
            )
            mode = mode if own.strip() in ("", "cluster") else own
        else:
            mode = _field("PreemptMode", commands.command("scontrol", "show", "partition", _field("Partition", job)))
    return "CANCEL" not in mode.upper()
