"""The metrics file: one writer in the job, any number of readers."""

import math
import operator
import sys
import threading
import time
from array import array
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, Protocol, SupportsFloat, TypeVar

from notebook_slurm.store import lines
from notebook_slurm.store.lines import Follower, Record

FLUSH_SECONDS = 0.2
_FEW = 4
# Bytes, and the lines in them that will do. A line holds all that was logged between two flushes.
_WINDOWS = ((1 << 13, 20), (1 << 16, 1), (1 << 23, 1))


def _is_on_a_gpu(value: object) -> bool:
    return not getattr(value, "is_cpu", True)


def _can_be_fetched_later(tensor: Any) -> bool:
    """Another thread must not start a DTensor's collective, and would not wait for a side stream to finish."""
    torch = sys.modules["torch"]
    is_plain = tensor.numel() == 1 and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    is_on_side_stream = tensor.is_cuda and torch.cuda.current_stream(tensor.device) != torch.cuda.default_stream(
        tensor.device
    )
    return is_plain and not is_on_side_stream


def frozen_number(value: Any) -> SupportsFloat:
    """Return the value as it is now, without waiting for a GPU to compute it. Raises if it is not one number."""
    detached = value.detach() if hasattr(value, "detach") else value
    # A running total may be added to in place before it is written.
    return detached.clone() if _is_on_a_gpu(value) and _can_be_fetched_later(value) else float(detached)


def _fetch(tensors: list[Any]) -> list[float]:
    try:
        return list(map(float, sys.modules["torch"].stack([each.reshape(()) for each in tensors]).tolist()))
    except RuntimeError:  # they cannot be stacked, or the GPU has no room for that
        return list(map(float, tensors))


def _as_floats(values: list[Any]) -> list[float]:
    """Fetch what is on a GPU in one go, since each fetch waits for all that the GPU has been given to do."""
    floats = [math.nan if _is_on_a_gpu(value) else float(value) for value in values]
    alike: defaultdict[tuple[object, object], list[int]] = defaultdict(list)
    for place, value in enumerate(values):
        if _is_on_a_gpu(value):
            alike[value.device, value.dtype].append(place)
    for places in alike.values():
        # After a fault on the GPU its values are lost. The work raises that error itself, with its own traceback.
        with suppress(RuntimeError):
            for place, number in zip(places, _fetch([values[place] for place in places]), strict=True):
                floats[place] = number
    return floats


class MetricsWriter:
    """Takes values without looking at them, so that a step never waits for a GPU or a disk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._points: deque[tuple[int, Mapping[str, SupportsFloat]]] = deque()
        self._unwritten: list[Record] = []
        self._lock = threading.Lock()
        self._written_progress: Record = {}
        self.progress: Record = {}  # step, total_steps, epoch, total_epochs; replaced whole
        threading.Thread(target=self._keep_flushing, name="metrics", daemon=True).start()

    def add(self, step: int, values: Mapping[str, SupportsFloat]) -> None:
        self._points.append((step, values))

    def rewind(self, step: int) -> None:
        """Forget what an earlier attempt logged after `step`: that work is about to be done again."""
        self.flush()
        with self._lock:
            self._unwritten.append({"rewind": step})

    def flush(self) -> None:
        with self._lock:
            series: dict[str, list[tuple[int, float]]] = {}
            taken = [self._points.popleft() for _ in range(len(self._points))]
            floats = iter(_as_floats([value for _, values in taken for value in values.values()]))
            for step, values in taken:
                for name in values:
                    series.setdefault(name, []).append((step, next(floats)))
            progress = self.progress
            if series or progress != self._written_progress:
                self._unwritten.append({"time": time.time(), "progress": progress, "series": series})
                self._written_progress = progress
            if self._unwritten:
                with suppress(OSError):  # a full disk: keep them for the next try
                    lines.append(self._path, *self._unwritten)
                    self._unwritten.clear()

    def _keep_flushing(self) -> None:
        while True:
            time.sleep(FLUSH_SECONDS)
            self.flush()


class Series:
    """One value per step, in the order of the steps."""

    def __init__(self) -> None:
        self.steps = array("q")
        self.values = array("d")

    def put(self, step: int, value: float) -> None:
        index = bisect_right(self.steps, step)
        if index and self.steps[index - 1] == step:
            self.values[index - 1] = value
        else:
            self.steps.insert(index, step)
            self.values.insert(index, value)

    def put_all(self, points: list[Any]) -> None:
        if len(points) > _FEW:
            steps, values = map(array, "qd", zip(*points, strict=True))
            if all(map(operator.lt, steps, steps[1:])) and (not self.steps or self.steps[-1] < steps[0]):
                self.steps += steps
                self.values += values
                return
        for step, value in points:
            self.put(int(step), float(value))

    def drop_after(self, step: int) -> None:
        index = bisect_right(self.steps, step)
        del self.steps[index:], self.values[index:]


class Values(Protocol):
    def put_all(self, points: list[Any]) -> None: ...
    def drop_after(self, step: int) -> None: ...


Kept = TypeVar("Kept", bound=Values)


class Metrics(Generic[Kept]):
    """Every metric's values, each in a `kind`."""

    def __init__(self, path: Path, kind: Callable[[], Kept]) -> None:
        self.file = Follower(path)
        self.series: defaultdict[str, Kept] = defaultdict(kind)

    def refresh(self) -> None:
        for record in self.file.each_record():
            try:
                if "rewind" in record:
                    for series in self.series.values():
                        series.drop_after(record["rewind"])
                for name, points in record.get("series", {}).items():
                    self.series[name].put_all(points)
            except (TypeError, ValueError, AttributeError):  # a damaged line loses only itself
                continue


class Progress:
    """How far the work is. Only the file's end is read, however long the run."""

    def __init__(self, path: Path) -> None:
        self._file = Follower(path)
        self._recent: deque[tuple[float, int]] = deque(maxlen=50)
        self.latest: Record = {}
        self.time = 0.0

    def refresh(self) -> None:
        start = self._file.offset
        for window, enough in _WINDOWS:
            self._file.offset = start
            records = self._file.records(at_most=window)
            if not self._file.has_skipped or sum(bool(record.get("progress")) for record in records) >= enough:
                break
        for record in records:
            self.time = record.get("time", self.time)
            if "rewind" in record:
                self.latest = {**self.latest, "step": record["rewind"]}
                self._recent.clear()
            elif record.get("progress"):
                self.latest = record["progress"]
                self._recent.append((self.time, self.step))

    @property
    def version(self) -> int:
        return self._file.offset

    @property
    def step(self) -> int:
        return int(self.latest.get("step", 0))

    def steps_per_second(self, since: float) -> float | None:
        recent = [sample for sample in self._recent if sample[0] >= since]
        if len(recent) < 2:
            return None
        (began, first), (now, last) = recent[0], recent[-1]
        return (last - first) / (now - began) if last > first and now > began else None
