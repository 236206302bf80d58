"""A job leaves no process behind."""

import notebook_slurm as ns
from tests.support.cluster import until
from tests.support.work import started, stubborn_work


def test_nothing_lingers(tracked_cluster):
    finishing, cancelled = (started(ns.submit(stubborn_work(), wait)) for wait in (False, True))
    cancelled.cancel()
    assert finishing.result(timeout=40) == 42
    until(lambda: not tracked_cluster.jobs(), timeout=25)
    assert tracked_cluster.job_processes() == []
