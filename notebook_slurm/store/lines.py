"""Append-only files, written and followed in the ways that NFS keeps coherent."""

import ctypes
import fcntl
import json
import os
from pathlib import Path
from typing import Any

Record = dict[str, Any]


_libc = ctypes.CDLL(None)
_AT_EMPTY_PATH, _AT_STATX_FORCE_SYNC, _STATX_SIZE = 0x1000, 0x2000, 0x200


def _ask_the_server(descriptor: int) -> None:
    """A network file system may cache a file's size for a minute, and reads stop at that size."""
    _libc.statx(descriptor, b"", _AT_EMPTY_PATH | _AT_STATX_FORCE_SYNC, _STATX_SIZE, ctypes.create_string_buffer(256))


def append(path: Path, *records: Record, lock: bool = False) -> None:
    """Add JSON lines. Closing the file is what shows them to other hosts."""
    data = "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records).encode()
    with path.open("a+b") as file:
        if lock:
            fcntl.flock(file, fcntl.LOCK_EX)
        _ask_the_server(file.fileno())
        size = file.seek(0, os.SEEK_END)
        # A writer that was killed or ran out of space may have left half a line.
        torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(b"\n" * torn + data)


class Follower:
    """Reads what was added to a file since the last call."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0

    def read(self, at_most: int | None = None) -> bytes:
        """The new bytes, or only their end. Reopens by name, which is when NFS looks for changes."""
        try:
            with self.path.open("rb", buffering=0) as file:
                _ask_the_server(file.fileno())
                if at_most is not None:
                    self.offset = max(self.offset, os.fstat(file.fileno()).st_size - at_most)
                file.seek(self.offset)
                data = file.readall()
        except FileNotFoundError:
            return b""
        self.offset += len(data)
        return data if at_most is None else data[-at_most:]

    def records(self) -> list[Record]:
        """The new whole JSON lines; torn ones are passed over."""
        whole, _, unfinished = self.read().rpartition(b"\n")
        self.offset -= len(unfinished)
        records = []
        for line in whole.splitlines():
            try:
                records.append(json.loads(line))
            except ValueError:
                continue
        return records
