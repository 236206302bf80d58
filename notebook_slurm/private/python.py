"""The private names of Python's own library: its way out, multiprocessing's default, and dataclasses' fields."""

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
from typing import NoReturn


def fork_by_default() -> None:
    """Unlike `set_start_method`, this leaves the work free to set another."""
    multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")  # type: ignore[attr-defined]


def is_init_var(field: object) -> bool:
    return field._field_type is dataclasses._FIELD_INITVAR  # type: ignore[attr-defined]


def keep_temporary_folders() -> None:
    """Keep the folders that libraries have made so far from being deleted when a fork of this process exits."""
    atexit.unregister(shutil.rmtree)
    for finalizer in weakref.finalize._registry:  # type: ignore[attr-defined]
        finalizer.atexit = False


def leave(status: int, libraries: Set[str]) -> NoReturn:
    """Ends a fork as Python would, but without taking the `libraries` apart, which takes a third of a second."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    # Before anything is collected: in a cycle, a file could be closed before its buffer is written.
    for each in gc.get_objects():
        if issubclass(type(each), io.IOBase):
            with suppress(Exception):
                each.flush()
    vars(sys.modules["__main__"]).clear()
    for name in sys.modules.keys() - libraries:
        del sys.modules[name]
    gc.collect()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    ctypes.CDLL(None).fflush(None)
    os._exit(status)
