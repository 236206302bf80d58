"""The leader's side of the run's history. A fault of the storage delays what it writes, and loses none of it."""

import math
import time
from collections.abc import Iterable
from contextlib import suppress

from notebook_slurm.lifecycle.events import Event, Note
from notebook_slurm.runtime import log_streams
from notebook_slurm.store import checkpoints, journals
from notebook_slurm.store.files.lines import Follower
from notebook_slurm.store.files.patience import patiently
from notebook_slurm.store.history import StoredHistory


class Journal:
    def __init__(self, history: StoredHistory) -> None:
        self.history = history
        self._unwritten: list[Event] = []
        self._to_delete: list[str] = []
        self._failing_since: float | None = None

    def record(self, *events: Event) -> None:
        self._unwritten += map(journals.stamped, events)
        self.catch_up()
        for event in events:
            if isinstance(event, Note):
                self.show_in_log(event.text)

    def note(self, text: str) -> None:
        """Add a line for the user to the history and to the log."""
        self.record(Note(text))

    def show_in_log(self, text: str) -> None:
        is_mid_line = False
        with suppress(OSError):  # the line then waits for the storage, and only its place is not known
            is_mid_line = Follower(self.history.folder.log(0)).read(at_most=1) not in b"\n"  # as a progress bar is
        with suppress(OSError):  # outside a task, output is not kept for later; the history has the line too
            print(f"\n[nbslurm] {text}\n" if is_mid_line else f"[nbslurm] {text}\n", end="")

    def delete_checkpoint_files(self, files: Iterable[str]) -> None:
        """Delete them once all that was recorded before is written, since the journal may still announce them."""
        self._to_delete += files
        self.catch_up()

    def _write_and_read(self) -> None:
        if self._unwritten:
            journals.append(self.history.folder.events, self._unwritten)
            self._unwritten.clear()
        checkpoints.delete(self.history.folder, self._to_delete)
        self._to_delete.clear()
        self.history.refresh()
        self._failing_since = None
        log_streams.flush()

    def catch_up(self) -> None:
        """Write what is waiting and read what is new, as far as the storage allows."""
        try:
            self._write_and_read()
        except OSError as error:
            if self._failing_since is None:
                self._failing_since = time.monotonic()
                text = f"the run's folder could not be used for a while ({error.strerror}); the job went on"
                self._unwritten.append(journals.stamped(Note(text)))
            with suppress(OSError):  # a full disk can still be read, and a request may be waiting there
                self.history.refresh()

    def wait_until_written(self, seconds: float, at_latest: float = math.inf) -> None:
        """Wait for the storage to take everything, until its fault has lasted `seconds` or the time is `at_latest`."""
        self.catch_up()
        if self._failing_since is None:
            return
        left = min(self._failing_since + seconds - time.monotonic(), at_latest - time.time())
        try:
            patiently(self._write_and_read, seconds=left)
        except OSError as error:  # the job's log is the only place left to say so
            self.show_in_log(f"the end of the attempt cannot be recorded in {self.history.folder.path}: {error}")
