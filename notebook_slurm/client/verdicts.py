"""What to conclude when a job is over and has not said how its run ended."""

import time

from notebook_slurm.cluster import slurm
from notebook_slurm.store.history import History
from notebook_slurm.store.lines import Follower, last_write
from notebook_slurm.store.states import OUT_OF_MEMORY, JobView, Status

LATE_SECONDS = 75  # NFS may show a file's last lines a minute late
_HANDOVER_SECONDS = 5
_PAUSES = {
    "TIMEOUT": "time limit",
    "DEADLINE": "deadline",
    "PREEMPTED": "preempted",
    "NODE_FAIL": "node failure",
    "BOOT_FAIL": "node failure",
}


def _interrupted(history: History, cause: str) -> Status:
    if cause != "cancelled" and history.spec.kind == "session":
        return Status("stopped", cause)
    if cause == "cancelled":
        return Status("cancelled", "by scancel")
    if history.can_save or cause == "SIGTERM":
        return Status("paused", f"{cause}, and it was not requeued; resume it to go on")
    return Status("failed", f"{cause}, with no way to save")


def conclude(history: History, job: JobView | None) -> Status | None:
    """`job` has ended, or is None if it is gone. Returns None while the job's own word may still arrive."""
    folder, submission, attempt = history.folder, history.submission, history.attempt
    log_file = submission.job_log(folder)
    log = Follower(log_file).read(at_most=1 << 14).decode(errors="replace")
    state = job.state if job else ""
    if submission.session and not (attempt and attempt.ended):
        # A session hands its runs on before it ends, so this is one that it could not.
        if not submission.local and job and job.end and time.time() - job.end < _HANDOVER_SECONDS:
            return None
        return Status("paused", "its session ended before it could go on; resume it")
    if state == "CANCELLED":
        return _interrupted(history, "cancelled")
    if state in _PAUSES:
        return _interrupted(history, _PAUSES[state])
    if state == "OUT_OF_MEMORY":
        return Status("failed", OUT_OF_MEMORY)
    ended = attempt.ended if attempt else None
    if ended and ended["outcome"] == "terminated":
        return _interrupted(history, slurm.cause_in_log(log) or ended["cause"])
    if not submission.local and state != "FAILED":
        over_since = last_write(folder.requests, folder.events, folder.metrics, log_file, folder.log(0))
        if time.time() - max(over_since, (job and job.end) or 0) < LATE_SECONDS:
            return None
    if job is None and (cause := slurm.cause_in_log(log)):
        return _interrupted(history, cause)
    if ended:
        return Status("paused", "its job left the queue while it waited to continue; resume it to go on")
    if attempt:
        return Status("failed", f"its job was killed without a word; see {log_file}", log)
    if log.strip() or submission.local:
        early = Follower(folder.log(0)).read(at_most=1 << 12).decode(errors="replace")
        said = (log + early).strip().splitlines() or [""]
        own = [line for line in said if not line.startswith(("srun:", slurm.JOB_STARTS))]
        last_line = (own or said)[-1].replace(slurm.JOB_STARTS, "a setup line failed without a word, on")
        return Status("failed", f"the job ended before the work began: {last_line}", log + early)
    unseen = f"the node cannot write to {folder.path.parent}. Set root to a folder that the nodes share"
    return Status("failed", unseen if job else f"its job was cancelled before it started, or {unseen}")
