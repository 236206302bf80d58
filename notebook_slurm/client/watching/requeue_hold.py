"""Lifts the two-minute hold that Slurm puts on a job that we have requeued."""

import time
from contextlib import suppress

from notebook_slurm.backends.slurm_tools import commands
from notebook_slurm.errors import SlurmError
from notebook_slurm.lifecycle.events import Attempt
from notebook_slurm.lifecycle.history import History
from notebook_slurm.lifecycle.states import Outcome
from notebook_slurm.lifecycle.status import JobState, JobView

_LONGEST_HOLD_SECONDS = 600


class RequeueHold:
    def __init__(self, history: History) -> None:
        self._history = history
        self._lifted_after = 0  # the number of the last attempt whose hold has been dealt with
        self._first_seen: dict[int, float] = {}

    def _requeued_attempt(self) -> Attempt | None:
        attempt = self._history.attempt
        is_requeued = attempt and attempt.ended and attempt.ended.outcome is Outcome.REQUEUING
        is_ours_to_lift = self._history.submission.options["lift_requeue_hold"]
        return attempt if attempt and is_requeued and is_ours_to_lift and attempt.number != self._lifted_after else None

    @property
    def awaits_lifting(self) -> bool:
        return self._requeued_attempt() is not None

    def lift_if_due(self, job: JobView) -> None:
        """Let the job start at once, if we requeued it and it now waits only for Slurm's delay."""
        attempt = self._requeued_attempt()
        if attempt is None or job.restarts <= attempt.restart:
            return
        first_seen = self._first_seen.setdefault(attempt.number, time.monotonic())
        # While the job is still COMPLETING, Slurm accepts the change and then loses it.
        if job.state is not JobState.PENDING:
            return
        # A job that restarts within the second in which it was killed fails: "Job credential revoked".
        time.sleep(max(0, first_seen + 1 - time.monotonic()))
        with suppress(SlurmError):  # the next query tries again
            # Any other reason, or a much later start, is a hold that somebody asked for.
            if job.reason == "BeginTime" and (job.start or 0) < time.time() + _LONGEST_HOLD_SECONDS:
                commands.lift_requeue_hold(job.id, self._history.submission.cluster)
            self._lifted_after = attempt.number
