"""Runs each trial in a fresh fork of a process that has the libraries imported and the work unpacked."""

import os
import select
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

import psutil

from notebook_slurm.frameworks.ray.node import fork

_REAP_MILLISECONDS = 1000


def _kill_tree(pid: int) -> None:
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def serve(listener: socket.socket, run_trial: Callable[[Connection], object]) -> NoReturn:
    """A trial lives as long as its actor holds the connection, so one that hangs can still be ended."""
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    trials: dict[int, tuple[socket.socket, int]] = {}  # by connection

    def start(connection: socket.socket) -> None:
        os.setpgid(0, 0)
        for other in (listener, *(each for each, _ in trials.values())):
            other.close()
        run_trial(Connection(connection.detach()))

    while True:
        for descriptor, _ in poller.poll(_REAP_MILLISECONDS):
            if descriptor == listener.fileno():
                connection, _ = listener.accept()
                trials[connection.fileno()] = connection, fork(lambda: start(connection))  # noqa: B023
                poller.register(connection, select.POLLRDHUP)
            else:
                connection, pid = trials.pop(descriptor)
                poller.unregister(descriptor)
                connection.close()
                _kill_tree(pid)
                os.waitpid(pid, 0)
        for connection, pid in trials.values():
            # This process holds the connection too, so the actor would not notice a trial's death by itself.
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_WR)
