"""Metrics as columns of bytes, which is how both the journal and the columns file hold them."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

import msgspec

from notebook_slurm.store.metrics.series import Series

_NUMBER_BYTES = 8


class Table(msgspec.Struct, gc=False):
    """Metrics that have values at the same steps."""

    names: list[str]
    # Views, so that decoding a block of the columns file copies none of its numbers.
    steps: memoryview  # 64-bit integers, in rising order
    values: memoryview  # 64-bit floats: all of the first name's, then all of the second's, and so on

    def __post_init__(self) -> None:
        if len(self.steps) % _NUMBER_BYTES or len(self.values) != len(self.steps) * len(self.names):
            raise ValueError("A table must have one value for each name and step.")

    def columns(self) -> Iterator[tuple[str, Series]]:
        """Yield each name with its values. They share one array of steps, which must not be changed."""
        steps, size = array("q"), len(self.steps)
        steps.frombytes(self.steps)
        for place, name in enumerate(self.names):
            values = array("d")
            values.frombytes(self.values[place * size : (place + 1) * size])
            yield name, Series(steps, values)


def tables_of(columns: Iterable[tuple[str, Series]]) -> list[Table]:
    """Return the columns as tables. Only neighbours share a table, so that the names keep their order."""
    tables = []
    for steps, group in groupby(columns, key=lambda column: column[1].steps):
        names, series = zip(*group, strict=True)
        values = b"".join(each.values for each in series)
        tables.append(Table(list(names), memoryview(steps.tobytes()), memoryview(values)))
    return tables


@dataclass(frozen=True)
class Block:
    """The net effect of a part of the journal: drop what lies after the step `rewind`, then add `tables`."""

    end: int  # the offset in the journal at which that part ends
    rewind: int | None
    tables: list[Table]
