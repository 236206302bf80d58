"""Reaches into Python's own library: its exit steps, multiprocessing's default, and dataclasses' fields."""

import atexit
import ctypes
import dataclasses
import gc
import io
import multiprocessing
import os
import shutil
import sys
import threading
import weakref
from collections.abc import Set
from contextlib import suppress
from typing import NoReturn, TextIO


def fork_by_default() -> None:
    """Make fork the default start method. Unlike `set_start_method`, this lets the work set another."""
    multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")  # type: ignore[attr-defined]


def is_init_var(field: object) -> bool:
    return field._field_type is dataclasses._FIELD_INITVAR  # type: ignore[attr-defined]


def keep_temporary_folders() -> None:
    """Keep the folders that libraries have made so far from being deleted when a fork of this process exits."""
    atexit.unregister(shutil.rmtree)
    for finalizer in weakref.finalize._registry:  # type: ignore[attr-defined]
        finalizer.atexit = False


def _flush_at_exit(file: io.IOBase | TextIO) -> None:
    try:
        file.flush()
    except (ValueError, BrokenPipeError):
        pass  # it is closed or not writable, or its reader has gone
    except Exception as error:
        with suppress(OSError):  # the log itself may be what cannot be written
            name = type(file).__name__
            os.write(2, f"[nbslurm] a {name} could not be flushed at exit: {error}\n".encode(errors="replace"))


def flush_open_files() -> None:
    """Write what the work has left in the buffers of files that it has not closed."""
    for each in gc.get_objects():
        if issubclass(type(each), io.IOBase):
            _flush_at_exit(each)


def exit_fork(status: int, libraries: Set[str]) -> NoReturn:
    """End a forked process as Python would, but skip unloading the `libraries`, which takes a third of a second."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    # Flush before anything is collected: in a reference cycle, a file could be closed before its buffer is written.
    flush_open_files()
    vars(sys.modules["__main__"]).clear()
    for name in sys.modules.keys() - libraries:
        del sys.modules[name]
    gc.collect()
    for stream in (sys.stdout, sys.stderr):
        if stream is not None:
            _flush_at_exit(stream)
    ctypes.CDLL(None).fflush(None)
    os._exit(status)
