"""A curve in a fixed amount of memory, with enough of its points to draw it."""

import math
import operator
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import compress
from typing import Any, NamedTuple

from notebook_slurm.store.metrics.series import Series

STRETCHES = 256  # how many parts a curve is cut into when it is thinned in full detail
POINTS_PER_STRETCH = 6  # how many an outline may gather. Thinning leaves at most three.


class Point(NamedTuple):
    step: int
    value: float  # as it was logged
    mean: float  # of the finite values that the point stands for
    weight: float  # how many values that is


class Outline:
    """Points in the order of their steps. They are held as four columns, which takes 32 bytes for each."""

    __slots__ = ("means", "steps", "values", "weights")

    def __init__(self, columns: Iterable[Iterable[Any]] = ((), (), (), ())) -> None:
        """`columns` are the steps, values, means and weights, which are copied."""
        steps, values, means, weights = columns
        self.steps: array[int] = array("q", steps)
        self.values: array[float] = array("d", values)
        self.means: array[float] = array("d", means)
        self.weights: array[float] = array("d", weights)

    @classmethod
    def of(cls, series: Series) -> "Outline":
        """Return an outline that has every value of the series."""
        outline = cls()
        outline.merge(series)
        return outline

    @property
    def columns(self) -> "tuple[array[Any], ...]":
        return self.steps, self.values, self.means, self.weights

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: int) -> Point:
        return Point(self.steps[index], self.values[index], self.means[index], self.weights[index])

    def __iter__(self) -> Iterator[Point]:
        return map(Point, self.steps, self.values, self.means, self.weights)

    def merge(self, later: Series) -> None:
        """Add values that were logged after these. One at a step that is here already replaces that point."""
        if not later.steps:
            return
        overlap = slice(bisect_left(self.steps, later.steps[0]), bisect_right(self.steps, later.steps[-1]))
        new: Iterable[array[Any]] = later.steps, later.values, later.values, array("d", [1]) * len(later.steps)
        if self.steps[overlap] != later.steps[: overlap.stop - overlap.start]:
            points = {point[0]: point for point in zip(*(column[overlap] for column in self.columns), strict=True)}
            points.update(zip(later.steps, zip(*new, strict=True), strict=True))
            new = Outline(zip(*sorted(points.values()), strict=True)).columns
        for column, part in zip(self.columns, new, strict=True):
            column[overlap] = part

    def drop_after(self, step: int) -> None:
        index = bisect_right(self.steps, step)
        for column in self.columns:
            del column[index:]

    def thinned(self, stretches: int = STRETCHES) -> "Outline":
        """Return a copy with the two ends, and each stretch's lowest, highest and first non-finite point."""
        steps, last = self.steps, len(self) - 1
        if len(self) <= 2 * stretches:
            return Outline(self.columns)
        # The width is a power of two, so that a later, wider stretch is made of whole earlier ones.
        width = 1 << ((steps[last] - steps[0]) // stretches).bit_length()
        result, start, copied = Outline(), 1, 0
        while start < last:
            end = bisect_left(steps, (steps[start] // width + 1) * width, start, last)
            if end - start > 2:
                result._copy(self, slice(copied, start))
                self._summarise(slice(start, end), into=result)
                copied = end
            start = end
        result._copy(self, slice(copied, None))
        return result

    def _copy(self, source: "Outline", part: slice) -> None:
        if part.start != part.stop:
            for column, other in zip(self.columns, source.columns, strict=True):
                column.extend(other[part])

    def _summarise(self, stretch: slice, into: "Outline") -> None:
        """Append the two or three points that stand for a stretch."""
        steps, values = self.steps[stretch].tolist(), self.values[stretch].tolist()
        means, weights = self.means[stretch].tolist(), self.weights[stretch].tolist()
        kept = []
        if not math.isfinite(sum(values)):
            are_finite = list(map(math.isfinite, values))
            if not all(are_finite):
                first = are_finite.index(False)
                kept.append((steps[first], values[first], means[first], weights[first]))
                steps = list(compress(steps, are_finite))
                values, means, weights = (list(compress(each, are_finite)) for each in (values, means, weights))
        if values:
            weight = sum(weights)
            mean = sum(map(operator.mul, means, weights)) / weight
            extremes = {values.index(min(values)), values.index(max(values))}
            kept += [(steps[place], values[place], mean, weight / len(extremes)) for place in extremes]
        for step, value, mean, weight in sorted(kept):
            into.steps.append(step)
            into.values.append(value)
            into.means.append(mean)
            into.weights.append(weight)
