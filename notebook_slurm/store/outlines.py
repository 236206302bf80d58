"""The metrics in a fixed amount of memory, for drawing, and a file that saves reading them from the start."""

import json
import math
from bisect import bisect_left, bisect_right
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import Any

from notebook_slurm.store.folder import RunFolder, whole_file
from notebook_slurm.store.metrics import Metrics

# A step and its value as logged, then the mean and the count of the finite values that it stands for.
Point = tuple[int, float, float, float]

_STRETCHES = 256
_MOST_POINTS = 6 * _STRETCHES
_UNSAVED_BYTES = 1 << 20
_step, _value = itemgetter(0), itemgetter(1)


def _stand_ins(stretch: list[Point]) -> list[Point]:
    finite = [point for point in stretch if math.isfinite(point[1])]
    kept = [] if len(finite) == len(stretch) else [next(point for point in stretch if not math.isfinite(point[1]))]
    if finite:
        count = sum(point[3] for point in finite)
        mean = sum(point[2] * point[3] for point in finite) / count
        extremes = {min(finite, key=_value), max(finite, key=_value)}
        kept += [(step, value, mean, count / len(extremes)) for step, value, _, _ in extremes]
    return sorted(kept, key=_step)


def thin(points: list[Point]) -> list[Point]:
    """Keeps each stretch's lowest, highest and first non-finite point, and the very first and last."""
    if len(points) <= 2 * _STRETCHES:
        return list(points)
    # Powers of two, so that a later, wider stretch is made of whole earlier ones.
    shift = ((points[-1][0] - points[0][0]) // _STRETCHES).bit_length()
    stretches = groupby(points[1:-1], key=lambda point: point[0] >> shift)
    return [points[0], *(point for _, stretch in stretches for point in _stand_ins(list(stretch))), points[-1]]


class Outline:
    def __init__(self) -> None:
        self.points: list[Point] = []

    def put(self, step: int, value: float) -> None:
        points, point = self.points, (step, value, value, 1.0)
        if not points or points[-1][0] < step:
            points.append(point)
        else:
            place = bisect_left(points, step, key=_step)
            points[place : place + (points[place][0] == step)] = [point]
        if len(points) > _MOST_POINTS:
            self.points = thin(points)

    def put_all(self, points: list[Any]) -> None:
        for step, value in points:
            self.put(int(step), float(value))

    def drop_after(self, step: int) -> None:
        del self.points[bisect_right(self.points, step, key=_step) :]


class Outlines(Metrics[Outline]):
    """Whoever has read far past the saved outlines saves them anew. The job does so as it goes."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder.metrics, Outline)
        self._folder = folder
        self._saved_offset = 0
        with suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads(folder.outlines.read_bytes())
            series = {name: list(map(tuple, points)) for name, points in saved["series"].items()}
            self.file.offset = self._saved_offset = int(saved["offset"])
            for name, points in series.items():
                self.series[name].points = points

    def refresh(self) -> None:
        super().refresh()
        if self.file.offset - self._saved_offset > _UNSAVED_BYTES:
            self._saved_offset = self.file.offset
            with suppress(OSError):
                self._save()

    def _save(self) -> None:
        if self._folder.is_own:
            series = {name: thin(outline.points) for name, outline in self.series.items()}
            with whole_file(self._folder.outlines) as part:
                part.write_text(json.dumps({"offset": self.file.offset, "series": series}))
