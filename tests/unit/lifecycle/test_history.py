"""What a run's events add up to, also when they are repeated, cross each other, or are read out of order."""

from itertools import permutations

import pytest

from notebook_slurm.lifecycle import events
from notebook_slurm.lifecycle.events import CheckpointDropped, Withdrawn
from notebook_slurm.lifecycle.states import Action, Cause, Outcome, State
from notebook_slurm.lifecycle.status import current_status
from tests.support.histories import declared, ended, history_of, saved, started, submitted

PAUSED_RUN = (submitted(), started(), saved(5), ended(Outcome.PAUSED))


def test_an_event_that_is_applied_twice_changes_nothing():
    life = [
        submitted(),
        events.Queued(1, "101"),
        started(),
        events.Note("a line", time=1),
        events.Request("a", 1, Action.PAUSE),
        events.Interruption(Cause.PAUSE_ASKED),
        saved(5),
        saved(6),
        CheckpointDropped("step-5"),
        ended(Outcome.PAUSED),
        submitted(2),
        Withdrawn(2),
        declared(State.CANCELLED),
        events.RunHandedIn("run", 1),
    ]
    assert vars(history_of(*(each for event in life for each in (event, event)))) == vars(history_of(*life))


def test_a_repeated_write_does_not_bring_back_a_dropped_checkpoint_as_the_newest():
    write = [saved(1), saved(2), saved(3), CheckpointDropped("step-1")]
    assert list(history_of(submitted(), started(), *write, *write[:3]).checkpoints) == ["step-2", "step-3"]


def test_a_new_checkpoint_may_take_the_name_of_a_dropped_one():
    history = history_of(submitted(), saved(1, time=1), CheckpointDropped("step-1"), saved(1, time=2))
    assert list(history.checkpoints) == ["step-1"]


@pytest.mark.parametrize("states", list(permutations([State.PAUSED, State.STOPPED, State.CANCELLED])))
def test_cancel_wins_when_it_crosses_with_pause_and_stop(states):
    assert history_of(submitted(), *map(declared, states)).declared_end.state is State.CANCELLED


@pytest.mark.parametrize("ends", list(permutations([declared(State.PAUSED), declared(State.FAILED, by_user=False)])))
def test_the_users_end_wins_over_one_that_was_concluded(ends):
    assert history_of(submitted(), *ends).declared_end.state is State.PAUSED


def test_a_cancel_holds_for_a_successor_that_crossed_with_it():
    history = history_of(submitted(), started(), declared(State.CANCELLED), submitted(2, continues=1))
    assert history.declared_end.state is State.CANCELLED


def test_a_withdrawn_submission_leaves_the_run_as_it_was():
    history = history_of(*PAUSED_RUN, submitted(2), Withdrawn(2))
    assert (history.submission.number, current_status(history).state) == (1, State.PAUSED)


def test_the_number_of_a_withdrawn_submission_is_not_used_again():
    assert history_of(*PAUSED_RUN, submitted(2), Withdrawn(2)).highest_submission == 2


def test_a_run_whose_only_submission_is_withdrawn_has_failed():
    assert current_status(history_of(submitted(), Withdrawn(1))).state is State.FAILED


def test_a_run_that_was_never_queued_can_be_given_a_job():
    history = history_of(submitted(), Withdrawn(1), submitted(2))
    assert (list(history.submissions), current_status(history).state) == ([2], State.PENDING)


def test_a_cancel_outlives_the_withdrawal_of_its_submission():
    history = history_of(*PAUSED_RUN, submitted(2), declared(State.CANCELLED, submission=2), Withdrawn(2))
    assert current_status(history).state is State.CANCELLED


@pytest.mark.parametrize("crossing", list(permutations([started(2, submission=2), Withdrawn(2)])))
def test_a_submission_whose_job_has_started_is_not_withdrawn(crossing):
    history = history_of(*PAUSED_RUN, submitted(2), *crossing)
    assert (history.submission.job_id, current_status(history).state) == ("102", State.RUNNING)


def test_a_withdrawn_submission_does_not_cut_off_the_attempts_before_it():
    history = history_of(submitted(), started(), submitted(2, continues=1), submitted(3, continues=2), Withdrawn(2))
    assert [attempt.number for attempt in history.attempts_since_resume()] == [1]


def test_a_job_id_that_is_read_before_its_submission_is_kept():
    assert history_of(started(), submitted()).submission.job_id == "101"


def test_attempts_since_a_resume_span_the_jobs_that_took_over_from_each_other():
    history = history_of(*PAUSED_RUN, submitted(2), started(2, 2), submitted(3, continues=2), started(3, 3))
    assert [attempt.number for attempt in history.attempts_since_resume()] == [2, 3]
