"""When the next periodic checkpoint is due, and when to save for the time limit."""

import math

from notebook_slurm.lifecycle.events import DeadlineKnown
from notebook_slurm.lifecycle.leader.interface import Context, DeadlineFound, FindDeadline

_SPARE_SECONDS = 10
_ANSWER_SECONDS = 2  # how long the save for the time limit waits to hear whether the limit still stands
_ASK_AGAIN_SECONDS = 30


class Clock:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._began = context.now
        self._deadline: float | None = None  # None until it is known, and infinite where there is no limit
        self._recorded_deadline: float | None = None
        self._counting_since: float | None = None
        self._asked_at = self._answered_at = -math.inf

    def _ask(self) -> None:
        self._asked_at = self._context.now
        self._context.do(FindDeadline())

    def advance(self) -> None:
        if self._deadline is None and self._context.now - self._asked_at > _ASK_AGAIN_SECONDS:
            self._ask()

    def hear(self, found: DeadlineFound) -> None:
        if found.deadline and found.deadline != self._recorded_deadline:
            self._recorded_deadline = found.deadline
            self._context.record(DeadlineKnown(found.deadline))
        self._answered_at = self._context.now
        self._deadline = math.inf if found.seconds_left is None else self._context.now + found.seconds_left

    def restart_interval(self) -> None:
        self._counting_since = self._context.now

    def checkpoint_is_due(self, longest_save: float) -> bool:
        every = self._context.setup.checkpoint_every
        if not every or self._counting_since is None:
            return False
        if self._deadline is not None and not longest_save:
            every = min(every, (self._deadline - self._began) / 3)  # so that a save is measured in time
        return self._context.now - self._counting_since >= every

    def has_time_for(self, seconds: float) -> bool:
        return self._deadline is None or self._context.now + seconds + _SPARE_SECONDS < self._deadline

    def limit_is_near(self, save_seconds: float) -> bool:
        """Return whether to save and requeue now.

        Slurm's own warning is fixed at submission, while this follows how long saves turn out to take.
        """
        if self._deadline is None or self._deadline == math.inf:
            return False
        now = self._context.now
        near_since = self._deadline - min(2 * save_seconds + _SPARE_SECONDS, (self._deadline - self._began) / 2)
        if now < near_since:
            return False
        if self._answered_at >= near_since:
            return True
        if self._asked_at < near_since:
            self._ask()  # an administrator may have extended the limit
        return now - self._asked_at > _ANSWER_SECONDS
