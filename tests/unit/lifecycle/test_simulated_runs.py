"""Whole runs in a simulated world, under generated disturbances.

Its referee asserts at every moment that one job at most is at work, that no announced checkpoint is lost, that
`completed` means a result, that a cancelled run stays so, and that every change of state is a row of TRANSITIONS.
"""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from notebook_slurm.lifecycle.states import TRANSITIONS, Action, Cause, State
from tests.support.simulation.conditions import Fault, Plan, Work
from tests.support.simulation.disturbances import Control, Mishap, Outage
from tests.support.simulation.world import World


def seeded(examples):
    return settings(derandomize=True, database=None, deadline=None, max_examples=examples)


def plans(works=tuple(Work), max_requeues=(20, 0), site_requeues=(True, False)):
    return st.builds(
        Plan,
        work=st.sampled_from(works),
        ranks=st.integers(1, 3),
        steps=st.sampled_from([12, 3, 30]),
        checkpoint_every=st.sampled_from([2, 0]),
        max_requeues=st.sampled_from(max_requeues),
        site_requeues=st.sampled_from(site_requeues),
        seed=st.integers(0, 1000),
    )


def timed(*groups):
    """Lists of disturbances, each with the seconds that pass before it. Every group is drawn from equally often."""
    one = st.one_of(*map(st.sampled_from, groups))
    return st.lists(st.tuples(st.sampled_from([3, 0, 1, 2, 5, 8]), one), min_size=4, max_size=16)


def controls(*actions):
    return [Control(action, user, changes) for action in actions for user in (0, 1) for changes in (False, True)]


def outages(faults):
    return [Outage(fault, seconds) for fault in faults for seconds in (2, 8, 25)]


ANYTHING = timed(
    controls(Action.CHECKPOINT, Action.REQUEUE, Action.PAUSE, Action.STOP, Action.CANCEL),
    controls(Action.RESUME, Action.REQUEUE),
    outages(Fault),
    list(Mishap),
)
# A save that fails may be that of the result, and a job that Slurm refuses needs its user.
PASSING_FAULTS = [fault for fault in Fault if fault not in (Fault.SAVES_FAIL, Fault.SBATCH_REFUSES)]
# The cancel falls between the leader's last look at the journal and its last words. Chance seldom finds that.
CANCEL_AS_THE_WORK_RETURNS = Plan(steps=3), [(7, Control(Action.CANCEL))]


def disturbed(plan, disturbances):
    world = World(plan)
    for seconds, disturbance in disturbances:
        world.pass_time(seconds)
        disturbance.upon(world)
    return world


def test_the_rules_hold_whatever_happens_and_a_resume_then_finishes_the_run():
    rows_taken = set()

    @seeded(700)
    @given(plans(), ANYTHING)
    @example(*CANCEL_AS_THE_WORK_RETURNS)
    def run(plan, disturbances):
        world = disturbed(plan, disturbances)
        if world.come_to_rest().state is not State.COMPLETED:
            Control(Action.RESUME).upon(world)
        assert world.come_to_rest().state is State.COMPLETED
        rows_taken.update(world.referee.rows_taken)

    run()
    # Otherwise the runs above could have passed by being uneventful.
    assert rows_taken == {row for row in TRANSITIONS if row.target}


@seeded(150)
@given(
    plans([work for work in Work if work is not Work.FUNCTION], max_requeues=[20], site_requeues=[True]),
    timed(controls(Action.CHECKPOINT, Action.REQUEUE), outages(PASSING_FAULTS), [Mishap.PREEMPTION]),
)
def test_passing_faults_and_requeues_need_no_person(plan, disturbances):
    assert disturbed(plan, disturbances).come_to_rest().state is State.COMPLETED


STALL = Outage(Fault.STEPS_STALL, 40)
ENDINGS = {
    "pause": (Plan(), [(8, Control(Action.PAUSE))], State.PAUSED, Cause.PAUSE_ASKED),
    "stop": (Plan(), [(8, Control(Action.STOP))], State.STOPPED, Cause.STOP_ASKED),
    "stop before it starts": (Plan(), [(0, Control(Action.STOP))], State.CANCELLED, Cause.STOP_ASKED),
    "cancel while Slurm is away": (
        Plan(),
        [(8, Outage(Fault.CONTROLLER_IS_AWAY, 60)), (0, Control(Action.CANCEL))],
        State.CANCELLED,
        Cause.CANCELLED,
    ),
    "scancel": (Plan(), [(8, Mishap.SCANCEL)], State.CANCELLED, Cause.CANCELLED),
    "preemption for good": (Plan(site_requeues=False), [(8, Mishap.PREEMPTION)], State.PAUSED, Cause.PREEMPTED),
    "a node lost for good": (
        Plan(site_requeues=False),
        [(8, Mishap.FIRST_NODE_IS_LOST)],
        State.PAUSED,
        Cause.NODE_FAILURE,
    ),
    "no requeues left": (Plan(max_requeues=0), [(8, Mishap.TIME_LIMIT_NEARS)], State.PAUSED, Cause.TIME_LIMIT),
    "no way to save": (Plan(Work.FUNCTION), [(5, Mishap.TIME_LIMIT_NEARS)], State.FAILED, Cause.TIME_LIMIT),
    "no successor": (
        Plan(),
        [(8, Outage(Fault.SBATCH_REFUSES, 60)), (0, Control(Action.REQUEUE, changes_options=True))],
        State.PAUSED,
        Cause.REQUEUE_ASKED,
    ),
    "a stray SIGTERM": (Plan(), [(8, Mishap.STRAY_SIGTERM)], State.PAUSED, Cause.UNEXPLAINED_SIGTERM),
    "SIGKILL": (Plan(), [(8, Mishap.SIGKILL)], State.FAILED, Cause.JOB_DIED),
    "an exception": (Plan(ranks=3), [(8, Mishap.WORK_RAISES)], State.FAILED, Cause.WORK_FAILED),
    "an unsaved result": (Plan(), [(15, Outage(Fault.SAVES_FAIL, 60))], State.FAILED, Cause.RESULT_NOT_SAVED),
    "attempts that get nowhere": (Plan(), [(4, Mishap.FIRST_NODE_IS_LOST)] * 3, State.FAILED, Cause.NONE),
    "a step that outlasts the warning": (
        Plan(),
        [(12, STALL), (0, Mishap.TIME_LIMIT_NEARS)],
        State.COMPLETED,
        Cause.NONE,
    ),
    "a pause whose save fails": (
        Plan(),
        [(8, Outage(Fault.SAVES_FAIL, 10)), (0, Control(Action.PAUSE))],
        State.COMPLETED,
        Cause.NONE,
    ),
    "a second resume by someone who has not seen the first": (
        Plan(),
        [
            (0, Control(Action.PAUSE)),
            (8, Outage(Fault.USERS_SEE_OLD_FILES, 10)),
            (0, Control(Action.RESUME, user=0)),
            (5, Control(Action.RESUME, user=1)),
        ],
        State.COMPLETED,
        Cause.NONE,
    ),
    "a script at four time limits": (
        Plan(Work.SCRIPT, steps=100),
        [(16, Mishap.TIME_LIMIT_NEARS)] * 4,
        State.COMPLETED,
        Cause.NONE,
    ),
    "a resume while a requeued job is still stuck in its step": (
        Plan(),
        [
            (8, STALL),
            (0, Outage(Fault.JOB_CANNOT_READ, 7)),
            (0, Mishap.REQUEUE_FROM_OUTSIDE),
            (0, Control(Action.CANCEL)),
            (2, Control(Action.RESUME)),
        ],
        State.COMPLETED,
        Cause.NONE,
    ),
}


@pytest.mark.parametrize(("plan", "disturbances", "state", "cause"), ENDINGS.values(), ids=ENDINGS)
def test_the_simulation_reaches_each_ending(plan, disturbances, state, cause):
    status = disturbed(plan, disturbances).come_to_rest()
    assert (status.state, status.cause) == (state, cause)
