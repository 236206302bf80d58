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

from notebook_slurm.runtime.leader.journal import Journal
from notebook_slurm.runtime.supervisor.postmortem import format_frames, is_ours, nameless_file, parse_frames
from notebook_slurm.store.folder import RunFolder

_SIGNAL = signal.SIGRTMIN + 8
_MOST_PROCESSES = 16
_PROCESS_SECONDS = 0.5
_RANK_SECONDS = 15
_WAITING = re.compile(r"/(threading|socket|multiprocessing/(queues|connection))\.py$")


def _catches_the_signal(pid: int) -> bool:
    """Forks of the worker do. Any other program would die of it."""
    caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())
    return bool(caught and int(caught[1], 16) >> (_SIGNAL - 1) & 1)


class Stacks:
    """Made before the fork."""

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
        with self._taking, suppress(psutil.Error, OSError):
            text = "".join(self._threads(worker))
            alike: dict[str, int] = {}
            for child in psutil.Process(worker).children(recursive=True)[:_MOST_PROCESSES]:
                # One that has just been forked may be about to become another program.
                with suppress(psutil.Error, OSError):
                    if time.time() - child.create_time() > 2 and _catches_the_signal(child.pid):
                        stack = "".join(self._threads(child.pid))
                        alike[stack] = alike.get(stack, 0) + 1
            text += "".join(f"{count} of its processes:\n{stack}" for stack, count in alike.items())
        return text


class StackRequests:
    """The leader's side: it answers once every rank has, or says which has not."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._open: dict[str, tuple[float, dict[int, str]]] = {}

    def begin(self, request: str) -> None:
        self._open[request] = time.monotonic(), {}

    def hear(self, request: str, rank: int, text: str) -> None:
        if request in self._open:
            self._open[request][1][rank] = text

    def tick(self) -> None:
        tasks = self._journal.history.submission.tasks
        for request, (began, texts) in list(self._open.items()):
            if len(texts) == tasks or time.monotonic() - began > _RANK_SECONDS:
                del self._open[request]
                alike: dict[str, list[str]] = {}
                for rank in range(tasks):
                    alike.setdefault(texts.get(rank, "  Its node does not answer.\n"), []).append(str(rank))
                parts = (
                    f"Rank {', '.join(ranks)} (most recent call last):\n{text or '  It has ended.'}"
                    for text, ranks in alike.items()
                )
                self._journal("answer", id=request, value="\n".join(parts))
