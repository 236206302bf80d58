"""`metrics.jsonl`, the append-only file that has all that a run has logged.

Each line stands alone, so a torn or damaged line loses only itself. Lines of every format can follow one another, as
they do when a run from an earlier release is resumed.
"""

import json
import os
import time
from collections import defaultdict
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from notebook_slurm.store.files.fresh import refresh_size
from notebook_slurm.store.metrics.series import Series
from notebook_slurm.store.metrics.tables import Block, Table, tables_of

BLOCK_BYTES = 1 << 20  # how much of the journal is read at a time
STEPS = range(-(2**62), 2**62)  # those that a column can hold, with room to count on from the last
_UNREADABLE = (msgspec.MsgspecError, ValueError, RecursionError)
_READ_PAUSES = (0.01, 0.1)  # seconds before each further try of a read that has failed


class ProgressReport(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """How far the work has come, as far as it knows."""

    step: int
    # A Trainer takes limits such as `max_steps=1e4`, so earlier releases have written floats here.
    total_steps: int | float | None = None
    epoch: int | None = None  # counts from 1
    total_epochs: int | float | None = None
    unit: Literal["step", "trial"] = "step"  # what `step` and `total_steps` count


class Heading(msgspec.Struct, omit_defaults=True, gc=False):
    """All that a line holds apart from its values."""

    time: float | None = None
    progress: ProgressReport | None = None
    rewind: int | None = None  # the values after this step are dropped, because that work is done again


class Line(Heading, omit_defaults=True, gc=False):
    tables: list[Table] = []
    series: dict[str, list[tuple[int, float]]] = {}  # the steps and values of formats 1 and 2


class LineTooLong(Exception):
    """A line is longer than its reader is willing to hold."""


_encoder = msgspec.json.Encoder(enc_hook=lambda number: number.item())  # a user's total may be a NumPy number
Kind = TypeVar("Kind", bound=Heading)


def encode(line: Line) -> bytes:
    return _encoder.encode(line) + b"\n"


def decode(data: bytes, kind: type[Kind]) -> list[Kind]:
    """Return the lines in `data`, without those that are torn or damaged."""
    decode_line, lines = msgspec.json.Decoder(kind).decode, []
    for text in data.split(b"\n"):
        try:
            lines.append(decode_line(text))
        except _UNREADABLE:
            if (line := _decode_older(text, kind)) is not None:
                lines.append(line)
    return lines


def _decode_older(text: bytes, kind: type[Kind]) -> Kind | None:
    """Read a line of format 1 or 2, which may hold `NaN` or an empty progress. Return None if it is damaged."""
    try:
        fields = json.loads(text)
        if isinstance(fields, dict) and not fields.get("progress"):
            fields["progress"] = None
        return msgspec.convert(fields, kind)
    except _UNREADABLE:
        return None


def append(path: Path, data: bytes) -> None:
    """Add whole lines. Closing the file is what shows them to other hosts."""
    with path.open("a+b") as file:
        refresh_size(file.fileno())
        size = file.seek(0, os.SEEK_END)
        # A writer that was killed or ran out of space may have left half a line.
        if size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n":
            data = b"\n" + data
        file.write(data)


def read(path: Path, start: int, count: int, from_end: bool = False) -> tuple[int, bytes]:
    """Return an offset and the bytes there: the first or the last `count` of those that lie past `start`.

    A read that fails is tried again, since opening the file anew cures a stale NFS handle. After that it raises.
    """
    for pause in _READ_PAUSES:
        try:
            return _read_once(path, start, count, from_end)
        except OSError:
            time.sleep(pause)
    return _read_once(path, start, count, from_end)


def _read_once(path: Path, start: int, count: int, from_end: bool) -> tuple[int, bytes]:
    try:
        with open(path, "rb") as file:
            refresh_size(file.fileno())
            size = os.fstat(file.fileno()).st_size
            if from_end:
                start = max(start, size - count)
            file.seek(start)
            return start, file.read(max(min(count, size - start), 0))
    except FileNotFoundError:  # the run has been deleted
        return start, b""


def has_a_whole_block(path: Path, start: int) -> bool:
    """Return whether at least `BLOCK_BYTES` of the journal lie past `start`."""
    return bool(read(path, start + BLOCK_BYTES - 1, 1)[1])


def read_block(path: Path, start: int, longest_line: int | None = None) -> Block | None:
    """Return the effect of the next `BLOCK_BYTES` or so from `start`, or None if no whole line is there yet."""
    count = BLOCK_BYTES
    while True:
        _, data = read(path, start, count)
        whole, newline, _ = data.rpartition(b"\n")
        if newline:
            return _combine(decode(whole, Line), end=start + len(whole) + 1)
        if len(data) < count:
            return None
        count *= 2
        if longest_line is not None and count > longest_line:
            raise LineTooLong


def _combine(lines: list[Line], end: int) -> Block:
    rewind = None
    series: defaultdict[str, Series] = defaultdict(Series)
    # Formats 1 and 2 often have one point to a line, so their points are gathered and converted together.
    points: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)

    def convert_points() -> None:
        for name, gathered in points.items():
            try:
                series[name].merge(_series_of(gathered))
            except OverflowError:  # a step that no column can hold loses only its own value
                series[name].merge(_series_of([point for point in gathered if point[0] in STEPS]))
        points.clear()

    for line in lines:
        if points and (line.tables or line.rewind is not None):
            convert_points()
        if line.rewind is not None:
            rewind = line.rewind if rewind is None else min(rewind, line.rewind)
            for each in series.values():
                each.drop_after(line.rewind)
        for name, more in line.series.items():
            points[name] += more
        for table in line.tables:
            for name, column in table.columns():
                series[name].merge(column)
    convert_points()
    return Block(end, rewind, tables_of(series.items()))


def _series_of(points: list[tuple[int, float]]) -> Series:
    return Series.from_logged([step for step, _ in points], [value for _, value in points])
