"""Takes the values that rank 0 logs, and appends them to the journal from a thread of its own."""

import operator
import threading
import time
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, SupportsFloat

from notebook_slurm.errors import warn
from notebook_slurm.store.metrics import journal, tensors
from notebook_slurm.store.metrics.journal import Line, ProgressReport
from notebook_slurm.store.metrics.names import Names
from notebook_slurm.store.metrics.series import Series
from notebook_slurm.store.metrics.tables import Table, tables_of

FLUSH_SECONDS = 0.2
# What is held while the disk fails. It is five minutes of about 30,000 values a second.
MOST_UNWRITTEN_BYTES = 128 << 20
_MOST_QUEUED_VALUES = 1 << 17
# These two keep a line under 4 MB, so that the leader can always hold one.
_VALUES_IN_A_LINE = 1 << 15
_NAMES_IN_A_LINE = 1000

_Row = tuple[int, Mapping[str, SupportsFloat]]


class _Unwritten(NamedTuple):
    data: bytes
    value_count: int
    is_rewind: bool = False


class MetricsWriter:
    """Queues values without looking at them, so that a step does not wait for a GPU or a disk.

    Queued rows are encoded as lines, and the lines are kept until the disk has taken them. Encoding and writing have
    a lock each, so that memory stays bounded even while a write hangs.
    """

    def __init__(self, path: Path, note: Callable[[str], None] = warn) -> None:
        """`note` tells the user of values that were lost."""
        self.progress: ProgressReport | None = None
        self._path = path
        self._note = note
        self._names = Names()
        self._rows: deque[_Row] = deque()
        self._queued_values = 0
        self._encoding = threading.Lock()  # also guards the next four
        self._encoded_progress: ProgressReport | None = None
        self._unwritten: deque[_Unwritten] = deque()
        self._unwritten_bytes = 0
        self._lost_values = 0
        self._writing = threading.Lock()
        self._being_written: _Unwritten | None = None
        threading.Thread(target=self._keep_flushing, name="metrics", daemon=True).start()

    def add(self, step: int, values: Mapping[str, SupportsFloat]) -> None:
        """Queue the values. If a name is past the limits, raise UsageError and queue none of them."""
        self._names.admit(values)
        self._rows.append((step, values))
        self._queued_values += len(values) or 1
        # The queue grows this long when a write hangs. This never waits for the lock, as a signal handler may log.
        if self._queued_values > _MOST_QUEUED_VALUES and self._encoding.acquire(blocking=False):
            try:
                self._encode_rows()
            finally:
                self._encoding.release()

    def rewind(self, step: int) -> None:
        """Drop what has been logged after `step`, because that work is about to be done again."""
        with self._encoding:
            self._encode_rows()
            self._hold(_Unwritten(journal.encode(Line(rewind=step)), 0, is_rewind=True))

    def flush(self) -> bool:
        """Write all that has been added, and return whether the disk took it. What it did not take is kept."""
        with self._encoding:
            self._encode_rows()
        with self._writing:
            # Lines that another thread encodes meanwhile are left to the next flush.
            for _ in range(len(self._unwritten) + 1):
                if (line := self._next_to_write()) is None:
                    break
                try:
                    journal.append(self._path, line.data)
                except OSError:  # the next flush writes this line again, and reading it twice does no harm
                    return False
                self._being_written = None
        self._report_loss()
        return True

    def _keep_flushing(self) -> None:
        while True:
            time.sleep(FLUSH_SECONDS)
            self.flush()

    def _next_to_write(self) -> _Unwritten | None:
        with self._encoding:
            if self._being_written is None and self._unwritten:
                self._being_written = self._unwritten.popleft()
                self._unwritten_bytes -= len(self._being_written.data)
            return self._being_written

    def _encode_rows(self) -> None:
        progress = self.progress
        self._queued_values = 0
        rows = [self._rows.popleft() for _ in range(len(self._rows))]
        lines = list(_split_into_lines(_columns_of(rows)))
        if not lines and progress != self._encoded_progress:
            lines.append(([], 0))
        self._encoded_progress, now = progress, time.time()
        for tables, value_count in lines:
            self._hold(_Unwritten(journal.encode(Line(now, progress, tables=tables)), value_count))

    def _hold(self, line: _Unwritten) -> None:
        """Keep a line until it is written. When too many wait, the oldest values make room."""
        self._unwritten.append(line)
        self._unwritten_bytes += len(line.data)
        rewinds = []
        while self._unwritten_bytes > MOST_UNWRITTEN_BYTES and self._unwritten:
            oldest = self._unwritten.popleft()
            if oldest.is_rewind:
                rewinds.append(oldest)
            else:
                self._unwritten_bytes -= len(oldest.data)
                self._lost_values += oldest.value_count
        self._unwritten.extendleft(reversed(rewinds))

    def _report_loss(self) -> None:
        with self._encoding:
            lost, self._lost_values = self._lost_values, 0
        if not lost:
            return
        try:
            self._note(
                f"{lost:,} logged values were lost, because more than {MOST_UNWRITTEN_BYTES >> 20} MB of them"
                f" were waiting to be written to {self._path.name}"
            )
        except OSError:  # the note may go to the same disk, so the next flush tries again
            with self._encoding:
                self._lost_values += lost


def _columns_of(rows: list[_Row]) -> dict[str, Series]:
    """Return the rows' values by name."""
    floats = tensors.as_floats([value for _, values in rows for value in values.values()])
    steps = [step for step, _ in rows]
    layouts = {tuple(values) for _, values in rows}
    if len(layouts) == 1 and all(map(operator.lt, steps, steps[1:])):
        # Usually each step logs the same names, and then every column is a slice.
        names, shared_steps, table = layouts.pop(), array("q", steps), array("d", floats)
        return {name: Series(shared_steps, table[place :: len(names)]) for place, name in enumerate(names)}
    return _columns_of_unlike_rows(rows, iter(floats))


def _columns_of_unlike_rows(rows: list[_Row], floats: Iterator[float]) -> dict[str, Series]:
    logged: defaultdict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
    for step, row in rows:
        for name, value in zip(row, floats, strict=False):
            steps, values = logged[name]
            steps.append(step)
            values.append(value)
    return {name: Series.from_logged(steps, values) for name, (steps, values) in logged.items()}


def _split_into_lines(columns: dict[str, Series]) -> Iterator[tuple[list[Table], int]]:
    """Yield each line's tables, with the number of values in them."""
    pieces: list[tuple[str, Series]] = []
    value_count = 0
    for name, series in columns.items():
        for piece in _pieces_of(series):
            pieces.append((name, piece))
            value_count += len(piece.steps)
            if value_count >= _VALUES_IN_A_LINE or len(pieces) >= _NAMES_IN_A_LINE:
                yield tables_of(pieces), value_count
                pieces, value_count = [], 0
    if pieces:
        yield tables_of(pieces), value_count


def _pieces_of(series: Series) -> list[Series]:
    if len(series.steps) <= _VALUES_IN_A_LINE:
        return [series]
    parts = (slice(start, start + _VALUES_IN_A_LINE) for start in range(0, len(series.steps), _VALUES_IN_A_LINE))
    return [Series(series.steps[part], series.values[part]) for part in parts]
