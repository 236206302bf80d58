"""Tells from a data file's modification time that nothing has written to it, so that it need not be read.

A file that is known to be right gets a time whose last digits come from its name. Any write sets another time. So does
a plain copy, so a file without its stamp is not yet wrong: its content has to be checked.
"""

import errno
import os
import time
from pathlib import Path
from typing import NamedTuple


class _Precision(NamedTuple):
    nanoseconds: int  # in the smallest unit of time that is used
    stamps: int  # how many different stamps there are

    @property
    def period(self) -> int:
        return self.nanoseconds * self.stamps

    def stamp_of(self, name: str) -> int:
        # Never zero, which is what a time that was cut to whole seconds would match.
        return (1 + int(name, 16) % (self.stamps - 1)) * self.nanoseconds


# The second is for file systems that keep only whole seconds, such as Lustre. It sets a time back by up to 3 hours.
_PRECISIONS = (_Precision(nanoseconds=1_000, stamps=1_000_000), _Precision(nanoseconds=1_000_000_000, stamps=10_000))
_TIMES_CANNOT_BE_SET = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


def is_stamped(path: Path, name: str) -> bool:
    """Return whether the file has the stamp of the data file with this name."""
    modified = path.stat().st_mtime_ns
    return any(modified % precision.period == precision.stamp_of(name) for precision in _PRECISIONS)


def stamp(path: Path, name: str) -> None:
    """Give the file a recent time that bears its stamp, if the file system allows that."""
    now = time.time_ns()
    for precision in _PRECISIONS:
        try:
            os.utime(path, ns=(now, now - (now - precision.stamp_of(name)) % precision.period))
        except OSError as error:
            if error.errno in _TIMES_CANNOT_BE_SET:
                return
            raise
        if is_stamped(path, name):
            return
