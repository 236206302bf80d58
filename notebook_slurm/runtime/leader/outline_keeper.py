"""Keeps a run's metrics quick to read while it runs."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from notebook_slurm.store.folder import RunFolder
from notebook_slurm.store.metrics.indexing import Indexer, TooLarge

_POLL_SECONDS = 1


def keep_outlines(folder: RunFolder, note: Callable[[str], None]) -> None:
    """Start a thread that writes the metrics' outlines and columns. If it must stop, it says so through `note`."""

    def keep_indexing() -> None:
        indexer = Indexer(folder)
        while True:
            time.sleep(_POLL_SECONDS)
            # A failing disk loses nothing here: readers turn to the journal, and the next round tries again.
            with suppress(OSError):
                try:
                    indexer.catch_up()
                except TooLarge as reason:
                    note(f"The metrics are all kept, but will be slow to open, because {reason}.")
                    return

    threading.Thread(target=keep_indexing, name="outlines", daemon=True).start()
