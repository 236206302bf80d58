"""Files named by their content, which the runs of a root share and jobs map copy-on-write."""

import mmap
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import xxhash

from notebook_slurm.store.folder import require_private, whole_file

LARGE = 1 << 20
_IN_PAYLOAD = 4 << 20  # of small buffers, such as a small model's
_TINY = 256
_PACK = 8 << 20
_ALIGNMENT = 64
Place = tuple[str, int, int]  # a file, an offset and a size
Chunks = Callable[[], Iterable[memoryview | bytes]]


def map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    # Random reads of a map are slow on NFS and Lustre, so it is read ahead when it fits.
    if len(mapped) < os.sysconf("SC_AVPHYS_PAGES") * mmap.PAGESIZE // 2:
        mapped.madvise(mmap.MADV_WILLNEED)
    return mapped


@dataclass
class _Piece:
    place: int
    memory: memoryview
    digest: bytes


class DataFiles:
    """A large buffer gets a file. Small ones, once there are many, are packed together."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._small_bytes = 0
        self._pack: list[_Piece] = []
        self._places: list[Place] = []
        self.written: list[Path] = []
        self.sizes: dict[str, int] = {}

    def _write(self, name: str, chunks: Chunks, size: int) -> None:
        path = self._directory / name
        if not self.sizes:
            self._directory.mkdir(mode=0o700, exist_ok=True)
            require_private(self._directory)
        if not path.exists() or path.stat().st_size != size:
            with whole_file(path) as part, part.open("wb") as file:
                file.writelines(chunks())
                part.chmod(0o400)  # later runs take it by its name, unread
            self.written.append(path)
        self.sizes[name] = size

    def add_large(self, chunks: Chunks, size: int) -> None:
        """All of it is hashed each time, since nothing else can tell that one element has changed."""
        hashed = xxhash.xxh3_128()
        for chunk in chunks():
            hashed.update(chunk)
        self._write(name := hashed.hexdigest(), chunks, size)
        self._places.append((name, 0, size))

    def add(self, memory: memoryview) -> bool:
        """False if it is better kept in the payload."""
        if memory.nbytes >= LARGE:
            self.add_large(lambda: [memory], memory.nbytes)
            return True
        self._small_bytes += memory.nbytes
        if memory.nbytes < _TINY or self._small_bytes < _IN_PAYLOAD:
            return False
        self._pack.append(piece := _Piece(len(self._places), memory, xxhash.xxh3_128_digest(memory)))
        self._places.append(("", 0, 0))
        # Where a pack ends depends on its last piece alone, so one that is added or changed moves no other pack.
        if int.from_bytes(piece.digest[:4]) % _PACK < memory.nbytes:
            self._close_pack()
        return True

    def _close_pack(self) -> None:
        name, offset = xxhash.xxh3_128_hexdigest(b"".join(piece.digest for piece in self._pack)), 0
        chunks: list[memoryview | bytes] = []
        for piece in self._pack:
            self._places[piece.place] = (name, offset, size := piece.memory.nbytes)
            chunks += [piece.memory, bytes(-size % _ALIGNMENT)]
            offset += size + -size % _ALIGNMENT
        self._write(name, lambda: chunks, offset)
        self._pack = []

    def places(self) -> list[Place]:
        """Of the buffers, in order."""
        if self._pack:
            self._close_pack()
        return self._places
