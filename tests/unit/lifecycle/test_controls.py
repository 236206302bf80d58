"""Which controls apply, how they end a waiting run, and when a run may be given another job."""

import pytest

from notebook_slurm.lifecycle.controls import CANNOT_SAVE, JOB_IS_TOO_OLD, Replacement, end_by_user, refusal
from notebook_slurm.lifecycle.events import SavingEnabled
from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.lifecycle.states import Action, Cause, Outcome, State
from notebook_slurm.lifecycle.status import Status, current_status
from tests.support.histories import declared, ended, history_of, saved, started, submitted

RUNNING = (submitted(), started())
PAUSED = (*RUNNING, ended(Outcome.PAUSED))


def refusal_of(action, *events, kind=Kind.FIT):
    history = history_of(*events, kind=kind)
    return refusal(history, current_status(history), action)


def allowed(history, status):
    return {action for action in Action if refusal(history, status, action) is None}


@pytest.mark.parametrize(
    ("state", "actions"),
    [
        (State.PENDING, {Action.REQUEUE, Action.PAUSE, Action.STOP, Action.CANCEL}),
        (State.REQUEUING, {Action.REQUEUE, Action.PAUSE, Action.STOP, Action.CANCEL}),
        (State.RUNNING, set(Action) - {Action.RESUME, Action.UNKNOWN}),
        (State.PAUSED, {Action.RESUME, Action.STOP, Action.CANCEL}),
        (State.STOPPED, {Action.RESUME}),
        (State.FAILED, {Action.RESUME}),
        (State.CANCELLED, {Action.RESUME}),
        (State.COMPLETED, set()),
    ],
)
def test_the_controls_that_apply_in_each_state(state, actions):
    assert allowed(history_of(*RUNNING), Status(state)) == actions


def test_a_session_can_only_be_stopped_or_cancelled():
    assert allowed(history_of(*RUNNING, kind=Kind.SESSION), Status(State.RUNNING)) == {Action.STOP, Action.CANCEL}


def test_a_run_whose_folder_was_deleted_can_only_be_cancelled():
    assert allowed(history_of(*RUNNING), Status(State.FAILED, Cause.FOLDER_DELETED)) == {Action.CANCEL}


def test_a_function_can_be_paused_only_once_it_loops_over_steps():
    assert refusal_of(Action.PAUSE, *RUNNING, kind=Kind.FUNCTION) == CANNOT_SAVE
    assert refusal_of(Action.PAUSE, *RUNNING, SavingEnabled(), kind=Kind.FUNCTION) is None


def test_an_older_job_is_not_asked_for_what_it_does_not_know():
    assert refusal_of(Action.STACKS, submitted(), started(actions=[Action.PAUSE])) == JOB_IS_TOO_OLD


def test_stop_cancels_a_waiting_run_that_has_nothing_to_keep():
    assert end_by_user(history_of(submitted()), Action.STOP).state is State.CANCELLED


@pytest.mark.parametrize("events", [(*RUNNING, saved(5)), (submitted(save_signal="USR1"), started())])
def test_stop_keeps_what_a_waiting_run_has_saved(events):
    assert end_by_user(history_of(*events), Action.STOP).state is State.STOPPED


def test_of_two_resumes_at_once_only_the_first_gets_a_job():
    replacement = Replacement.of(history_of(*PAUSED), is_resume=True)
    assert replacement.is_still_right(history_of(*PAUSED))
    assert not replacement.is_still_right(history_of(*PAUSED, submitted(2)))


def test_a_waiting_run_is_not_moved_once_its_job_has_started():
    assert not Replacement.of(history_of(submitted()), is_resume=False).is_still_right(history_of(*RUNNING))


def test_a_cancelled_run_gets_no_successor():
    replacement = Replacement.of(history_of(*RUNNING), is_resume=False)
    assert not replacement.is_still_right(history_of(*RUNNING, declared(State.CANCELLED)))


def test_a_run_that_turns_out_to_have_completed_is_not_resumed():
    replacement = Replacement.of(history_of(*RUNNING), is_resume=True)
    assert not replacement.is_still_right(history_of(*RUNNING, ended(Outcome.COMPLETED)))
