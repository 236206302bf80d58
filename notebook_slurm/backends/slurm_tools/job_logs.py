"""What Slurm writes into a job's own log, which outlives its memory of the job."""

import re

from notebook_slurm.lifecycle.states import Cause

JOB_STARTS = "notebook-slurm: job starts on"
_CAUSES = {
    "TIME LIMIT": Cause.TIME_LIMIT,
    "PREEMPTION": Cause.PREEMPTED,
    "JOB REQUEUE": Cause.REQUEUED_FROM_OUTSIDE,
    "NODE FAILURE": Cause.NODE_FAILURE,
}


def of_last_start(log: str) -> str:
    """Return what follows the line with which the job last began. A requeued job goes on in the same log."""
    _, began, rest = log.rpartition(JOB_STARTS)
    return rest.partition("\n")[2] if began else rest


def lost_a_node(log: str) -> bool:
    return bool(re.search(r"srun: error: .*(missing step on node|Node failure on)", of_last_start(log)))


def lost_first_task(log: str) -> bool:
    return bool(re.search(r"srun: error: \S+: tasks? 0\b", of_last_start(log)))


def cause_of_end(log: str) -> Cause | None:
    """Return why Slurm last ended the job, if it did."""
    notices = re.findall(r"\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT (.*?)\*\*\*", of_last_start(log))
    if not notices:
        return None
    return next((cause for words, cause in _CAUSES.items() if words in notices[-1].upper()), Cause.CANCELLED)
