"""Starts this node's Ray daemons from a side process, while the worker is still importing torch."""

import os
import re
import signal
import socket
import time
import traceback
from collections.abc import Callable
from multiprocessing import Pipe
from pathlib import Path
from typing import NoReturn

from notebook_slurm.frameworks.ray import private
from notebook_slurm.frameworks.ray.environment import NodeResources
from notebook_slurm.runtime.worker.failures import ExplainedFailure
from notebook_slurm.runtime.worker.link import SHIELDED, Link
from notebook_slurm.store.files.lines import Follower

_MARKERS = re.compile(rb"^:(job_id|task_name|actor_name|task_attempt_\w+):.*\n", re.MULTILINE)


def fork(work: Callable[[], object]) -> int:
    """Run `work` in a child that never returns into the caller's code."""
    if pid := os.fork():
        return pid
    try:
        work()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


class _WorkerOutput:
    """Copies what Ray's actors print to this node's log. Ray's own log monitor would cost fifteen threads."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._files: dict[Path, Follower] = {}

    def pass_on(self) -> None:
        for path in self._scratch.glob("session_2*/logs/worker-*"):
            file = self._files.setdefault(path, Follower(path))
            if path.stat().st_size > file.offset:
                os.write(1, _MARKERS.sub(b"", file.read()))


class Daemons:
    """This node's Ray daemons, which a forked process starts and watches."""

    def __init__(self, link: Link, resources: NodeResources) -> None:
        self._link = link
        self.ip = link.own_address()
        self._pipe, theirs = Pipe()

        def start_and_watch() -> NoReturn:
            # Some sites signal every process of a job, and Ray must live until the trials have saved.
            signal.pthread_sigmask(signal.SIG_BLOCK, SHIELDED)
            os.chdir(link.folder.code)
            try:
                node = private.Node(theirs.recv(), self.ip, str(link.scratch), socket.gethostname(), **vars(resources))
                theirs.send(node.address)
                output = _WorkerOutput(link.scratch)
                while not (dead := node.dead_daemons()):
                    output.pass_on()
                    time.sleep(0.2)
                raise RuntimeError(f"its {dead[0]} has died")
            except Exception as error:
                theirs.send(RuntimeError(f"Ray failed on {socket.gethostname()}: {error}"))
                raise

        fork(start_and_watch)
        theirs.close()

    def start(self, head_address: str | None) -> None:
        self._pipe.send(head_address)

    def address(self) -> str:
        """Wait until the daemons are up, and return the cluster's address."""
        try:
            answer = self._pipe.recv()
        except EOFError:
            answer = RuntimeError(f"Ray was killed on {socket.gethostname()}; does the job have enough memory?")
        if isinstance(answer, Exception):
            errors = sorted(self._link.scratch.glob("session_2*/logs/[rg][ac][ys]*.err"))
            raise ExplainedFailure(str(answer), "".join(path.read_text(errors="replace")[-2000:] for path in errors))
        return str(answer)

    def check(self) -> None:
        """Raise if a daemon has died."""
        if self._pipe.poll():
            self.address()
