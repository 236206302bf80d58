"""When the leader has the ranks save, and what it does if that fails."""

from notebook_slurm.lifecycle import messages
from notebook_slurm.lifecycle.controls import CANNOT_SAVE, JOB_IS_TOO_OLD
from notebook_slurm.lifecycle.events import Checkpoint, CheckpointDropped, Interruption, Request
from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.lifecycle.leader import decisions, interface
from notebook_slurm.lifecycle.messages import AfterSave, CloseGates, Gate, Signal
from notebook_slurm.lifecycle.states import Action, Cause
from tests.support.histories import saved
from tests.support.led_attempt import LedAttempt

FULL = "No space left on device"


def test_ranks_save_one_step_after_the_furthest_of_them():
    attempt = LedAttempt(tasks=2)
    attempt.ask(Action.CHECKPOINT)
    attempt.hear(messages.GatesClosed({Gate.STEP: 8}), [0])
    attempt.hear(messages.GatesClosed({Gate.STEP: 7}), [1])
    assert [order.due for message in attempt.told(messages.OpenGates) for order in message.orders] == [9]


def test_a_checkpoint_is_announced_only_once_every_rank_has_written_its_part():
    attempt = LedAttempt(tasks=2)
    attempt.ask(Action.CHECKPOINT)
    attempt.count_steps(4)
    attempt.report_parts([1])
    assert attempt.recorded(Checkpoint) == []
    attempt.report_parts([0])
    assert [list(each.files) for each in attempt.recorded(Checkpoint)] == [["step-5/0", "step-5/1"]]


def test_no_rank_is_left_waiting_for_the_part_of_one_that_has_finished():
    attempt = LedAttempt(Kind.FUNCTION, tasks=2, can_save=True)
    attempt.exit(messages.WorkEnded(), ranks=[0])
    attempt.ask(Action.PAUSE)
    attempt.hear(messages.GatesClosed({Gate.STEP: 7}), [1])
    assert attempt.told(messages.OpenGates) == [messages.OpenGates([])]


def test_a_checkpoint_of_which_one_part_failed_is_deleted_and_not_announced():
    attempt = LedAttempt(tasks=2)
    attempt.ask(Action.CHECKPOINT)
    attempt.count_steps(4)
    attempt.report_parts([0])
    attempt.report_parts([1], error=FULL)
    assert (attempt.recorded(Checkpoint), attempt.answers["checkpoint"].error) == ([], FULL)
    assert interface.DeleteCheckpointFiles(("step-5/0", "step-5/1")) in attempt.instructions


def test_an_old_checkpoint_is_dropped_from_the_history_before_its_files_are_deleted():
    attempt = LedAttempt(checkpoints=(saved(1), saved(2)))
    attempt.ask(Action.CHECKPOINT)
    attempt.save_at(3)
    dropped = attempt.instructions.index(interface.Record(CheckpointDropped("step-1")))
    assert dropped < attempt.instructions.index(interface.DeleteCheckpointFiles(("step-1",)))


def test_periodic_saves_are_counted_from_the_start_of_the_loop():
    attempt = LedAttempt(checkpoint_every=60)
    attempt.wait(100)
    attempt.hear(messages.LoopBegan())
    attempt.wait(59)
    assert not attempt.told(CloseGates)
    attempt.wait(1)
    assert attempt.told(CloseGates)


def test_an_unknown_action_is_refused_and_changes_nothing():
    attempt = LedAttempt()
    attempt.ask(Action("from a later release"))
    assert (attempt.answers["unknown"].error, attempt.told(messages.Message)) == (JOB_IS_TOO_OLD, [])


def test_a_request_for_an_earlier_attempt_is_passed_over():
    attempt = LedAttempt(attempt=2)
    attempt.happen(interface.Requested(Request("late", 1, Action.REQUEUE)))
    assert (attempt.recorded(Interruption), attempt.told(messages.Message)) == ([], [])


def test_work_that_cannot_save_refuses_a_pause():
    attempt = LedAttempt(Kind.FUNCTION)
    attempt.ask(Action.PAUSE)
    assert attempt.answers["pause"].error == CANNOT_SAVE


def test_a_pause_whose_save_fails_is_called_off():
    attempt = LedAttempt()
    attempt.ask(Action.PAUSE)
    attempt.save_at(5, error=FULL)
    assert attempt.after_saves == [AfterSave.CONTINUE]
    assert FULL in attempt.answers["pause"].error
    assert [each.cause for each in attempt.recorded(Interruption)] == [Cause.PAUSE_ASKED, None]


def test_a_save_for_the_time_limit_that_fails_is_tried_again():
    attempt = LedAttempt()
    attempt.signal(Signal.USR2, Cause.TIME_LIMIT)
    attempt.save_at(5, error=FULL)
    attempt.wait(decisions.RETRY_SECONDS)
    attempt.save_at(9)
    assert attempt.after_saves == [AfterSave.CONTINUE, AfterSave.EXIT]
    assert [each.step for each in attempt.recorded(Checkpoint)] == [9]


def test_a_failed_save_is_not_tried_again_without_time_for_it():
    attempt = LedAttempt()
    attempt.happen(interface.DeadlineFound(deadline=1000, seconds_left=12))
    attempt.signal(Signal.USR2, Cause.TIME_LIMIT)
    attempt.save_at(5, error=FULL)
    assert attempt.after_saves == [AfterSave.EXIT]


def test_a_failed_save_is_not_tried_again_for_ever():
    attempt = LedAttempt()
    attempt.signal(Signal.USR2, Cause.TIME_LIMIT)
    attempt.save_at(5, error=FULL)
    attempt.wait(decisions.LONGEST_RETRYING_SECONDS + 1)
    attempt.save_at(9, error=FULL)
    assert attempt.after_saves == [AfterSave.CONTINUE, AfterSave.EXIT]


def test_a_failed_save_is_not_tried_again_after_sigterm():
    attempt = LedAttempt()
    attempt.signal(Signal.TERM, Cause.PREEMPTED)
    attempt.save_at(5, error=FULL)
    assert attempt.after_saves == [AfterSave.EXIT]


def test_the_save_after_sigterm_does_not_wait_for_the_scheduler_to_say_why():
    attempt = LedAttempt()
    attempt.signal(Signal.TERM)
    attempt.save_at(5)
    assert attempt.after_saves == [AfterSave.EXIT]


def test_a_time_limit_that_was_extended_causes_no_save():
    attempt = LedAttempt()
    attempt.happen(interface.DeadlineFound(deadline=1100, seconds_left=100))
    attempt.wait(95)
    attempt.happen(interface.DeadlineFound(deadline=2000, seconds_left=905))
    attempt.wait(10)
    assert not attempt.told(CloseGates)


def test_the_time_limit_causes_a_save_though_no_warning_comes_and_slurm_is_silent():
    attempt = LedAttempt()
    attempt.happen(interface.DeadlineFound(deadline=1100, seconds_left=100))
    attempt.wait(91)
    attempt.wait(3)
    assert [each.cause for each in attempt.recorded(Interruption)] == [Cause.TIME_LIMIT]
