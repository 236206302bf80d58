"""When the next periodic checkpoint is due, and when to save for the time limit."""

import time
from contextlib import suppress

from notebook_slurm.backends.slurm import commands
from notebook_slurm.config import values
from notebook_slurm.errors import SlurmError
from notebook_slurm.runtime.leader.journal import Journal

_SPARE_SECONDS = 10


class Clock:
    def __init__(self, journal: Journal, deadline: float | None) -> None:
        self._journal = journal
        self._history = journal.history
        self._every = values.seconds(self._history.submission.options["checkpoint_every"])
        self._began = self._history.attempts[-1].time
        self._deadline: float | None = None
        self._counting_since: float | None = None
        self.set_deadline(deadline)

    def set_deadline(self, deadline: float | None) -> None:
        if deadline and deadline != self._deadline:
            self._deadline = deadline
            self._journal("deadline", deadline=deadline)

    def restart_interval(self) -> None:
        self._counting_since = time.monotonic()

    def checkpoint_is_due(self) -> bool:
        every = self._every
        if self._deadline and not self._history.longest_save:
            every = min(every, (self._deadline - self._began) / 3)  # so that a save is measured in time
        return bool(every and self._counting_since and time.monotonic() - self._counting_since >= every)

    def _is_near(self) -> bool:
        if self._deadline is None:
            return False
        options = self._history.submission.options
        needed = values.seconds(options["save_grace"]) if "save_signal" in options else self._history.longest_save
        return time.time() >= self._deadline - min(2 * needed + _SPARE_SECONDS, (self._deadline - self._began) / 2)

    def limit_is_near(self) -> bool:
        """Slurm's own warning is fixed at submission; this one follows how long saves turn out to take."""
        if self._is_near() and not self._history.submission.local:
            self.set_deadline(slurm_deadline(self._journal))  # an admin may have extended it
        return self._is_near()


def slurm_deadline(journal: Journal) -> float | None:
    with suppress(SlurmError):
        return commands.own_job(journal.history.attempts[-1].job_id).end
    return None
