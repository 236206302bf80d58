"""Tells why a job got SIGTERM, and what its site does with a job that is preempted.

With a GraceTime, Slurm only signals the job's tasks, and logs that just as it logs `scancel`. The job stays RUNNING,
and one that exits in that time may count as completed. So the job has to find out, and to requeue itself.
"""

from contextlib import suppress

from notebook_slurm.backends.slurm_tools import commands, job_logs
from notebook_slurm.errors import SlurmError
from notebook_slurm.lifecycle.states import Cause


def is_in_grace_time(job_id: str) -> bool:
    """Return whether the job has been preempted and is still running. A silent controller counts as no."""
    with suppress(SlurmError):
        job = commands.command("scontrol", "show", "job", job_id, patience=5)
        return commands.field("JobState", job) == "RUNNING" and commands.field("PreemptTime", job).isdigit()
    return False


def cause_of_sigterm(job_id: str, log: str) -> Cause | None:
    """Return why Slurm is ending the job, or None if it has not said."""
    cause = job_logs.cause_of_end(log)
    return Cause.PREEMPTED if cause in (None, Cause.CANCELLED) and is_in_grace_time(job_id) else cause


def forbid_requeue(job_id: str) -> None:
    """Keep Slurm from starting the job again.

    From 24.05, Slurm requeues a job that once had a grace time whenever it ends, even with its work done.
    """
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
        if commands.field("Requeue", job) == "0":
            return False
        if commands.field("PreemptType", config) == "preempt/qos":
            mode = commands.field("PreemptMode", config)
            own = commands.command(
                "sacctmgr", "-nP", "show", "qos", commands.field("QOS", job), "format=PreemptMode", patience=5
            )
            mode = mode if own.strip() in ("", "cluster") else own
        else:
            mode = commands.field(
                "PreemptMode", commands.command("scontrol", "show", "partition", commands.field("Partition", job))
            )
    return "CANCEL" not in mode.upper()
