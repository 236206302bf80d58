"""`metrics.columns`, which has the journal's values in long columns, however few of them each line had.

It is a row of blocks, each of which stands for the next megabyte or so of the journal. A block is a header and then
the `Block` in MessagePack. Whatever follows a torn or damaged block is read from the journal instead.
"""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from notebook_slurm.store.files.fresh import refresh_size
from notebook_slurm.store.metrics.tables import Block

_HEADER = struct.Struct("<4Q")
_LARGEST_BLOCK = 1 << 25  # far more than a real one has, so that a damaged header cannot ask for much memory


class _Header(NamedTuple):
    start: int  # the offsets in the journal of the part that the block stands for
    end: int
    size: int  # of what follows the header
    checksum: int


def beside(journal: Path) -> Path:
    return journal.with_suffix(".columns")


def _headers(file: BinaryIO) -> Iterator[tuple[_Header, int]]:
    """Yield each whole block's header with the position of its body, for as long as each continues the one before."""
    refresh_size(file.fileno())
    size, position, covered = os.fstat(file.fileno()).st_size, 0, 0
    while len(data := os.pread(file.fileno(), _HEADER.size, position)) == _HEADER.size:
        header, body = _Header(*_HEADER.unpack(data)), position + _HEADER.size
        if not (covered == header.start < header.end and header.size <= min(size - body, _LARGEST_BLOCK)):
            return
        yield header, body
        position, covered = body + header.size, header.end


def _read_body(file: BinaryIO, header: _Header, position: int) -> bytes | None:
    body = os.pread(file.fileno(), header.size, position)
    return body if xxh3_64_intdigest(body, header.end) == header.checksum else None


def read_blocks(journal: Path, start: int) -> Iterator[Block]:
    """Yield the blocks that end past the journal's offset `start`. The first may begin before it."""
    try:
        with beside(journal).open("rb", buffering=0) as file:
            for header, position in _headers(file):
                if header.end > start:
                    if (body := _read_body(file, header, position)) is None:
                        return
                    yield msgspec.msgpack.decode(body, type=Block)
    except (OSError, msgspec.MsgspecError):  # the journal has the same values, and the caller reads on there
        return


class ColumnsWriter:
    """Adds blocks to the file, after those that earlier attempts have left."""

    def __init__(self, journal: Path) -> None:
        self._path = beside(journal)
        self._size = 0  # of the whole blocks
        self.end = 0  # the offset in the journal up to which they reach
        with self._path.open("a+b", buffering=0) as file:
            headers = list(_headers(file))
            # A node that was lost may have left the last blocks at their full size but without their contents.
            while headers and _read_body(file, *headers[-1]) is None:
                headers.pop()
        if headers:
            last, position = headers[-1]
            self._size, self.end = position + last.size, last.end

    def add(self, block: Block) -> None:
        """Write the block that begins at `self.end`, in place of whatever a failed write has left."""
        body = msgspec.msgpack.encode(block)
        with self._path.open("r+b") as file:
            file.seek(self._size)
            file.write(_HEADER.pack(self.end, block.end, len(body), xxh3_64_intdigest(body, block.end)))
            file.write(body)
            file.truncate()
        self._size, self.end = self._size + _HEADER.size + len(body), block.end
