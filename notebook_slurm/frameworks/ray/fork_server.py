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
    """Kill a trial and all that it started. Any of them may have ended already, or have become another user's."""
    with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)  # for those whose parent has ended


def serve(listener: socket.socket, run_trial: Callable[[Connection], object]) -> NoReturn:
    """Fork a trial for each connection. It lives as long as its actor holds that, so one that hangs can be ended."""
    poller = select.poll()
    poller.register(listener, select.POLLIN)
    trials: dict[int, tuple[socket.socket, int]] = {}  # each one's connection and process id, by descriptor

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
                with suppress(OSError):  # the actor may have closed its end already
                    connection.shutdown(socket.SHUT_WR)
