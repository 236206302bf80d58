"""Keeps the columns and the outlines up to date with the journal, in a bounded amount of memory."""

import time

from notebook_slurm.store.folder import RunFolder
from notebook_slurm.store.metrics import journal
from notebook_slurm.store.metrics.columns import ColumnsWriter
from notebook_slurm.store.metrics.names import MOST_NAMES
from notebook_slurm.store.metrics.outlines import Outlines
from notebook_slurm.store.metrics.tables import Block

# The writer keeps within both. Only a journal of an earlier release, or attempts that each log other names, go past.
_LONGEST_LINE = 4 << 20
_MOST_OUTLINES = 2 * MOST_NAMES
_SECONDS_BETWEEN_SAVES = 1


class TooLarge(Exception):
    """The journal cannot be indexed in bounded memory. Readers still get all of it, but more slowly."""


class Indexer:
    """Only the leader has one. It writes nothing for a run whose journal is small enough to read at once."""

    def __init__(self, folder: RunFolder) -> None:
        self._journal = folder.metrics
        self._columns: ColumnsWriter | None = None
        self._outlines = Outlines(folder)
        self._next_save = 0  # the offset in the journal from which the outlines are saved again

    def catch_up(self) -> None:
        """Index every whole block that is new. After an OSError, the next call goes on from there."""
        if self._columns is None:
            if not journal.has_a_whole_block(self._journal, 0):
                return
            if self._outlines.offset == 0 and self._outlines.load():
                self._next_save = self._outlines.offset + 1
            self._columns = ColumnsWriter(self._journal)
        try:
            self._catch_up_outlines(self._columns.end)
            self._index_new_blocks(self._columns)
        except journal.LineTooLong:
            raise TooLarge(f"{self._journal.name} has a line of more than {_LONGEST_LINE >> 20} MB") from None
        except FileNotFoundError:  # someone has deleted the columns, so they are written anew
            self._columns = None
            raise
        self._save_outlines_if_due()

    def _catch_up_outlines(self, end: int) -> None:
        """Outlines are saved less often than columns, so an attempt finds them behind."""
        blocks = self._outlines.unread_blocks(_LONGEST_LINE)
        while self._outlines.offset < end and (block := next(blocks, None)):
            self._outline(block)

    def _index_new_blocks(self, columns: ColumnsWriter) -> None:
        # The outlines are saved on the way too, since the work may log faster than this can follow.
        save_time = time.monotonic() + _SECONDS_BETWEEN_SAVES
        while journal.has_a_whole_block(self._journal, columns.end):
            if (block := journal.read_block(self._journal, columns.end, _LONGEST_LINE)) is None:
                return
            columns.add(block)
            if block.end > self._outlines.offset:
                self._outline(block)
            if time.monotonic() > save_time:
                self._save_outlines_if_due()
                save_time = time.monotonic() + _SECONDS_BETWEEN_SAVES

    def _outline(self, block: Block) -> None:
        names = {name for table in block.tables for name in table.names}
        if len(self._outlines.series) + len(names.difference(self._outlines.series)) > _MOST_OUTLINES:
            raise TooLarge(f"the run has logged more than {_MOST_OUTLINES:,} different metrics")
        self._outlines.take_in(block)

    def _save_outlines_if_due(self) -> None:
        # Waiting for the journal to grow by their own size keeps large outlines from taking most of the disk's time.
        if self._outlines.offset >= self._next_save:
            size = self._outlines.save()
            self._next_save = self._outlines.offset + size
