"""Follows a run's metrics as they are logged."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from notebook_slurm.store.metrics import columns, journal
from notebook_slurm.store.metrics.series import Series
from notebook_slurm.store.metrics.tables import Block


class Curve(Protocol):
    """What holds one metric: a `Series` with every value, or an `Outline` with enough of them to draw it."""

    def merge(self, later: Series) -> None: ...
    def drop_after(self, step: int) -> None: ...


CurveType = TypeVar("CurveType", bound=Curve)


class Metrics(Generic[CurveType]):
    """A run's metrics by name, in the order in which they were first logged."""

    def __init__(self, path: Path, kind: Callable[[], CurveType]) -> None:
        self.path = path  # of the journal
        self.offset = 0  # how much of the journal has been taken in
        self.series: defaultdict[str, CurveType] = defaultdict(kind)

    def refresh(self) -> None:
        """Take in what has been logged since the last call. After an OSError, the next call goes on from there."""
        for block in self.unread_blocks():
            self.take_in(block)

    def unread_blocks(self, longest_line: int | None = None) -> Iterator[Block]:
        """Yield the blocks that lie past `offset`. Each must be taken in before the next is asked for."""
        if journal.has_a_whole_block(self.path, self.offset):
            # Part of the first block may have been taken in already. Doing that part again gives the same values.
            yield from columns.read_blocks(self.path, self.offset)
        while block := journal.read_block(self.path, self.offset, longest_line):
            yield block

    def take_in(self, block: Block) -> None:
        if block.rewind is not None:
            for curve in self.series.values():
                curve.drop_after(block.rewind)
        for table in block.tables:
            for name, column in table.columns():
                self._merge(name, column)
        self.offset = block.end

    def _merge(self, name: str, column: Series) -> None:
        self.series[name].merge(column)
