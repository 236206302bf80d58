"""All of a run's curves in a fixed amount of memory, and `outlines.jsonl`, which saves reading them from the start.

That file has a line with the offset in the journal that it reaches, and then a line for each metric.
"""

import json
from contextlib import suppress
from pathlib import Path

import msgspec

from notebook_slurm.store.files.fresh import read_fresh, refresh_size
from notebook_slurm.store.folder import RunFolder, whole_file
from notebook_slurm.store.metrics import journal
from notebook_slurm.store.metrics.reader import Metrics
from notebook_slurm.store.metrics.series import Series
from notebook_slurm.store.metrics.thinning import POINTS_PER_STRETCH, STRETCHES, Outline

# All outlines together hold about this many points, so with over 341 metrics each is kept in less detail.
_MOST_POINTS = 1 << 19
_FEWEST_STRETCHES = 4
# Losses are what the panel shows first, so this many of them keep their full detail.
_DETAILED_LOSSES = 32
_DAMAGED = (msgspec.MsgspecError, ValueError, KeyError, TypeError, AttributeError, OverflowError)


class _FirstLine(msgspec.Struct):
    offset: int
    metric_count: int


class _SavedOutline(msgspec.Struct):
    name: str
    columns: tuple[bytes, bytes, bytes, bytes]

    def __post_init__(self) -> None:
        if len(set(map(len, self.columns))) != 1:
            raise ValueError("An outline's columns must have one length.")


def saved_outlines(folder: RunFolder) -> Path:
    return folder.path / "outlines.jsonl"


class Outlines(Metrics[Outline]):
    """An outline of each of a run's metrics."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder.metrics, Outline)
        self._folder = folder
        self._stretches = STRETCHES
        self._detailed: set[str] = set()

    def latest(self) -> dict[str, float]:
        """Return each metric's value at its last step."""
        return {name: outline.values[-1] for name, outline in self.series.items() if outline}

    def refresh(self) -> None:
        if self.offset == 0 and journal.has_a_whole_block(self.path, 0):
            # What cannot be loaded is read from the journal, which raises if the disk is really failing.
            with suppress(OSError):
                if not self.load():
                    self._load_format_2()
        super().refresh()

    def load(self) -> bool:
        """Start from the outlines that the job has saved. Return False if they are missing or damaged."""
        try:
            with saved_outlines(self._folder).open("rb") as file:
                refresh_size(file.fileno())
                first = msgspec.json.decode(file.readline(), type=_FirstLine)
                saved = map(msgspec.json.Decoder(_SavedOutline).decode, file)
                outlines = {each.name: Outline(each.columns) for each in saved}
        except (FileNotFoundError, *_DAMAGED):
            return False
        if len(outlines) != first.metric_count:
            return False
        self._start_from(outlines, first.offset)
        return True

    def _load_format_2(self) -> None:
        """Start from the `outlines.json` of an earlier release, unless it is damaged."""
        with suppress(*_DAMAGED):
            saved = json.loads(read_fresh(self._folder.outlines))
            outlines = {
                name: Outline(zip(*points, strict=True)) if points else Outline()
                for name, points in saved["series"].items()
            }
            self._start_from(outlines, int(saved["offset"]))

    def _start_from(self, outlines: dict[str, Outline], offset: int) -> None:
        for name, outline in outlines.items():
            self._add(name, outline)
        self.offset = offset

    def save(self) -> int:
        """Write the outlines for other readers to start from, and return the file's size. Only the job does this."""
        with whole_file(saved_outlines(self._folder)) as part, part.open("wb") as file:
            file.write(msgspec.json.encode(_FirstLine(self.offset, len(self.series))) + b"\n")
            for name, outline in self.series.items():
                steps, values, means, weights = map(bytes, outline.columns)
                file.write(msgspec.json.encode(_SavedOutline(name, (steps, values, means, weights))) + b"\n")
            return file.tell()

    def _merge(self, name: str, column: Series) -> None:
        if name not in self.series:
            self._add(name, Outline())
        self.series[name].merge(column)
        self._thin_if_long(name)

    def _add(self, name: str, outline: Outline) -> None:
        self.series[name] = outline
        if "loss" in name.lower() and len(self._detailed) < _DETAILED_LOSSES:
            self._detailed.add(name)
        most_points = len(self.series) * self._stretches * POINTS_PER_STRETCH
        if most_points > _MOST_POINTS and self._stretches > _FEWEST_STRETCHES:
            self._stretches //= 2
            for each in self.series:
                self._thin_if_long(each)

    def _thin_if_long(self, name: str) -> None:
        stretches = STRETCHES if name in self._detailed else self._stretches
        if len(self.series[name]) > stretches * POINTS_PER_STRETCH:
            self.series[name] = self.series[name].thinned(stretches)
