"""Whether a job may begin an attempt, and from where."""

from notebook_slurm.lifecycle import starting
from notebook_slurm.lifecycle.events import Interruption
from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.lifecycle.states import Cause, Outcome, State
from tests.support.histories import declared, ended, history_of, saved, started, submitted

THREE_LOST_ATTEMPTS = (submitted(), started(1), started(2), started(3))


def three_attempts_ending(cause, has_saved):
    return [event for n in (1, 2, 3) for event in (started(n), ended(Outcome.REQUEUING, cause, n, has_saved))]


def test_only_the_runs_current_job_is_wanted():
    history = history_of(submitted(), submitted(2, continues=1))
    assert [starting.is_wanted(history, number) for number in (1, 2)] == [False, True]


def test_the_job_of_a_cancelled_run_is_not_wanted():
    assert not starting.is_wanted(history_of(submitted(), declared(State.CANCELLED)), 1)


def test_a_completed_job_that_slurm_starts_again_is_not_wanted():
    assert not starting.is_wanted(history_of(submitted(), started(), ended(Outcome.COMPLETED)), 1)


def test_a_run_is_given_up_after_three_attempts_that_were_lost_before_they_saved():
    assert starting.giving_up(history_of(*THREE_LOST_ATTEMPTS[:-1])) is None
    assert starting.giving_up(history_of(*THREE_LOST_ATTEMPTS)).state is State.FAILED


def test_a_save_starts_the_count_of_lost_attempts_again():
    assert starting.giving_up(history_of(*THREE_LOST_ATTEMPTS, saved(5, attempt=2), started(4))) is None


def test_a_resume_starts_the_count_of_lost_attempts_again():
    assert starting.giving_up(history_of(*THREE_LOST_ATTEMPTS, submitted(2))) is None


def test_work_that_saves_in_its_handler_goes_on_after_three_time_limits():
    attempts = three_attempts_ending(Cause.TIME_LIMIT, has_saved=True)
    assert starting.giving_up(history_of(submitted(save_signal="USR1"), *attempts, kind=Kind.SCRIPT)) is None


def test_three_time_limits_without_a_save_end_the_run():
    history = history_of(submitted(), *three_attempts_ending(Cause.TIME_LIMIT, has_saved=False))
    assert starting.giving_up(history).state is State.FAILED


def test_preemptions_before_the_first_step_do_not_count_against_the_run():
    assert starting.giving_up(history_of(submitted(), *three_attempts_ending(Cause.PREEMPTED, has_saved=False))) is None


def test_resumable_checkpoints_are_tried_newest_first():
    history = history_of(submitted(), saved(1), saved(2), saved(3, resumable=False))
    assert [checkpoint.step for checkpoint in starting.checkpoints_to_try(history)] == [2, 1]


def test_an_attempt_that_was_killed_while_it_saved_is_put_down_to_the_grace_period():
    history = history_of(submitted(), started(), Interruption(Cause.PREEMPTED))
    assert "(preempted): the grace period was too short" in starting.describe_lost_attempt(history)
