"""One metric's values in memory."""

import operator
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence


class Series:
    """One value per step, in the order of the steps. A later value for a step replaces the earlier one."""

    __slots__ = ("steps", "values")

    def __init__(self, steps: "array[int] | None" = None, values: "array[float] | None" = None) -> None:
        self.steps = array("q") if steps is None else steps
        self.values = array("d") if values is None else values

    @classmethod
    def from_logged(cls, steps: Sequence[int], values: Sequence[float]) -> "Series":
        """Return the series of values that are in the order in which they were logged, whatever their steps."""
        if all(map(operator.lt, steps, steps[1:])):
            return cls(array("q", steps), array("d", values))
        by_step = dict(zip(steps, values, strict=True))
        in_order = sorted(by_step)
        return cls(array("q", in_order), array("d", map(by_step.__getitem__, in_order)))

    def put(self, step: int, value: float) -> None:
        index = bisect_right(self.steps, step)
        if index and self.steps[index - 1] == step:
            self.values[index - 1] = value
        else:
            self.steps.insert(index, step)
            self.values.insert(index, value)

    def merge(self, later: "Series") -> None:
        """Add values that were logged after these."""
        if not (self.steps and later.steps) or self.steps[-1] < later.steps[0]:
            self.steps += later.steps
            self.values += later.values
            return
        overlap = slice(bisect_left(self.steps, later.steps[0]), bisect_right(self.steps, later.steps[-1]))
        # Usually the steps that both have are the first of the later ones, which then replace them all.
        if self.steps[overlap] != later.steps[: overlap.stop - overlap.start]:
            later = Series.from_logged(self.steps[overlap] + later.steps, self.values[overlap] + later.values)
        self.steps[overlap], self.values[overlap] = later.steps, later.values

    def drop_after(self, step: int) -> None:
        index = bisect_right(self.steps, step)
        del self.steps[index:], self.values[index:]
