"""Writes data files, which are named by their content and shared by the runs of a root."""

import errno
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import xxhash

from notebook_slurm.payload.data import stamps
from notebook_slurm.store.folder import RunFolder, require_private, whole_file

LARGE = 1 << 20  # a buffer of this many bytes gets a file of its own
_SMALL_BYTES_IN_PAYLOAD = 4 << 20  # enough for a small model, whose run then needs no data files
_TOO_SMALL_TO_PACK = 256
_USUAL_PACK_BYTES = 8 << 20
_ALIGNMENT = 64
_FRESH_SECONDS = 6 * 3600  # purges count in days
_CANNOT_LINK = (errno.EPERM, errno.EXDEV, errno.EMLINK, errno.ENOTSUP, errno.ENOSYS)

Place = tuple[str, int, int]  # a file's name, an offset and a size; a plain tuple, since payloads hold it
Chunks = Callable[[], Iterable[memoryview | bytes]]


def name_of_large(chunks: Iterable[memoryview | bytes]) -> str:
    """Return the name of the file that holds one large buffer."""
    hashed = xxhash.xxh3_128()
    for chunk in chunks:
        hashed.update(chunk)
    return hashed.hexdigest()


def name_of_pack(digests: Iterable[bytes]) -> str:
    """Return the name of the file that holds the small buffers with these digests."""
    return xxhash.xxh3_128_hexdigest(b"".join(digests))


def links_folder(folder: RunFolder) -> Path:
    """Return where a run has hard links to its data files, which go with it if it is moved or copied."""
    return folder.path / "data"


def link_into(folder: RunFolder, paths: Iterable[Path]) -> None:
    """Give the run a hard link to each data file. Where there can be none, it relies on the root's files."""
    for path in paths:
        links_folder(folder).mkdir(exist_ok=True)
        try:
            os.link(path, links_folder(folder) / path.name)
        except OSError as error:
            if error.errno not in _CANNOT_LINK:
                raise


def share_links(source: RunFolder, target: RunFolder) -> None:
    """Give a run the links of another that has the same payload."""
    link_into(target, links_folder(source).glob("*"))


def _has_content(path: Path, chunks: Chunks) -> bool:
    with path.open("rb") as file:
        return name_of_large(iter(lambda: file.read(LARGE), b"")) == name_of_large(chunks())


def _reuse(path: Path, chunks: Chunks, size: int) -> bool:
    """Return whether the file is there with this content. If it is, make sure that a purge sees it as new."""
    try:
        found = path.stat()
    except FileNotFoundError:
        return False
    if found.st_size != size:
        return False
    is_stamped = stamps.is_stamped(path, path.name)
    if is_stamped and time.time() - found.st_mtime < _FRESH_SECONDS:
        return True
    if not is_stamped and not _has_content(path, chunks):
        return False
    stamps.stamp(path, path.name)
    return time.time() - path.stat().st_mtime < _FRESH_SECONDS


class BufferStore(Protocol):
    """Takes the buffers that are kept out of a pickle."""

    def add(self, memory: memoryview) -> bool:
        """Take a buffer and return True, or return False if it is better kept in the pickle."""

    def add_large(self, chunks: Chunks, size: int) -> None:
        """Take a large buffer that comes in chunks."""


@dataclass
class _Piece:
    """A small buffer in a pack."""

    index: int  # among all the payload's buffers
    memory: memoryview
    digest: bytes


class DataFiles:
    """The data files of one payload. A large buffer gets a file. Small ones, once there are many, share a pack."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._small_bytes = 0
        self._pack: list[_Piece] = []
        self._places: list[Place] = []
        self.written: list[Path] = []  # those that were not there already
        self.sizes: dict[str, int] = {}  # of all of them, by name

    @property
    def paths(self) -> list[Path]:
        return [self._directory / name for name in self.sizes]

    def _write(self, name: str, chunks: Chunks, size: int) -> None:
        path = self._directory / name
        if not self.sizes:
            self._directory.mkdir(mode=0o700, exist_ok=True)
            require_private(self._directory)
        if not _reuse(path, chunks, size):
            with whole_file(path) as part:
                with part.open("wb") as file:
                    file.writelines(chunks())
                part.chmod(0o400)
                stamps.stamp(part, name)
            self.written.append(path)
        self.sizes[name] = size

    def add_large(self, chunks: Chunks, size: int) -> None:
        """Take a large buffer. All of it is hashed each time, since nothing else shows that one element changed."""
        name = name_of_large(chunks())
        self._write(name, chunks, size)
        self._places.append((name, 0, size))

    def add(self, memory: memoryview) -> bool:
        """Take a buffer and return True, or return False if it is better kept in the payload."""
        if memory.nbytes >= LARGE:
            self.add_large(lambda: [memory], memory.nbytes)
            return True
        self._small_bytes += memory.nbytes
        if memory.nbytes < _TOO_SMALL_TO_PACK or self._small_bytes < _SMALL_BYTES_IN_PAYLOAD:
            return False
        piece = _Piece(len(self._places), memory, xxhash.xxh3_128_digest(memory))
        self._pack.append(piece)
        self._places.append(("", 0, 0))  # filled in when the pack is closed
        # Where a pack ends depends on its last piece alone, so one that is added or changed moves no other pack.
        if int.from_bytes(piece.digest[:4]) % _USUAL_PACK_BYTES < memory.nbytes:
            self._close_pack()
        return True

    def _close_pack(self) -> None:
        name = name_of_pack(piece.digest for piece in self._pack)
        chunks: list[memoryview | bytes] = []
        offset = 0
        for piece in self._pack:
            size = piece.memory.nbytes
            padding = -size % _ALIGNMENT
            self._places[piece.index] = (name, offset, size)
            chunks += [piece.memory, bytes(padding)]
            offset += size + padding
        self._write(name, lambda: chunks, offset)
        self._pack = []

    def places(self) -> list[Place]:
        """Write the last pack, and return where each buffer lies, in order."""
        if self._pack:
            self._close_pack()
        return self._places
