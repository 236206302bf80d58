"""Notices that another process has resumed or added a run, at the cost of one `stat` a file every few seconds."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from notebook_slurm.store.lines import last_write

_SECONDS = 2


class Sentry:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._posts: dict[Callable[[], None], dict[Path, float]] = {}

    def post(self, alarm: Callable[[], None], paths: Iterable[Path]) -> None:
        """Call `alarm` once, when one of them changes. This replaces its earlier paths."""
        seen = {path: last_write(path) for path in paths}
        with self._lock:
            if not self._posts:
                threading.Thread(target=self._keep_looking, name="notebook-slurm sentry", daemon=True).start()
            self._posts[alarm] = seen

    def _keep_looking(self) -> None:
        while True:
            time.sleep(_SECONDS)
            for alarm, seen in list(self._posts.items()):
                with suppress(OSError):
                    if any(last_write(path) != written for path, written in seen.items()):
                        self._posts[alarm] = {}
                        alarm()


sentry = Sentry()
