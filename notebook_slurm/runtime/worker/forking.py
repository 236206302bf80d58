"""A fork from a process with threads can deadlock in the child before `os.fork` returns, on a lock that another
thread held. A loader worker lost so hangs every rank for good, and torch forks new ones each epoch."""

import os
import select
import signal

_PATIENCE_SECONDS = 10
_fork = os.fork


def _fork_until_it_returns() -> int:
    while True:
        ours, childs = os.pipe()
        try:
            if (pid := _fork()) == 0:
                os.write(childs, b".")
                return 0
            poller = select.poll()
            poller.register(ours, select.POLLIN)
            if poller.poll(_PATIENCE_SECONDS * 1000):
                return pid
        finally:
            os.close(ours)
            os.close(childs)
        # It has run none of the caller's code, so another can take its place.
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.write(2, b"[nbslurm] a forked process was stuck before it began, and was replaced\n")


def guard_forks() -> None:
    os.fork = _fork_until_it_returns
