"""Sends a task's output to its log, and keeps `print` from raising while the disk that holds it is full or away."""

import io
import os
import sys
from pathlib import Path
from typing import Any

from notebook_slurm.store.files.patience import FULL_DISK, SERVER_FAULTS

_LONGEST_BACKLOG = 1 << 20
_GAP = b"\n[nbslurm] some output was lost here, because the log could not be written\n"


class _PatientFile(io.FileIO):
    """What cannot be written now goes out with the next write that succeeds."""

    def __init__(self, descriptor: int, log: Path) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self.backlog = b""
        self._log = log
        self._may_be_stale = False
        self._last_error: int | None = None

    @property
    def waits_for_storage(self) -> bool:
        """The work may also have closed the descriptor, or made it a pipe, and no waiting mends that."""
        return bool(self.backlog) and self._last_error in SERVER_FAULTS | FULL_DISK

    def write(self, data: Any) -> int:
        added = bytes(data)
        pending, self.backlog = self.backlog + added, b""
        try:
            if self._may_be_stale:  # a file that was open when its server failed may never work again
                _open_as(self._log, self.fileno())
                self._may_be_stale = False
            while pending:
                pending = pending[os.write(self.fileno(), pending) :]
        except OSError as error:
            self._last_error = error.errno
            self._may_be_stale |= error.errno in SERVER_FAULTS
            self.backlog = pending if len(pending) <= _LONGEST_BACKLOG else _GAP + pending[-_LONGEST_BACKLOG // 2 :]
        return len(added)

    def flush(self) -> None:
        if self.backlog:
            self.write(b"")


_files: list[_PatientFile] = []


def _open_as(log: Path, *descriptors: int) -> None:
    with log.open("ab") as file:
        for descriptor in descriptors:
            os.dup2(file.fileno(), descriptor)


def write_output_to(log: Path) -> None:
    """Output goes straight to the file, because after SIGTERM srun is gone, and with it what passes through it."""
    log.parent.mkdir(exist_ok=True)
    _open_as(log, 1, 2)
    _files[:] = _PatientFile(1, log), _PatientFile(2, log)
    for name, file in zip(("stdout", "stderr"), _files, strict=True):
        before = getattr(sys, name)
        file.name = f"<{name}>"
        stream = io.TextIOWrapper(file, before.encoding, before.errors, write_through=True)
        stream.mode = "w"  # type: ignore[misc]
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def flush() -> bool:
    """Write the output that is waiting, and return whether the disk took it."""
    still_open = [file for file in _files if not file.closed]
    for file in still_open:
        file.flush()
    return not any(file.waits_for_storage for file in still_open)


def _leave_backlog_to_parent() -> None:
    for file in _files:
        file.backlog = b""


os.register_at_fork(after_in_child=_leave_backlog_to_parent)
