"""A run's state, from its history and the scheduler's word."""

import pytest

from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.lifecycle.states import Cause, Outcome, State
from notebook_slurm.lifecycle.status import JobState, JobView, Status, current_status, infer_end
from tests.support.histories import declared, ended, history_of, started, submitted

RUNNING = (submitted(), started())


def state_of(*events, job=None):
    return current_status(history_of(*events), job).state


def inferred(*events, job_state=None, logged_cause=None, may_be_late=False, kind=Kind.FIT):
    job = job_state and JobView("101", job_state)
    status = infer_end(history_of(*events, kind=kind), job, logged_cause, may_be_late)
    return status and (status.state, status.cause)


def test_a_run_that_waits_for_the_successor_of_its_job_is_requeuing():
    assert state_of(*RUNNING, submitted(2, continues=1)) is State.REQUEUING


def test_a_resumed_run_that_is_moved_to_another_job_is_still_pending():
    assert state_of(*RUNNING, ended(Outcome.PAUSED), submitted(2), submitted(3, continues=2)) is State.PENDING


def test_a_job_that_slurm_has_requeued_is_running_while_its_attempt_may_be_saving():
    assert state_of(*RUNNING, job=JobView("101", JobState.COMPLETING, restarts=1)) is State.RUNNING


def test_a_job_that_slurm_has_requeued_is_requeuing_once_its_attempt_has_ended():
    job = JobView("101", JobState.COMPLETING, restarts=1)
    assert state_of(*RUNNING, ended(Outcome.TERMINATED), job=job) is State.REQUEUING


def test_a_job_that_is_back_in_the_queue_is_requeuing_though_its_attempt_left_no_word():
    assert state_of(*RUNNING, job=JobView("101", JobState.PENDING, restarts=1)) is State.REQUEUING


def test_a_suspended_job_is_running():
    status = current_status(history_of(*RUNNING), JobView("101", JobState.SUSPENDED))
    assert (status.state, status.reason) == (State.RUNNING, "suspended by Slurm")


def test_a_cancel_beats_the_leaders_pause():
    assert state_of(*RUNNING, ended(Outcome.PAUSED), declared(State.CANCELLED)) is State.CANCELLED


def test_a_completion_beats_a_cancel_that_crossed_with_it():
    assert state_of(*RUNNING, declared(State.CANCELLED), ended(Outcome.COMPLETED)) is State.COMPLETED


def test_the_leaders_late_word_beats_what_others_concluded():
    assert state_of(*RUNNING, declared(State.FAILED, by_user=False), ended(Outcome.PAUSED)) is State.PAUSED


def test_a_recorded_end_beats_an_inferred_one():
    history = history_of(*RUNNING, ended(Outcome.COMPLETED))
    assert current_status(history, inferred_end=Status(State.FAILED)).state is State.COMPLETED


@pytest.mark.parametrize(
    ("job_state", "end"),
    [
        (JobState.CANCELLED, (State.CANCELLED, Cause.CANCELLED)),
        (JobState.TIMEOUT, (State.PAUSED, Cause.TIME_LIMIT)),
        (JobState.PREEMPTED, (State.PAUSED, Cause.PREEMPTED)),
        (JobState.NODE_FAIL, (State.PAUSED, Cause.NODE_FAILURE)),
        (JobState.OUT_OF_MEMORY, (State.FAILED, Cause.OUT_OF_MEMORY)),
        (JobState.FAILED, (State.FAILED, Cause.JOB_DIED)),
        (JobState.COMPLETED, (State.FAILED, Cause.JOB_DIED)),
    ],
)
def test_slurms_word_says_how_a_run_ended_that_left_none(job_state, end):
    assert inferred(*RUNNING, job_state=job_state) == end


def test_interrupted_work_that_cannot_save_has_failed():
    assert inferred(*RUNNING, job_state=JobState.PREEMPTED, kind=Kind.FUNCTION) == (State.FAILED, Cause.PREEMPTED)


@pytest.mark.parametrize("job_state", [None, JobState.COMPLETED])
def test_nothing_is_inferred_while_the_jobs_own_word_may_still_arrive(job_state):
    assert inferred(*RUNNING, job_state=job_state, may_be_late=True) is None


def test_the_log_says_how_a_job_ended_that_slurm_has_forgotten():
    assert inferred(*RUNNING, logged_cause=Cause.CANCELLED) == (State.CANCELLED, Cause.CANCELLED)


def test_a_run_whose_job_vanished_between_attempts_is_paused():
    assert inferred(*RUNNING, ended(Outcome.REQUEUING)) == (State.PAUSED, Cause.JOB_DIED)


def test_a_run_whose_job_vanished_before_any_attempt_never_started():
    assert inferred(submitted()) == (State.FAILED, Cause.NEVER_STARTED)
