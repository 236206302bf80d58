"""Append-only files, written and followed in the ways that NFS keeps coherent."""

import json
import os
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from notebook_slurm.store.files import locks
from notebook_slurm.store.files.fresh import refresh_size

Record = dict[str, Any]


_PORTION = 1 << 20


def lock_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.lock")


def append(path: Path, *records: Record, lock: bool = False) -> None:
    """Add JSON lines. Closing the file is what shows them to other hosts."""
    data = "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records).encode()
    held = locks.held_briefly(lock_of(path)) if lock else nullcontext()
    with held, path.open("a+b") as file:
        refresh_size(file.fileno())
        size = file.seek(0, os.SEEK_END)
        # A writer that was killed or ran out of space may have left half a line.
        torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(b"\n" * torn + data)


def is_empty(path: Path) -> bool:
    return not Follower(path).read(portion=1)


def last_write(*paths: Path) -> float:
    return max((path.stat().st_mtime for path in paths if path.exists()), default=0)


class Follower:
    """Reads what was added to a file since the last call."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self.has_skipped = False  # in the last read

    def read(self, at_most: int | None = None, portion: int = -1) -> bytes:
        """Return the new bytes, or `at_most` of their end, or their first `portion`.

        The file is opened again by name, which is when NFS looks for changes. A failed read raises, and skips nothing.
        """
        try:
            with open(self.path, "rb", buffering=0) as file:
                refresh_size(file.fileno())
                start = 0 if at_most is None else os.fstat(file.fileno()).st_size - at_most
                self.offset, self.has_skipped = max(self.offset, start), start > self.offset
                file.seek(self.offset)
                data = file.read(portion)
        except FileNotFoundError:
            return b""
        self.offset += len(data)
        return data if at_most is None else data[-at_most:]

    def records(self, at_most: int | None = None) -> list[Record]:
        """Return the new whole JSON lines. Torn ones are passed over."""
        return self._parse(self.read(at_most))

    def each_record(self) -> Iterator[Record]:
        """Yield the new records of a file that may be too large to hold in memory."""
        portion = _PORTION
        while True:
            before, data = self.offset, self.read(portion=portion)
            yield from self._parse(data)
            if len(data) < portion:
                return
            portion *= 2 if self.offset == before else 1

    def _parse(self, data: bytes) -> list[Record]:
        if not data:
            return []
        whole, _, unfinished = data.rpartition(b"\n")
        self.offset -= len(unfinished)
        text = whole.decode(errors="replace")
        try:
            parsed = json.loads("[" + text.replace("\n", ",") + "]")  # twice as fast as line by line
        except ValueError:
            parsed = []
            for line in text.split("\n"):
                with suppress(ValueError):  # a writer was killed, or ran out of space, in this line
                    parsed.append(json.loads(line))
        return [record for record in parsed if isinstance(record, dict)]
