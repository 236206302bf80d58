"""Replaces a forked process that is stuck before it begins.

When a process with threads forks, the child can deadlock before `os.fork` returns, on a lock that another thread held.
A loader worker that is lost in this way hangs every rank for good, and torch forks new ones each epoch.
"""

import os
import select
import signal

_TIMEOUT_SECONDS = 10
_fork = os.fork


def _fork_until_it_returns() -> int:
    while True:
        read_end, write_end = os.pipe()
        try:
            if (pid := _fork()) == 0:
                os.write(write_end, b".")
                return 0
            poller = select.poll()
            poller.register(read_end, select.POLLIN)
            if poller.poll(_TIMEOUT_SECONDS * 1000):
                return pid
        finally:
            os.close(read_end)
            os.close(write_end)
        # It has run none of the caller's code, so another can take its place.
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.write(2, b"[nbslurm] a forked process was stuck before it began, and was replaced\n")


def guard_forks() -> None:
    os.fork = _fork_until_it_returns
