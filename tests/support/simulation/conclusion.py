"""Carries out the end of an attempt. It follows runtime/conclusion.py and backends/slurm/backend.py."""

from dataclasses import replace

from notebook_slurm.errors import SlurmError
from notebook_slurm.lifecycle import ending as rules
from notebook_slurm.lifecycle.controls import Replacement
from notebook_slurm.lifecycle.ending import AfterSigterm
from notebook_slurm.lifecycle.events import CheckpointDropped
from notebook_slurm.lifecycle.states import Cause, Outcome
from notebook_slurm.lifecycle.status import JobState
from tests.support.simulation.conditions import patiently, sleep
from tests.support.simulation.submitting import submit


class Conclusion:
    def __init__(self, world, job, journal, attempt):
        self._world, self._job, self._journal, self._attempt = world, job, journal, attempt
        self._history = journal.history

    def carry_out(self, ending):
        """Return the status that the tasks exit with."""
        history, journal = self._history, self._journal
        yield from patiently(journal.write_and_read)
        if history.submission.number != self._attempt.submission:
            return 0
        yield
        ending = rules.settle(history, ending, self._after_sigterm(ending.cause))
        if ending.outcome is Outcome.REQUEUING:
            ending = yield from self._go_on(ending)
            yield
        events = rules.events_of(history, ending)
        dropped = [history.checkpoints[each.checkpoint] for each in events if isinstance(each, CheckpointDropped)]
        journal.record(*events)
        journal.delete([name for checkpoint in dropped for name in checkpoint.files])
        yield from patiently(journal.write_and_read)
        return int(ending.outcome is Outcome.FAILED)

    def _after_sigterm(self, cause):
        if cause is Cause.TIME_LIMIT:
            return AfterSigterm.NEW_JOB
        if cause is Cause.PREEMPTED and self._job.is_in_grace_time:
            return AfterSigterm.REQUEUE if self._world.scheduler.site_requeues else AfterSigterm.NOTHING
        return AfterSigterm.SCHEDULER_DECIDES

    def _go_on(self, ending):
        while not self._history.declared_end:
            try:
                return (yield from self._try_to_go_on(ending))
            except SlurmError as error:
                if not error.is_temporary:
                    return rules.without_a_successor(ending, str(error))
            except OSError:
                pass  # it is patient with the storage too
            yield from sleep(3)
            self._journal.catch_up()
        return replace(ending, outcome=Outcome.TERMINATED)

    def _try_to_go_on(self, ending):
        job, history, attempt = self._job, self._history, self._attempt
        if not ending.needs_new_job:
            self._world.scheduler.require_controller()
            if job.restarts > attempt.restart:
                return ending
            if job.state is JobState.RUNNING:
                try:
                    self._world.scheduler.requeue(job)
                    return ending
                except SlurmError:
                    pass  # a new job takes its place
            elif job.logged_cause is not Cause.TIME_LIMIT:
                return replace(ending, outcome=Outcome.TERMINATED)
        options = ending.options or history.submissions[attempt.submission].options
        replacement = Replacement(attempt.submission, len(history.attempts), is_resume=False)
        if (yield from submit(self._world, history, options, replacement)) is None:
            return replace(ending, outcome=Outcome.TERMINATED)
        return replace(ending, needs_new_job=True)
