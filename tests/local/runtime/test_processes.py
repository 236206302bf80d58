"""A local job's processes that are stuck, killed or left behind."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest

import notebook_slurm as ns
from tests.support.cluster import until
from tests.support.work import started, stubborn_work, waiter


def test_a_fork_that_is_stuck_before_it_begins_is_replaced():
    def stick_once():
        if not os.path.exists("stuck"):
            Path("stuck").touch()
            time.sleep(600)

    def work():
        os.register_at_fork(after_in_child=stick_once)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply(abs, [-42])

    run = ns.submit(work)
    assert run.result(timeout=60) == 42
    assert "was replaced" in run.logs()


def test_nothing_lingers_locally():
    run = started(ns.submit(stubborn_work(), True))
    daemon = Path("/proc", run.logs().split()[-1])
    assert daemon.exists()
    run.cancel()
    until(lambda: not daemon.exists() and not Path("/proc", run.job_id, "cwd").exists(), timeout=25)
    assert run.state == "cancelled"


def test_a_local_job_that_is_killed_fails():
    run = started(ns.submit(waiter()))
    os.killpg(os.getpgid(int(run.job_id)), signal.SIGKILL)
    with pytest.raises(ns.RunFailed, match="killed without a word"):
        run.result(timeout=10)
