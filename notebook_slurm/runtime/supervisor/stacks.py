"""Python stacks of a task's processes, taken by a handler in C, so that one that holds the GIL answers too."""

import faulthandler
import os
import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from notebook_slurm.runtime.frames import is_ours
from notebook_slurm.runtime.supervisor.postmortem import format_frames, nameless_file, parse_frames
from notebook_slurm.store.folder import RunFolder

_SIGNAL = signal.SIGRTMIN + 8
_MOST_PROCESSES = 16
_PROCESS_SECONDS = 0.5
_LONGEST_TEXT = 1 << 18
_WAITING = re.compile(r"/(threading|socket|multiprocessing/(queues|connection))\.py$")


def _catches_the_signal(pid: int) -> bool:
    """Return True for forks of the worker. Any other program would die of the signal."""
    caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())
    return bool(caught and int(caught[1], 16) >> (_SIGNAL - 1) & 1)


class Stacks:
    """Takes the stacks of a worker. Make it before the fork, so that the worker and its supervisor share its file."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._file = nameless_file()
        self._taking = threading.Lock()

    def arm(self) -> None:
        faulthandler.register(_SIGNAL, self._file, all_threads=True)

    def _dump(self, pid: int) -> str:
        start = size = os.fstat(self._file).st_size
        os.kill(pid, _SIGNAL)
        give_up = time.monotonic() + _PROCESS_SECONDS
        while time.monotonic() < give_up:
            time.sleep(0.03)
            before, size = size, os.fstat(self._file).st_size
            if start < size == before:
                break
        return os.fsdecode(os.pread(self._file, size - start, start))

    def _threads(self, pid: int) -> Iterator[str]:
        *others, main = self._dump(pid).split("(most recent call first)")
        if not others:
            yield "  It does not answer: it is stopped, or waits for a disk or a device.\n"
            return
        yield format_frames(parse_frames(main, self._folder))
        for frames in (parse_frames(thread, self._folder) for thread in others[1:]):
            if not all(is_ours(frame) or _WAITING.search(frame.filename) for frame in frames):
                yield f"Another of its threads:\n{format_frames(frames)}"

    def take(self, worker: int) -> str:
        import psutil

        text = ""
        with self._taking, suppress(psutil.Error, OSError):  # a process may end while it is looked at
            text = "".join(self._threads(worker))
            alike: dict[str, int] = {}
            for child in psutil.Process(worker).children(recursive=True)[:_MOST_PROCESSES]:
                # One that has just been forked may be about to become another program.
                with suppress(psutil.Error, OSError):
                    if time.time() - child.create_time() > 2 and _catches_the_signal(child.pid):
                        stack = "".join(self._threads(child.pid))
                        alike[stack] = alike.get(stack, 0) + 1
            text += "".join(f"{count} of its processes:\n{stack}" for stack, count in alike.items())
        return text[:_LONGEST_TEXT]
