"""Follows how far a run's work has come."""

from collections import deque
from pathlib import Path

import msgspec

from notebook_slurm.store.metrics import journal
from notebook_slurm.store.metrics.journal import Heading, ProgressReport

# How many bytes of the journal's end to read, and how many reports in them make it needless to read more.
_WINDOWS = ((1 << 13, 20), (1 << 16, 1), (1 << 20, 2), (1 << 23, 1))


class Progress:
    """The latest report and the recent speed. Only the journal's end is read, however long the run."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._recent: deque[tuple[float, int]] = deque(maxlen=50)  # times and steps
        self.report: ProgressReport | None = None
        self.time = 0.0  # when anything was last logged or reported
        self.version = 0  # the offset that has been read up to, so it changes whenever the metrics do

    def refresh(self) -> None:
        """Take in what is new. If that raises OSError, nothing has changed."""
        for window, enough in _WINDOWS:
            start, data = journal.read(self._path, self.version, window, from_end=True)
            whole, newline, _ = data.rpartition(b"\n")
            lines = journal.decode(whole, Heading) if newline else []
            if start == self.version or sum(line.progress is not None for line in lines) >= enough:
                break
        self.version = start + len(whole) + len(newline)
        for line in lines:
            self._take_in(line)

    def _take_in(self, line: Heading) -> None:
        if line.time is not None:
            self.time = line.time
        if line.rewind is not None:
            self.report = msgspec.structs.replace(self.report or ProgressReport(0), step=line.rewind)
            self._recent.clear()
        elif line.progress is not None:
            self.report = line.progress
            self._recent.append((self.time, self.step))

    @property
    def step(self) -> int:
        return self.report.step if self.report else 0

    def steps_per_second(self, since: float) -> float | None:
        """Return the speed over the recent reports from the time `since` on, or None if they do not show one."""
        recent = [sample for sample in self._recent if sample[0] >= since]
        if len(recent) < 2:
            return None
        (began, first), (now, last) = recent[0], recent[-1]
        return (last - first) / (now - began) if last > first and now > began else None
