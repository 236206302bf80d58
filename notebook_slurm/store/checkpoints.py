"""Which checkpoints are whole, and which are no longer needed."""

import shutil
import zipfile
from collections.abc import Iterable
from pathlib import Path

from notebook_slurm.store.folder import RunFolder
from notebook_slurm.store.history import Checkpoint

KEPT = 2


def sizes(path: Path) -> dict[str, int]:
    """The files of a checkpoint, which a sharded strategy writes as a folder."""
    files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
    return {str(file.relative_to(path.parent)): file.stat().st_size for file in files}


def location(folder: RunFolder, checkpoint: Checkpoint) -> Path:
    return folder.checkpoints / checkpoint.name


def damage(folder: RunFolder, checkpoint: Checkpoint) -> str | None:
    """What is wrong with a checkpoint. torch.load does not test the checksums that torch.save writes."""
    for name, size in checkpoint.files.items():
        path = folder.checkpoints / name
        try:
            if path.stat().st_size != size:
                return "its size has changed"
            # A shard is many archives end to end, so only its size can be checked.
            if "/" not in name:
                with zipfile.ZipFile(path) as archive:
                    if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
                        return "its checksum is wrong"
        except (OSError, zipfile.BadZipFile, ValueError, NotImplementedError) as error:
            return str(error)
    return None


def surplus(checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
    """All but the last two that can be resumed and those that are to be kept."""
    everything = list(checkpoints)
    newest = [checkpoint for checkpoint in everything if checkpoint.resumable][-KEPT:]
    replaced = {name for checkpoint in everything for name in checkpoint.replaces}
    return [each for each in everything if each.name in replaced or not (each.keep or each in newest)]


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
