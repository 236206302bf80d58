"""Chooses the backend of a submission. A new backend is added here."""

from notebook_slurm.backends.interface import Backend
from notebook_slurm.backends.local import LocalBackend
from notebook_slurm.backends.session import SessionBackend
from notebook_slurm.backends.slurm.backend import SlurmBackend
from notebook_slurm.lifecycle.events import Submission
from notebook_slurm.store.history import StoredHistory


def backend_of(history: StoredHistory, submission: Submission | None = None) -> Backend:
    """Return the backend of one of the run's submissions, by default its current one."""
    submission = submission or history.submission
    if submission.session:
        return SessionBackend(history.folder, submission)
    if submission.local:
        return LocalBackend(history.folder, submission)
    return SlurmBackend(history.folder, submission)
