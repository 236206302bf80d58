"""The job's side of the run's history, which only the leader writes."""

import time
from contextlib import suppress
from typing import Any

from notebook_slurm.store import lines
from notebook_slurm.store.history import History


class Journal:
    def __init__(self, history: History) -> None:
        self.history = history
        self._unwritten: list[lines.Record] = []

    def __call__(self, type: str, **fields: Any) -> None:
        self._unwritten.append({"type": type, "time": time.time(), **fields})
        self.flush()

    def note(self, text: str) -> None:
        """A line for the user, in the history and in the log."""
        self("note", text=text)
        with suppress(OSError):
            is_mid_line = lines.Follower(self.history.folder.log(0)).read(at_most=1) not in b"\n"  # as a bar is
            print("\n" * is_mid_line + f"[nbslurm] {text}\n", end="")

    def flush(self) -> None:
        """A full disk delays the record and does not end the job."""
        if self._unwritten:
            with suppress(OSError):
                lines.append(self.history.folder.events, *self._unwritten)
                self._unwritten.clear()
        self.history.refresh()
