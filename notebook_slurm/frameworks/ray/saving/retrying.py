"""Waits out a fault of the shared file system, so that a failed read is never taken for a missing file."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

PATIENCE_SECONDS = 330  # a little more than the five minutes that a fault may last
_LONGEST_PAUSE_SECONDS = 5

Value = TypeVar("Value")


def retried(use_files: Callable[[], Value]) -> Value:
    """Call a function until the file system answers. That a file is missing is an answer, and is raised at once."""
    give_up, pause = time.monotonic() + PATIENCE_SECONDS, 0.1
    while True:
        try:
            return use_files()
        except FileNotFoundError:
            raise
        except OSError as error:
            if time.monotonic() >= give_up:
                raise
            print(f"The sweep's files cannot be reached ({error}). Trying again in {pause:g} s.", file=sys.stderr)
        time.sleep(pause)
        pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)


def is_missing(path: Path) -> bool:
    """Return whether the file system says that there is no such file. `Path.exists` also says so for other errors."""
    try:
        retried(path.stat)
    except FileNotFoundError:
        return True
    return False
