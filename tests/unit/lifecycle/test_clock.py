"""When the leader saves for the time limit."""

import pytest

from notebook_slurm.lifecycle.kinds import TRAITS, Kind
from notebook_slurm.lifecycle.leader.clock import Clock
from notebook_slurm.lifecycle.leader.interface import Context, DeadlineFound, Setup


@pytest.mark.parametrize(("save_seconds", "is_near"), [(1, False), (200, True)])
def test_the_time_limit_leaves_room_for_the_measured_save(save_seconds, is_near):
    context = Context(Setup(attempt=1, tasks=1, traits=TRAITS[Kind.FIT], can_save=True), now=0)
    clock = Clock(context)
    context.now = 3600
    clock.hear(DeadlineFound(deadline=3900, seconds_left=300))
    assert clock.limit_is_near(save_seconds) == is_near
