"""Explains a worker that died without a word: a segfault, or the kernel's out-of-memory killer."""

import faulthandler
import linecache
import os
import re
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from notebook_slurm.shipping import cells
from notebook_slurm.store.folder import RunFolder

_SAMPLE_SECONDS = 0.2
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


def _kills_for_memory() -> str:
    found = re.search(r"oom_kill (\d+)", Path("/proc/vmstat").read_text())
    return found[1] if found else ""


class Postmortem:
    """Made before the fork. The worker writes its stack to memory that the supervisor can read afterwards."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._at_fault = os.memfd_create("stack at a fault")
        self._last_seen = os.memfd_create("stack last seen")
        self._kills_before = _kills_for_memory()

    def arm(self) -> None:
        faulthandler.enable(self._at_fault, all_threads=False)
        threading.Thread(target=self._sample, name="postmortem", daemon=True).start()

    def _sample(self) -> None:
        # SIGKILL runs no handler, so the best there is to show is where the work was a moment before.
        main = threading.main_thread().ident or 0
        while True:
            time.sleep(_SAMPLE_SECONDS)
            stack = traceback.walk_stack(sys._current_frames().get(main))  # noqa: SLF001
            text = "".join(
                f'File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}\n' for frame, line in stack
            )
            os.pwrite(self._last_seen, os.fsencode(text) + b"\0", 0)

    def explain(self, code: int) -> dict[str, str]:
        if code == 0:
            return {"cause": "the process exited before its work was done", "traceback": self._stack()}
        cause = f"the process exited with status {code}"
        if code == -signal.SIGKILL and _kills_for_memory() != self._kills_before:
            cause = "out of memory: ask for more with --mem"
        elif code < 0:
            cause = f"killed by signal {-code} ({signal.strsignal(-code)})"
        return {"cause": cause, "traceback": self._stack()}

    def _stack(self) -> str:
        at_fault, last_seen = (os.pread(file, 1 << 16, 0) for file in (self._at_fault, self._last_seen))
        frames = _FRAME.findall(os.fsdecode(at_fault or last_seen.partition(b"\0")[0]))
        if self._folder.cells.exists():
            cells.install(self._folder.cells)
        summaries = [
            traceback.FrameSummary(file, int(line), name, line=linecache.getline(file, int(line)))
            for file, line, name in reversed(frames)
        ]
        title = "Stack at the fault" if at_fault else "Stack a moment before"
        return f"{title} (most recent call last):\n{format_frames(summaries)}" if frames else ""


def format_frames(frames: list[traceback.FrameSummary]) -> str:
    return "".join(traceback.StackSummary.from_list(without_ours(frames)).format())


def without_ours(frames: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    ours = (str(Path(__file__).parents[1]) + os.sep, "<frozen runpy>")
    return [frame for frame in frames if not frame.filename.startswith(ours)] or frames
