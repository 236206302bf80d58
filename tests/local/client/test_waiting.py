"""Waiting for a run."""

from pathlib import Path

import pytest

import notebook_slurm as ns
from tests.support.work import started, waiter


def test_a_wait_can_time_out_and_leaves_the_job_alone():
    run = started(ns.submit(waiter()))
    with pytest.raises(TimeoutError):
        run.wait(timeout=0.1)
    for control in (run.checkpoint, run.requeue, run.pause, run.stop):
        with pytest.raises(ns.UsageError, match="no way to save"):
            control()
    Path("go").touch()
    assert run.result() == 42
    with pytest.raises(ns.UsageError, match="the run is completed"):
        run.resume()
