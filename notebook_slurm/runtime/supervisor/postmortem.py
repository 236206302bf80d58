"""Explains a worker that died without a word: a segfault, or the kernel's out-of-memory killer."""

import faulthandler
import linecache
import os
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

from notebook_slurm.lifecycle.messages import Failure
from notebook_slurm.lifecycle.states import Cause
from notebook_slurm.lifecycle.status import MORE_MEMORY_NEEDED
from notebook_slurm.payload import cell_sources
from notebook_slurm.runtime.frames import without_ours
from notebook_slurm.store.folder import RunFolder

_SAMPLE_SECONDS = 0.2
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


def _kills_for_memory() -> str:
    counters = Path("/proc/vmstat")  # which some containers lack
    found = re.search(r"oom_kill (\d+)", counters.read_text()) if counters.exists() else None
    return found[1] if found else ""


def nameless_file() -> int:
    """Return the descriptor of a new file on this node. conda's Pythons have no `os.memfd_create`."""
    descriptor, path = tempfile.mkstemp()
    os.unlink(path)
    return descriptor


class Postmortem:
    """Keeps the worker's stack in files that the supervisor can read after its death. Make it before the fork."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._at_fault, self._last_seen = nameless_file(), nameless_file()
        self._kills_before = _kills_for_memory()

    def arm(self) -> None:
        """Start keeping the stack. The worker calls this after the fork."""
        if sys.version_info >= (3, 14):  # which would add the C stack after Python's
            faulthandler.enable(self._at_fault, all_threads=False, c_stack=False)
        else:
            faulthandler.enable(self._at_fault, all_threads=False)
        threading.Thread(target=self._sample, name="postmortem", daemon=True).start()

    def _sample(self) -> None:
        """SIGKILL runs no handler, so the best there is to show is where the work was as its memory last grew."""
        pages_at_last_sample = 0
        while True:
            time.sleep(_SAMPLE_SECONDS)
            pages = int(Path("/proc/self/statm").read_bytes().split()[1])
            if pages > pages_at_last_sample * 1.01:
                pages_at_last_sample = pages
                os.lseek(self._last_seen, 0, os.SEEK_SET)
                # Unlike sys._current_frames(), this takes no lock and keeps no frame alive.
                faulthandler.dump_traceback(self._last_seen, all_threads=True)
                os.ftruncate(self._last_seen, os.lseek(self._last_seen, 0, os.SEEK_CUR))

    def explain(self, code: int) -> Failure:
        """Return what to tell the user if the worker exited with this code and said nothing."""
        if code == -signal.SIGKILL and _kills_for_memory() != self._kills_before:
            stack = self._stack(self._last_seen, "Stack as its memory last grew")
            return Failure(MORE_MEMORY_NEEDED, stack, Cause.OUT_OF_MEMORY)
        reason = f"the process exited with status {code} before its work was done"
        if code < 0:
            reason = f"killed by signal {-code} ({signal.strsignal(-code)})"
        if code == -signal.SIGBUS:
            reason += (
                ". That can mean that /dev/shm is full, or that the storage failed under a file that is mapped into"
                " memory, as large arrays from the notebook are"
            )
        return Failure(reason, self._stack(self._at_fault, "Stack at the fault"))

    def _stack(self, file: int, title: str) -> str:
        main_thread = os.fsdecode(os.pread(file, 1 << 20, 0)).rpartition("(most recent call first)")[2]
        frames = parse_frames(main_thread, self._folder)
        return f"{title} (most recent call last):\n{format_frames(frames)}" if frames else ""


def parse_frames(dump: str, folder: RunFolder) -> list[traceback.FrameSummary]:
    """Return the frames of one thread in faulthandler's dump, with their source lines, outermost first."""
    with suppress(OSError):  # a script has no cells, and without the storage the frames only lack their source
        cell_sources.install(folder.cells)
    return [
        traceback.FrameSummary(source, int(line), name, line=linecache.getline(source, int(line)))
        for source, line, name in reversed(_FRAME.findall(dump))
    ]


def format_frames(frames: list[traceback.FrameSummary]) -> str:
    return "".join(traceback.StackSummary.from_list(without_ours(frames)).format())
