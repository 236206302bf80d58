"""What to conclude when a job is over and has not said how its run ended."""

import time

from notebook_slurm.backends import setup_lines
from notebook_slurm.backends.slurm import commands
from notebook_slurm.store import last_words
from notebook_slurm.store.history import History
from notebook_slurm.store.lines import last_write
from notebook_slurm.store.states import OUT_OF_MEMORY, JobView, Status, after_interruption

LATE_SECONDS = 75  # NFS may show a file's last lines a minute late
_HANDOVER_SECONDS = 5
_PAUSES = {
    "TIMEOUT": "time limit",
    "DEADLINE": "deadline",
    "PREEMPTED": "preempted",
    "NODE_FAIL": "node failure",
    "BOOT_FAIL": "node failure",
}


def _why_it_never_began(history: History, job_log: str) -> str:
    printed = commands.of_last_start(job_log)
    if failure := setup_lines.find_failure(printed):
        line, before = failure
        why = last_words.find(before, [], has_begun=False)
        return f"the setup line `{line}` failed" + (f": {why}" if why else "")
    return last_words.find(printed, last_words.of_ranks(history), has_begun=False) or "its log does not say why"


def conclude(history: History, job: JobView | None) -> Status | None:
    """`job` has ended, or is None if it is gone. Returns None while the job's own word may still arrive."""
    folder, submission, attempt = history.folder, history.submission, history.attempt
    log_file = submission.job_log(folder)
    log = last_words.tail(log_file)
    state = job.state if job else ""
    if submission.session and not (attempt and attempt.ended):
        # A session hands its runs on before it ends, so this is one that it could not.
        if not submission.local and job and job.end and time.time() - job.end < _HANDOVER_SECONDS:
            return None
        return Status("paused", "its session ended before it could go on; resume it")
    if state == "CANCELLED":
        return after_interruption(history, "cancelled")
    if state in _PAUSES:
        return after_interruption(history, _PAUSES[state])
    if state == "OUT_OF_MEMORY":
        return Status("failed", OUT_OF_MEMORY)
    ended = attempt.ended if attempt else None
    if ended and ended["outcome"] == "terminated":
        return after_interruption(history, commands.cause_in_log(log) or ended["cause"])
    if not submission.local and state != "FAILED":
        over_since = last_write(folder.requests, folder.events, folder.metrics, log_file, folder.log(0))
        if time.time() - max(over_since, (job and job.end) or 0) < LATE_SECONDS:
            return None
    if job is None and (cause := commands.cause_in_log(log)):
        return after_interruption(history, cause)
    if ended:
        return Status("paused", "its job left the queue while it waited to continue; resume it to go on")
    if attempt:
        why = last_words.find(commands.of_last_start(log), last_words.of_ranks(history), has_begun=True)
        return Status(
            "failed", f"its job died: {why}" if why else f"its job was killed without a word; see {log_file}", log
        )
    if log.strip() or submission.local:
        reason = f"the job ended before the work began: {_why_it_never_began(history, log)}"
        return Status("failed", reason, log + last_words.tail(folder.log(0))[-4096:])
    unseen = f"the node cannot write to {folder.path.parent}. Set root to a folder that the nodes share"
    return Status("failed", unseen if job else f"its job was cancelled before it started, or {unseen}")
