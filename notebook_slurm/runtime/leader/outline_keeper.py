"""Keeps the outlines of a run's metrics up to date while it runs."""

import threading
import time
from contextlib import suppress

from notebook_slurm.store.folder import RunFolder
from notebook_slurm.store.outlines import Outlines

_FIRST_SECONDS = 1


def keep_outlines(folder: RunFolder) -> None:
    """So that whoever attaches later need not read every metric that was logged."""

    def keep_reading() -> None:
        time.sleep(_FIRST_SECONDS)
        outlines = Outlines(folder)
        while True:
            with suppress(OSError):
                outlines.refresh()
            time.sleep(_FIRST_SECONDS)

    threading.Thread(target=keep_reading, name="outlines", daemon=True).start()
