"""Notices that another process has resumed or added a run, at the cost of one `stat` a file every few seconds."""

import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from notebook_slurm.client.watching.watcher import logging_errors
from notebook_slurm.store.files.lines import last_write

_SECONDS = 2


class ChangeDetector:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watched: dict[Callable[[], None], dict[Path, float]] = {}

    def watch(self, on_change: Callable[[], None], paths: Iterable[Path]) -> None:
        """Call `on_change` once, when one of them changes. This replaces its earlier paths."""
        seen = {path: last_write(path) for path in paths}
        with self._lock:
            if not self._watched:
                threading.Thread(target=self._keep_looking, name="notebook-slurm changes", daemon=True).start()
            self._watched[on_change] = seen

    def _keep_looking(self) -> None:
        while True:
            time.sleep(_SECONDS)
            for on_change, seen in list(self._watched.items()):
                with logging_errors("looking for changes"):
                    if any(last_write(path) != written for path, written in seen.items()):
                        self._watched[on_change] = {}
                        on_change()


change_detector = ChangeDetector()
