"""Works out how an attempt ended, from what its leader knows once the ranks have exited."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from notebook_slurm.lifecycle.controls import NOTHING_TO_KEEP
from notebook_slurm.lifecycle.ending import Ending
from notebook_slurm.lifecycle.leader.intent import Intent
from notebook_slurm.lifecycle.leader.interface import Setup
from notebook_slurm.lifecycle.leader.ranks import Ranks
from notebook_slurm.lifecycle.leader.saving import Save
from notebook_slurm.lifecycle.messages import Failure
from notebook_slurm.lifecycle.states import Cause, Outcome


@dataclass(frozen=True)
class Aftermath:
    setup: Setup
    ranks: Ranks
    intent: Intent | None
    last_save: Save | None  # the one after which the ranks were told to exit or to stop
    was_terminated: bool  # by SIGTERM, or by a cancel
    save_handler_has_run: bool  # the work's own, and so lately that the work may have exited because of it
    sigterm_handler_has_run: bool
    has_saved: bool  # in this attempt
    checkpoints: Collection[str]  # of this attempt and earlier ones
    last_save_error: str | None
    result: str | None

    def ending(self) -> tuple[Ending, str | None]:
        """Return how the attempt ended, and a line for the history if there is more to say."""
        intent = self.intent
        if self._has_work_finished:
            return self._completed_if_result_exists(), None
        if self._was_told_to_exit and (error := self.ranks.first_own_error()):
            return self._after_error_in_handler(error)
        if intent and (self.last_save or self._was_told_to_exit):
            return self._as_intended(intent), None
        if intent and self.was_terminated:
            return self._as_intended(intent), f"{intent.cause}: ended without a new checkpoint"
        if self._was_told_to_exit:
            return self._ending_with(Outcome.REQUEUING, Cause.CHECKPOINT_ASKED, "it exited after saving"), None
        return self._unintended()

    @property
    def _was_told_to_exit(self) -> bool:
        """Whether a signal told the work to save or to end. However it then exits, it has not finished."""
        if self.save_handler_has_run or self.sigterm_handler_has_run:
            return True
        # Where Slurm signals every process, a handler can end the work before the leader has heard of it.
        return (
            self.was_terminated
            and self.ranks.have_all_returned
            and self.ranks.may_have_handled_sigterm
            and not self.setup.traits.hosts_runs
        )

    @property
    def _has_work_finished(self) -> bool:
        # A save that was needless never reached the work, so it is not why the work returned.
        was_cut_short = self.last_save is not None and not self.last_save.was_needless
        return self.ranks.have_all_returned and not self._was_told_to_exit and not was_cut_short

    def _after_error_in_handler(self, error: Failure) -> tuple[Ending, str | None]:
        """The work may have crashed as it saved, or raised an error in order to exit after saving. Nobody can tell."""
        if self.intent is None or self.intent.outcome is Outcome.STOPPED:
            return self._failed(error), None
        remark = f"the work raised {error.reason} after its signal, so it may not have saved"
        return replace(self._as_intended(self.intent), has_saved=False), remark

    def _completed_if_result_exists(self) -> Ending:
        traits = self.setup.traits
        exists = self.result in self.checkpoints if traits.result_is_model else self.result is not None
        if exists or not traits.must_leave_result:
            return self._ending_with(Outcome.COMPLETED)
        why = self.last_save_error or "no rank reported it"
        return self._ending_with(Outcome.FAILED, Cause.RESULT_NOT_SAVED, f"its result could not be saved ({why})")

    def _as_intended(self, intent: Intent) -> Ending:
        ending = replace(self._ending_with(intent.outcome, intent.cause, str(intent.cause)), options=intent.options)
        if intent.outcome is not Outcome.STOPPED:
            return ending
        if (failure := self.ranks.first_failure()) and not self._was_told_to_exit:
            return self._failed(failure)
        may_have_saved_by_itself_before = self.setup.save_signal is not None and self.setup.attempt > 1
        if ending.has_saved or self.checkpoints or may_have_saved_by_itself_before:
            return ending
        return self._ending_with(Outcome.CANCELLED, intent.cause, NOTHING_TO_KEEP)

    def _unintended(self) -> tuple[Ending, str | None]:
        for number, rank in enumerate(self.ranks.each):
            if not rank.joined:
                ending = self._ending_with(Outcome.FAILED, Cause.NEVER_STARTED, f"rank {number} never started")
                return replace(ending, absent_rank=number), None
        for rank in self.ranks.each:
            if rank.exit is None:
                reason = f"lost contact with {rank.host}"
                return self._ending_with(Outcome.REQUEUING, Cause.NODE_FAILURE, reason), reason
        if failure := self.ranks.first_failure():
            return self._failed(failure), None
        # The leader has killed the ranks itself, because the run has ended or has another job.
        return self._ending_with(Outcome.TERMINATED, Cause.CANCELLED, str(Cause.CANCELLED)), None

    def _failed(self, failure: Failure) -> Ending:
        return replace(self._ending_with(Outcome.FAILED, failure.cause, failure.reason), traceback=failure.traceback)

    def _ending_with(self, outcome: Outcome, cause: Cause = Cause.NONE, reason: str = "") -> Ending:
        has_saved = self.has_saved or self.save_handler_has_run
        return Ending(self.setup.attempt, outcome, cause, reason, has_saved=has_saved)
