"""Runs that end before their first step."""

import time
from pathlib import Path

import pytest

import notebook_slurm as ns
from notebook_slurm import job
from tests.support.cluster import sh
from tests.support.programs import program
from tests.support.work import started


def test_the_other_ranks_leave_when_rank_0_dies_before_it_has_recorded_the_attempt(backend):
    is_first = '[ "${SLURM_PROCID:-$SUBMITIT_LOCAL_GLOBALID}" = 0 ]'
    wrapper = program("wrapper", f'{is_first} && {{ echo "no room for rank 0"; exit 3; }}; exec "$@"')
    run = ns.submit(abs, -1, ntasks=2, wrapper=str(wrapper))
    with pytest.raises(ns.RunFailed, match="the job ended before the work began: no room for rank 0"):
        run.result(timeout=60)


@pytest.mark.parametrize("has_started", [False, True])
def test_a_run_that_is_stopped_before_its_first_step_does_not_release_its_follower(cluster, has_started):
    def count():
        print("begun")
        while not Path("go").exists():
            time.sleep(0.05)
        return list(job.steps(3))

    first = ns.submit(count, hold=not has_started)
    follower = ns.submit(lambda run: run.result(), first, after=first)
    (started(first) if has_started else first).stop()
    assert first.state == "cancelled"
    assert "nothing to keep" in first.summary().reason
    assert follower.summary().reason.startswith(f"waiting for {first.id}, which is cancelled")
    assert "JobHeldUser" in sh("squeue", "-h", "-j", follower.job_id, "-o", "%r")
    Path("go").touch()
    first.resume(hold=False)
    assert follower.result(timeout=60) == [0, 1, 2]
