"""The leader's side of the run's history. A fault of the storage delays what it writes, and loses none of it."""

from collections.abc import Iterable
from contextlib import suppress

from notebook_slurm.lifecycle.events import Event, Note
from notebook_slurm.store import checkpoints, journals
from notebook_slurm.store.files.lines import Follower
from notebook_slurm.store.files.patience import patiently
from notebook_slurm.store.history import StoredHistory


class Journal:
    def __init__(self, history: StoredHistory) -> None:
        self.history = history
        self._unwritten: list[Event] = []
        self._to_delete: list[str] = []
        self._fault: OSError | None = None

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
        with suppress(OSError):  # the history has it too
            is_mid_line = Follower(self.history.folder.log(0)).read(at_most=1) not in b"\n"  # as a progress bar is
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

    def catch_up(self) -> None:
        """Write what is waiting and read what is new, as far as the storage allows."""
        try:
            self._write_and_read()
        except OSError as error:
            if self._fault is None:
                self._fault = error
                text = f"the run's folder could not be used for a while ({error.strerror}); the job went on"
                self._unwritten.append(journals.stamped(Note(text)))
            with suppress(OSError):  # a full disk can still be read, and a request may be waiting there
                self.history.refresh()
        else:
            self._fault = None

    def wait_until_written(self, seconds: float) -> None:
        """Wait for the storage to take everything. If it does not, the job's log is the only place left to say so."""
        try:
            patiently(self._write_and_read, seconds=seconds)
        except OSError as error:
            self.show_in_log(f"the end of the attempt cannot be recorded in {self.history.folder.path}: {error}")
