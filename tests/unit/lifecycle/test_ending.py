"""What becomes of a run after an attempt, and of its checkpoints."""

import pytest

from notebook_slurm.lifecycle import retention
from notebook_slurm.lifecycle.ending import AfterSigterm, Ending, events_of, settle
from notebook_slurm.lifecycle.events import AttemptEnded, CheckpointDropped, Note
from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.lifecycle.states import Cause, Outcome, State
from tests.support.histories import declared, ended, history_of, saved, started, submitted

RUNNING = (submitted(), started())
REQUEUED_ONCE = (submitted(max_requeues=1), started(), ended(Outcome.REQUEUING, Cause.TIME_LIMIT), started(2))


def settled(events, outcome, cause=Cause.NONE, future=AfterSigterm.SCHEDULER_DECIDES, kind=Kind.FIT, **details):
    history = history_of(*events, kind=kind)
    return settle(history, Ending(len(history.attempts), outcome, cause, **details), future)


@pytest.mark.parametrize(
    ("future", "outcome", "needs_new_job"),
    [
        (AfterSigterm.SCHEDULER_DECIDES, Outcome.TERMINATED, False),
        (AfterSigterm.REQUEUE, Outcome.REQUEUING, False),
        (AfterSigterm.NEW_JOB, Outcome.REQUEUING, True),
        (AfterSigterm.NOTHING, Outcome.PAUSED, False),
    ],
)
def test_what_follows_sigterm_depends_on_the_future_of_the_job(future, outcome, needs_new_job):
    ending = settled(RUNNING, Outcome.TERMINATED, Cause.PREEMPTED, future)
    assert (ending.outcome, ending.needs_new_job) == (outcome, needs_new_job)


@pytest.mark.parametrize("cause", [Cause.TIME_LIMIT, Cause.SESSION_ENDED])
def test_work_that_cannot_save_is_not_started_again(cause):
    ending = settled(RUNNING, Outcome.TERMINATED, cause, AfterSigterm.NEW_JOB, Kind.FUNCTION)
    assert (ending.outcome, ending.reason) == (Outcome.FAILED, f"{cause}, with no way to save")


@pytest.mark.parametrize("outcome", [Outcome.REQUEUING, Outcome.COMPLETED])
def test_a_cancel_that_the_leader_has_heard_of_stands(outcome):
    assert settled([*RUNNING, declared(State.CANCELLED)], outcome).outcome is Outcome.TERMINATED


def test_the_time_limit_pauses_a_run_that_has_used_up_its_requeues():
    ending = settled(REQUEUED_ONCE, Outcome.REQUEUING, Cause.TIME_LIMIT)
    assert (ending.outcome, ending.reason) == (Outcome.PAUSED, "it reached the time limit after 1 requeues")


def test_the_user_can_requeue_a_run_that_has_used_up_its_requeues():
    assert settled(REQUEUED_ONCE, Outcome.REQUEUING, Cause.REQUEUE_ASKED).outcome is Outcome.REQUEUING


def test_a_resume_gives_a_run_its_requeues_back():
    events = [*REQUEUED_ONCE, submitted(2, max_requeues=1), started(3, submission=2)]
    assert settled(events, Outcome.REQUEUING, Cause.TIME_LIMIT).outcome is Outcome.REQUEUING


def test_new_options_need_a_new_job():
    assert settled(RUNNING, Outcome.REQUEUING, Cause.REQUEUE_ASKED, options={"time": "2h"}).needs_new_job


def test_a_fit_drops_what_it_needed_for_resuming_only_after_its_completion_is_recorded():
    events = events_of(history_of(*RUNNING, saved(1, keep=True), saved(2)), Ending(1, Outcome.COMPLETED))
    assert [type(event) for event in events] == [Note, AttemptEnded, CheckpointDropped]
    assert events[-1].checkpoint == "step-2"


def test_a_stopped_fit_keeps_its_checkpoints():
    events = events_of(history_of(*RUNNING, saved(2)), Ending(1, Outcome.STOPPED))
    assert [type(event) for event in events] == [Note, AttemptEnded]


def test_the_last_two_checkpoints_stay_and_so_do_those_that_were_asked_for():
    checkpoints = [saved(1, keep=True), saved(2), saved(3), saved(4), saved(5, keep=True, resumable=False)]
    assert [checkpoint.step for checkpoint in retention.surplus(checkpoints)] == [2]


def test_a_kept_checkpoint_goes_once_it_is_replaced():
    checkpoints = [saved(1, keep=True), saved(2, keep=True, replaces=["step-1"])]
    assert [checkpoint.step for checkpoint in retention.surplus(checkpoints)] == [1]
