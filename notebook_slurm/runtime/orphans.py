"""Sees to it that nothing which the work starts outlives it."""

import ctypes
import os
import time
from contextlib import suppress

from notebook_slurm.cluster import local

_PR_SET_CHILD_SUBREAPER = 36


def adopt() -> None:
    """From now on, descendants whose parents die become this process's children."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_all(but: int | None = None) -> None:
    """Another run's local job, which a run or a session has submitted, is no orphan."""
    import psutil

    ours = (None, psutil.Process().environ().get(local.MARK))
    for _ in range(100):
        alive = False
        for child in psutil.Process().children():
            # Its own children become ours when it dies, and go in the next pass.
            with suppress(psutil.Error):
                if (
                    child.pid != but
                    and child.status() != psutil.STATUS_ZOMBIE
                    and child.environ().get(local.MARK) in ours
                ):
                    alive = True
                    child.kill()
        if not alive:
            return
        time.sleep(0.01)


def reap_all() -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            continue
