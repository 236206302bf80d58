"""The runs that wait in a session's queue."""

from pathlib import Path

from notebook_slurm.backends import jobs
from notebook_slurm.errors import NotebookSlurmError, SlurmError, UsageError
from notebook_slurm.lifecycle.controls import Replacement
from notebook_slurm.lifecycle.events import DeclaredEnd, Note
from notebook_slurm.lifecycle.starting import is_wanted
from notebook_slurm.lifecycle.states import Cause, State
from notebook_slurm.store.files.patience import storage_error_behind
from notebook_slurm.store.folder import RunFolder
from notebook_slurm.store.history import StoredHistory


def still_waiting(path: str, submission: int) -> StoredHistory | None:
    """Return the run, unless it has ended, has gone elsewhere or was deleted. Raises OSError if that is not known."""
    folder = RunFolder(Path(path))
    try:
        history = StoredHistory(folder)
    except UsageError as error:
        if (fault := storage_error_behind(error)) and not folder.is_deleted:
            raise fault from None
        return None
    return history if history.submissions and is_wanted(history, submission) else None


def hand_over(path: str, submission: int, may_try_again: bool = False) -> bool:
    """Give a run of a session that is ending a job of its own. Return False if it is worth trying again."""
    if (history := still_waiting(path, submission)) is None:
        return True
    try:
        successor = jobs.submit(history, history.submission.options, Replacement.of(history, is_resume=False))
    except NotebookSlurmError as error:
        if may_try_again and isinstance(error, SlurmError) and error.is_temporary:
            return False
        reason = f"its session ended and no job could be submitted, so resume it. {error}"
        history.folder.add_request(DeclaredEnd(submission, State.PAUSED, reason, False, cause=Cause.SESSION_ENDED))
        return True
    if successor:
        history.folder.add_request(Note(f"its session ended, so it continues as job {successor.job_id}"))
    return True
