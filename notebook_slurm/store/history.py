"""A run's history, as read from its two journals."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from notebook_slurm.lifecycle.controls import end_by_user
from notebook_slurm.lifecycle.events import Event
from notebook_slurm.lifecycle.history import History
from notebook_slurm.lifecycle.states import Action
from notebook_slurm.store import journals
from notebook_slurm.store.files.lines import Follower
from notebook_slurm.store.folder import RunFolder


class Recorder(Protocol):
    def __call__(self, *events: Event) -> None: ...


class StoredHistory(History):
    """The history of the run in a folder.

    `lock` is for the threads that share this object, and the run's lock is for all processes. Hold `lock` to read, but
    not when you call `changing`, which takes the run's lock first.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.spec = folder.read_spec()
        super().__init__(self.spec.traits, self.spec.saves)
        self.lock = threading.RLock()
        self._journals = [Follower(folder.requests), Follower(folder.events)]
        self.refresh()
        self.look_for_cancel_mark()

    def refresh(self) -> None:
        """Take in what has been added to the journals. If that raises an OSError, a later call catches up."""
        with self.lock:
            for journal in self._journals:
                for event in journals.read_new(journal, self.spec.format):
                    self.apply(event)

    def look_for_cancel_mark(self) -> None:
        """Notice a cancel that a full disk kept out of the journal. That is too rare to be part of every refresh."""
        with self.lock:
            if self.submissions and (mark := self.folder.cancel_mark(self.submission.number)).exists():
                end = end_by_user(self, Action.CANCEL)
                end.time = mark.stat().st_mtime
                self.apply(end)

    @contextmanager
    def changing(self) -> Iterator[Recorder]:
        """Hold the run's lock with the history up to date, and yield the function that adds to `requests.jsonl`.

        What the block decides from the history is still true when it records the decision, whichever host it is on.
        """

        def record(*events: Event) -> None:
            journals.append(self.folder.requests, events)
            self.refresh()

        with self.folder.requests_lock(), self.lock:
            self.refresh()
            self.look_for_cancel_mark()
            yield record
