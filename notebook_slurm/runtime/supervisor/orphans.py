"""Sees to it that nothing which the work starts outlives it."""

import ctypes
import os
import time
from contextlib import suppress

from notebook_slurm.backends import processes

_PR_SET_CHILD_SUBREAPER = 36


def adopt() -> None:
    """From now on, descendants whose parents die become this process's children."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_all(but: int | None = None) -> None:
    """Kill this process's descendants. Another run's local job, which a run or a session has submitted, is spared."""
    import psutil

    ours = (None, psutil.Process().environ().get(processes.MARK))
    for _ in range(100):
        descendants, spared, alive = psutil.Process().children(recursive=True), {but}, False
        for process in descendants:  # parents come before their children
            with suppress(psutil.Error):  # it has ended meanwhile
                if process.pid == but or process.ppid() in spared or process.environ().get(processes.MARK) not in ours:
                    spared.add(process.pid)
            with suppress(psutil.Error):  # it has ended meanwhile
                if process.pid not in spared and process.status() != psutil.STATUS_ZOMBIE:
                    alive = True  # what it starts before it dies goes in the next pass
                    process.kill()
        if not alive:
            return
        time.sleep(0.01)


def reap_all() -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            continue
