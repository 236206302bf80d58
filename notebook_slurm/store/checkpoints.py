"""The files of a run's checkpoints."""

import errno
import shutil
import zipfile
from collections.abc import Iterable
from pathlib import Path

from notebook_slurm.lifecycle.events import Checkpoint
from notebook_slurm.store.files.fresh import size_of
from notebook_slurm.store.files.patience import storage_error_behind
from notebook_slurm.store.folder import RunFolder


def sizes(path: Path) -> dict[str, int]:
    """Return the files of a checkpoint with their sizes. A sharded strategy writes one as a folder."""
    files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
    return {str(file.relative_to(path.parent)): file.stat().st_size for file in files}


def location(folder: RunFolder, checkpoint: Checkpoint) -> Path:
    return folder.checkpoints / checkpoint.name


def _damage_in_archive(path: Path) -> str | None:
    """Return what is wrong with the file, or None. torch.load does not test the checksums that torch.save writes."""
    try:
        with zipfile.ZipFile(path) as archive:
            is_wrong = any(entry.CRC for entry in archive.infolist()) and archive.testzip()
    except (OSError, zipfile.BadZipFile, ValueError, EOFError, NotImplementedError) as error:
        fault = storage_error_behind(error)
        if fault and fault.errno != errno.EINVAL:  # which is a damaged offset, and no fault of the storage
            raise fault from None
        return str(error)
    return "its checksum is wrong" if is_wrong else None


def damage(folder: RunFolder, checkpoint: Checkpoint) -> str | None:
    """Return what is wrong with a checkpoint's contents. If they cannot be read nothing is known, and that raises."""
    for name, size in checkpoint.files.items():
        path = folder.checkpoints / name
        if size_of(path) != size:
            return "its size has changed"
        # A shard is many archives end to end, so only its size can be checked.
        if "/" not in name and (found := _damage_in_archive(path)):
            return found
    return None


def delete(folder: RunFolder, names: Iterable[str]) -> None:
    for name in {Path(name).parts[0] for name in names}:
        path = folder.checkpoints / name
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def delete_unfinished(folder: RunFolder) -> None:
    for part in folder.checkpoints.glob(".*.part"):
        part.unlink(missing_ok=True)
