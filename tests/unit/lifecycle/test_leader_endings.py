"""How the leader ends an attempt, and what it says of the end."""

from itertools import permutations

import pytest

from notebook_slurm.lifecycle import messages
from notebook_slurm.lifecycle.events import ResultSaved
from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.lifecycle.leader import decisions, interface
from notebook_slurm.lifecycle.messages import AfterSave, Failure, Kill, Role, Signal, WorkEnded
from notebook_slurm.lifecycle.states import Action, Cause, Outcome
from tests.support.histories import saved
from tests.support.led_attempt import LedAttempt

RETURNED = WorkEnded()
INTERRUPTED = WorkEnded(was_interrupted=True)
GRACE = 30


def script(**setup):
    return LedAttempt(Kind.SCRIPT, save_signal="USR1", save_grace=GRACE, **setup)


def test_a_function_that_returns_its_result_has_completed():
    attempt = LedAttempt(Kind.FUNCTION)
    attempt.hear(messages.Report(ResultSaved("result.pkl")))
    attempt.exit(RETURNED)
    assert attempt.ending.outcome is Outcome.COMPLETED


def test_a_fit_whose_result_was_not_saved_has_failed():
    attempt = LedAttempt(checkpoints=(saved(5),))
    attempt.hear(messages.Report(ResultSaved("step-9")))
    attempt.exit(RETURNED)
    assert attempt.outcome_and_cause == (Outcome.FAILED, Cause.RESULT_NOT_SAVED)


@pytest.mark.parametrize("action", [Action.REQUEUE, Action.PAUSE, Action.STOP])
def test_work_that_has_just_returned_completes_whatever_is_asked(action):
    attempt = LedAttempt(Kind.FUNCTION, can_save=True)
    attempt.hear(messages.Report(ResultSaved("result.pkl")))
    attempt.hear(RETURNED)
    attempt.ask(action)
    attempt.exit()
    assert attempt.ending.outcome is Outcome.COMPLETED


def test_work_that_returns_without_taking_a_step_completes_though_it_is_being_paused():
    attempt = LedAttempt(Kind.FUNCTION, can_save=True)
    attempt.hear(messages.Report(ResultSaved("result.pkl")))
    attempt.hear(RETURNED)
    attempt.ask(Action.PAUSE)
    attempt.count_steps(0)
    attempt.exit()
    assert attempt.ending.outcome is Outcome.COMPLETED


def test_a_pause_does_not_hide_a_failure_that_came_just_before():
    attempt = LedAttempt()
    attempt.hear(WorkEnded(Failure("ValueError")))
    attempt.ask(Action.PAUSE)
    attempt.exit(code=1)
    assert attempt.outcome_and_cause == (Outcome.FAILED, Cause.WORK_FAILED)


@pytest.mark.parametrize(("checkpoints", "outcome"), [((), Outcome.CANCELLED), ((saved(5),), Outcome.STOPPED)])
def test_stop_before_the_first_step_succeeds_only_if_there_is_something_to_keep(checkpoints, outcome):
    attempt = LedAttempt(checkpoints=checkpoints)
    attempt.ask(Action.STOP)
    attempt.count_steps(0)
    assert attempt.told(Kill)
    attempt.exit(code=-9)
    assert attempt.ending.outcome is outcome


@pytest.mark.parametrize(("number", "outcome"), [(1, Outcome.CANCELLED), (2, Outcome.STOPPED)])
def test_stop_before_a_script_has_its_handler_keeps_what_earlier_attempts_saved(number, outcome):
    attempt = script(attempt=number)
    attempt.ask(Action.STOP)
    attempt.run_handler(has_handler=False)
    attempt.exit(code=-9)
    assert attempt.ending.outcome is outcome


@pytest.mark.parametrize("actions", list(permutations([Action.REQUEUE, Action.PAUSE, Action.STOP])))
def test_stop_wins_over_pause_and_requeue(actions):
    attempt = LedAttempt()
    for action in actions:
        attempt.ask(action)
    attempt.save_at(5)
    attempt.exit(RETURNED)
    assert (attempt.after_saves, attempt.ending.outcome) == ([AfterSave.STOP], Outcome.STOPPED)


def test_a_stop_that_comes_after_the_ranks_were_told_to_exit_is_not_claimed():
    attempt = LedAttempt()
    attempt.ask(Action.REQUEUE)
    attempt.save_at(5)
    attempt.ask(Action.STOP)
    attempt.exit(INTERRUPTED)
    assert attempt.ending.outcome is Outcome.REQUEUING


def test_a_requeue_does_not_revive_a_job_that_is_cancelled_meanwhile():
    attempt = LedAttempt()
    attempt.ask(Action.REQUEUE)
    attempt.signal(Signal.TERM, Cause.CANCELLED)
    attempt.save_at(5)
    attempt.exit(INTERRUPTED)
    assert attempt.outcome_and_cause == (Outcome.TERMINATED, Cause.CANCELLED)


def test_a_warning_that_announces_preemption_is_not_taken_for_the_time_limit():
    attempt = LedAttempt()
    attempt.signal(Signal.USR2, Cause.PREEMPTED)
    attempt.save_at(5)
    attempt.exit(INTERRUPTED)
    assert attempt.outcome_and_cause == (Outcome.TERMINATED, Cause.PREEMPTED)


def test_the_attempt_is_not_over_until_the_cause_of_sigterm_is_known():
    attempt = LedAttempt()
    attempt.signal(Signal.TERM)
    attempt.save_at(5)
    attempt.exit(INTERRUPTED)
    assert not attempt.leader.is_over
    attempt.happen(interface.CauseFound(after_sigterm=True, cause=Cause.PREEMPTED))
    assert (attempt.ending.cause, attempt.notes) == (Cause.PREEMPTED, ["preempted at step 5: saved in 0.0 s"])


def test_a_step_that_outlasts_the_warning_is_killed_in_time_for_the_leader_to_go_on():
    attempt = LedAttempt()
    attempt.signal(Signal.USR2, Cause.TIME_LIMIT)
    attempt.count_steps(4)
    attempt.wait(120)
    attempt.signal(Signal.TERM, Cause.TIME_LIMIT, seconds_to_save=20)
    attempt.wait(19)
    assert not attempt.told(Kill)
    attempt.wait(1)
    assert attempt.told(Kill)
    attempt.exit(code=-9)
    assert attempt.outcome_and_cause == (Outcome.TERMINATED, Cause.TIME_LIMIT)


def test_a_cancel_ends_work_that_is_stuck_though_slurm_sends_nothing():
    attempt = LedAttempt()
    attempt.happen(interface.EndedByUser())
    attempt.wait(decisions.CANCEL_SECONDS)
    assert attempt.told(Kill)


def test_an_attempt_whose_run_has_another_job_is_killed_at_once():
    attempt = LedAttempt()
    attempt.happen(interface.Superseded())
    assert attempt.told(Kill)


def test_work_that_cannot_save_and_has_no_handler_dies_of_sigterm():
    attempt = LedAttempt(Kind.FUNCTION)
    attempt.signal(Signal.TERM, Cause.PREEMPTED)
    attempt.run_handler(has_handler=False)
    assert attempt.told(Kill)


def test_a_script_that_exits_in_its_sigterm_handler_has_not_completed():
    attempt = LedAttempt(Kind.SCRIPT)
    attempt.exit(WorkEnded(handles_sigterm=True))
    attempt.signal(Signal.TERM, Cause.PREEMPTED)
    assert attempt.outcome_and_cause == (Outcome.TERMINATED, Cause.PREEMPTED)


def test_a_lost_node_requeues_the_run():
    attempt = LedAttempt(tasks=2)
    for role in Role:
        attempt.hear(messages.Left(), [1], role)
    attempt.wait(decisions.FAILURE_SECONDS)
    attempt.exit(ranks=[0], code=-9)
    assert attempt.outcome_and_cause == (Outcome.REQUEUING, Cause.NODE_FAILURE)


def test_a_rank_that_never_starts_is_named():
    attempt = LedAttempt(tasks=2, absent=[1])
    attempt.wait(decisions.JOIN_SECONDS + 1)
    attempt.exit(code=-9)
    assert (attempt.ending.cause, attempt.ending.absent_rank) == (Cause.NEVER_STARTED, 1)


def test_the_failure_that_set_off_the_others_is_the_one_reported():
    attempt = LedAttempt(tasks=2)
    attempt.exit(WorkEnded(Failure("Connection closed by peer")), ranks=[0], code=1)
    attempt.exit(WorkEnded(Failure("ValueError")), ranks=[1], code=1)
    assert attempt.ending.reason == "rank 1 on node: ValueError"


def test_a_handler_that_ran_for_the_time_limit_counts_as_a_save():
    attempt = script()
    attempt.signal(Signal.USR2, Cause.TIME_LIMIT)
    attempt.run_handler()
    attempt.wait(GRACE)
    attempt.exit(code=-9)
    assert (attempt.ending.outcome, attempt.ending.has_saved) == (Outcome.REQUEUING, True)


def test_a_script_that_returns_long_after_a_checkpoint_has_completed():
    attempt = script()
    attempt.ask(Action.CHECKPOINT)
    attempt.run_handler()
    attempt.wait(GRACE)
    attempt.exit(RETURNED)
    assert attempt.ending.outcome is Outcome.COMPLETED


def test_a_script_that_exits_on_a_checkpoint_has_not_completed_though_another_rank_is_slow_to_follow():
    attempt = script(tasks=2)
    attempt.ask(Action.CHECKPOINT)
    attempt.run_handler()
    attempt.exit(ranks=[0])
    attempt.wait(GRACE)
    attempt.exit(ranks=[1])
    assert attempt.outcome_and_cause == (Outcome.REQUEUING, Cause.CHECKPOINT_ASKED)


def test_a_script_that_exits_on_a_checkpoint_has_not_completed_though_another_is_asked_for():
    attempt = script()
    attempt.ask(Action.CHECKPOINT)
    attempt.run_handler()
    attempt.ask(Action.CHECKPOINT)
    attempt.exit()
    assert attempt.outcome_and_cause == (Outcome.REQUEUING, Cause.CHECKPOINT_ASKED)
