"""Keeps `print` from raising in the user's code while the disk that holds the log is full or away."""

import io
import os
import sys
from typing import Any

_LONGEST_BACKLOG = 1 << 20
_GAP = b"\n[nbslurm] some output was lost here, because the log could not be written\n"


class _PatientFile(io.FileIO):
    """What cannot be written now goes out with the next write that succeeds."""

    _backlog = b""

    def write(self, data: Any) -> int:
        added = bytes(data)
        pending, self._backlog = self._backlog + added, b""
        try:
            while pending:
                pending = pending[os.write(self.fileno(), pending) :]
        except OSError:
            self._backlog = pending if len(pending) <= _LONGEST_BACKLOG else _GAP + pending[-_LONGEST_BACKLOG // 2 :]
        return len(added)

    def flush(self) -> None:
        if self._backlog:
            self.write(b"")


def make_patient() -> None:
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        before, file = getattr(sys, name), _PatientFile(descriptor, "w", closefd=False)
        file.name = f"<{name}>"
        stream = io.TextIOWrapper(file, before.encoding, before.errors, write_through=True)
        stream.mode = "w"  # type: ignore[misc]
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
