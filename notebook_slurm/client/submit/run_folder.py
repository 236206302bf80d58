"""Makes a new run's folder, and takes it away again if the submission fails."""

import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from notebook_slurm.backends.slurm_tools.commands import Queues
from notebook_slurm.backends.table import backend_of
from notebook_slurm.errors import NotebookSlurmError, UsageError
from notebook_slurm.lifecycle.controls import end_by_user
from notebook_slurm.lifecycle.states import Action
from notebook_slurm.payload.data import files_in_use
from notebook_slurm.payload.data.files import DataFiles
from notebook_slurm.store.files.patience import FULL_DISK
from notebook_slurm.store.folder import RunFolder
from notebook_slurm.store.history import StoredHistory

# One at a time: each takes the random streams in turn, and may remove data files if it fails.
_submitting = threading.Lock()


def _cannot_write(folder: RunFolder, error: OSError) -> UsageError:
    is_full = error.errno in FULL_DISK
    way_out = "Free space with `nbslurm clean`, or set root" if is_full else "Set root"
    where = error.filename or folder.path.parent
    return UsageError(f"Cannot write {where}: {error.strerror}. {way_out} to another folder.")


def _cancel_those_with_jobs(folders: Sequence[RunFolder]) -> bool:
    """Return whether any has been given a job, as when Ctrl-C comes just after sbatch."""
    queues, has_jobs = Queues(), False
    for folder in filter(lambda folder: folder.spec_file.exists(), folders):
        history = StoredHistory(folder)
        if history.submissions and not history.declared_end:
            has_jobs = True
            # If either fails, the run is listed with its job, and can be cancelled like any other.
            with suppress(NotebookSlurmError, OSError):
                folder.add_request(end_by_user(history, Action.CANCEL))
                backend_of(history).remove_job(queues)
    return has_jobs


def _remove_data(folder: RunFolder, written: list[Path]) -> None:
    """Remove new data files, unless another process has come to use them. `nbslurm clean` takes what is left."""
    with suppress(OSError), files_in_use.removing([folder.path.parent]) as may_remove:
        used = files_in_use.names_in(files_in_use.folders_in(folder.path.parent))
        for path in written:
            if may_remove and path.name not in used:
                path.unlink()


@contextmanager
def building(folder: RunFolder, others: Sequence[RunFolder] = ()) -> Iterator[DataFiles]:
    """Create the folder. If the block fails, remove it and the `others` that the block makes, or cancel their jobs."""
    data = DataFiles(folder.data)
    new_parents = [path for path in (folder.data, *folder.path.parents) if not path.exists()]
    with _submitting:
        try:
            with files_in_use.adding(folder.path.parent):
                folder.create()
                yield data
        except BaseException as error:
            if not _cancel_those_with_jobs([folder, *others]):
                for each in (folder, *others):
                    shutil.rmtree(each.path, ignore_errors=True)
                if data.written:
                    _remove_data(folder, data.written)
                for path in new_parents:
                    with suppress(OSError):  # something else has been put there meanwhile
                        path.rmdir()
            if isinstance(error, OSError):
                raise _cannot_write(folder, error) from None
            raise
