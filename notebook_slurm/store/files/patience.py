"""Waits out a fault of the storage, such as a file server that restarts or a disk that is full for a while."""

import errno
import time
from collections.abc import Callable, Container
from pathlib import Path
from typing import TypeVar

PATIENCE_SECONDS = 330  # a fault of five minutes, and time to notice that it is over
# These come from the storage itself, whichever file was asked for.
SERVER_FAULTS = frozenset({errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.ESHUTDOWN})
FULL_DISK = frozenset({errno.ENOSPC, errno.EDQUOT})
_LONGEST_PAUSE_SECONDS = 2

Result = TypeVar("Result")


def storage_error_behind(error: BaseException | None) -> OSError | None:
    """Return the OSError that led to an error. torch and zipfile, for example, raise errors of their own for one."""
    while error is not None and not isinstance(error, OSError):
        error = error.__context__
    return error


def patiently(
    action: Callable[[], Result],
    *,
    seconds: float | None = None,
    only: Container[int | None] | None = None,
    on_first_failure: Callable[[OSError], object] = lambda _: None,
    should_give_up: Callable[[], bool] = lambda: False,
) -> Result:
    """Call `action` again for as long as an OSError makes it fail, and return its value.

    With `only`, just the errors with those numbers are waited out. The last error is raised after `seconds`, by default
    PATIENCE_SECONDS, or once `should_give_up` returns True.
    """
    give_up_at, pause, has_failed = time.monotonic() + (PATIENCE_SECONDS if seconds is None else seconds), 0.1, False
    while True:
        try:
            return action()
        except Exception as error:
            fault = storage_error_behind(error)
            is_worth_waiting = fault is not None and (only is None or fault.errno in only)
            if fault is None or not is_worth_waiting or time.monotonic() >= give_up_at or should_give_up():
                raise
        if not has_failed:
            has_failed = True
            on_first_failure(fault)
        time.sleep(pause)
        pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)


def retried(action: Callable[[], Result]) -> Result:
    """Call `action` until the storage answers. That a file is missing is an answer, and is raised at once."""
    return patiently(action, only=errno.errorcode.keys() - {errno.ENOENT})


def is_missing(path: Path) -> bool:
    """Return whether the storage says that there is no such file. `Path.exists` also says so for other errors."""
    try:
        retried(path.stat)
    except FileNotFoundError:
        return True
    return False
