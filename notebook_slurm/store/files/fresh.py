"""Reads past a network file system's cache, which may give a file's size as it was a minute ago."""

import ctypes
import os
from pathlib import Path

_libc = ctypes.CDLL(None)
# Called by its number, because the C library of older systems such as CentOS 7 has no function for it.
_STATX = {"x86_64": 332, "ppc64le": 383, "s390x": 379}.get(os.uname().machine, 291)
_AT_EMPTY_PATH, _AT_STATX_FORCE_SYNC, _STATX_SIZE = 0x1000, 0x2000, 0x200


def refresh_size(descriptor: int) -> None:
    """Have the server asked for an open file's size, since reads stop at the size that this host believes in."""
    flags = _AT_EMPTY_PATH | _AT_STATX_FORCE_SYNC
    _libc.syscall(_STATX, descriptor, b"", flags, _STATX_SIZE, ctypes.create_string_buffer(256))


def size_of(path: Path) -> int:
    """Return the size of a file that another host may have just written."""
    with path.open("rb", buffering=0) as file:
        refresh_size(file.fileno())
        return os.fstat(file.fileno()).st_size


def read_fresh(path: Path) -> bytes:
    """Return all of a file that another host may have just written."""
    with path.open("rb", buffering=0) as file:
        refresh_size(file.fileno())
        return file.read()
