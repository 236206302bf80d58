"""Finds out from a job's logs how a run ended that has not said so itself."""

from dataclasses import replace

from notebook_slurm.backends import setup_lines
from notebook_slurm.backends.interface import Backend
from notebook_slurm.backends.slurm_tools import job_logs
from notebook_slurm.lifecycle.states import Cause
from notebook_slurm.lifecycle.status import JobView, Status, infer_end
from notebook_slurm.store import last_words
from notebook_slurm.store.history import StoredHistory

_FULL_DISK = (
    "the disk that holds its folder is full, so the job could not record how it ended. Free space and resume it"
)


def _why_it_died(history: StoredHistory, backend: Backend, log: str) -> str:
    why = last_words.find(job_logs.of_last_start(log), last_words.of_ranks(history), has_begun=True)
    return f"its job died: {why}" if why else f"its job was killed without a word; see {backend.log_file}"


def _why_it_never_began(history: StoredHistory, job: JobView | None, log: str) -> str:
    if not log.strip() and not history.submission.local:
        unseen = (
            f"the node cannot write to {history.folder.path.parent}. Set root to a folder that the nodes share,"
            " or resume the run if the storage was only down for a while"
        )
        return unseen if job else f"its job was cancelled before it started, or {unseen}"
    printed = job_logs.of_last_start(log)
    if failure := setup_lines.find_failure(printed):
        line, before = failure
        why = f"the setup line `{line}` failed"
        if complaint := last_words.find(before, [], has_begun=False):
            why += f": {complaint}"
    else:
        why = last_words.find(printed, last_words.of_ranks(history), has_begun=False) or "its log does not say why"
    return f"the job ended before the work began: {why}"


def find(history: StoredHistory, backend: Backend, job: JobView | None) -> Status | None:
    """Return how the run ended, or None while the job's own word may still arrive. `job` has ended, or is gone."""
    log = backend.read_log()
    status = infer_end(history, job, job_logs.cause_of_end(log), backend.may_report_late(history, job))
    if status is None or status.reason:
        return status
    if history.folder.is_on_full_disk:
        return replace(status, reason=_FULL_DISK, traceback=log)
    if status.cause is Cause.JOB_DIED:
        return replace(status, reason=_why_it_died(history, backend, log), traceback=log)
    printed = last_words.tail(history.folder.log(0))[-4096:]
    return replace(status, reason=_why_it_never_began(history, job, log), traceback=log + printed)
