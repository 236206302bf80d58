"""The run's folder, and each process's view of it. It follows store/history.py and runtime/journal.py."""

from contextlib import suppress
from copy import copy

from notebook_slurm.lifecycle.history import History
from tests.support.simulation.conditions import Fault


class Folder:
    def __init__(self, conditions, traits, on_write):
        self.conditions = conditions
        self.traits = traits
        self.requests, self.events = [], []  # the two journals
        self.files = {}  # checkpoints' parts and results, each with the step that it holds
        self.on_write = on_write


class View(History):
    """The history as far as one process has read it. No process yields while it holds the lock, so none is needed."""

    def __init__(self, folder, is_in_job):
        super().__init__(folder.traits)
        self.folder = folder
        self._is_in_job = is_in_job
        self._has = folder.conditions.has
        self._requests_read = self._events_read = 0

    def refresh(self, is_locked=False):
        if self._has(Fault.JOB_CANNOT_READ if self._is_in_job else Fault.USERS_CANNOT_READ):
            raise OSError("the journals cannot be read")
        if self._is_in_job or is_locked or not self._has(Fault.USERS_SEE_OLD_FILES):
            self.read()

    def read(self):
        requests, events = self.folder.requests, self.folder.events
        for event in requests[self._requests_read :] + events[self._events_read :]:
            self.apply(copy(event))
        self._requests_read, self._events_read = len(requests), len(events)

    def append(self, journal, *events):
        if self._has(Fault.JOB_CANNOT_WRITE if self._is_in_job else Fault.USERS_CANNOT_WRITE):
            raise OSError("the journal cannot be written")
        for event in events:
            event.time = event.time or self.folder.conditions.now
            journal.append(copy(event))
            self.folder.on_write(event)
        if journal is self.folder.events and self._has(Fault.JOBS_WRITES_SEEM_TO_FAIL):
            raise OSError("the write was not confirmed")

    def add_request(self, *events):
        self.append(self.folder.requests, *events)

    def record_under_lock(self, *events):
        self.add_request(*events)
        self.refresh(is_locked=True)


class Journal:
    """The leader's side. A fault delays what it writes and deletes."""

    def __init__(self, history):
        self.history = history
        self._unwritten, self._to_delete = [], []

    def record(self, *events):
        self._unwritten += events
        self.catch_up()

    def delete(self, files):
        self._to_delete += files
        self.catch_up()

    def write_and_read(self):
        folder = self.history.folder
        if self._unwritten:
            self.history.append(folder.events, *self._unwritten)
            self._unwritten.clear()
        while self._to_delete:
            folder.files.pop(self._to_delete.pop(), None)
        self.history.refresh()

    def catch_up(self):
        try:
            self.write_and_read()
        except OSError:
            with suppress(OSError):
                self.history.refresh()
