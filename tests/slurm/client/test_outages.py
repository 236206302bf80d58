"""A controller that is away needs no person, and leaves each run with one job."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

import notebook_slurm as ns
from notebook_slurm import job
from tests.slurm.backends.test_slurm_commands import wrap_command
from tests.support.cluster import sh, until
from tests.training import said


@pytest.fixture
def cluster(any_cluster):
    return any_cluster(MessageTimeout=2)


@contextmanager
def outage(cluster):
    cluster.stop_controller()
    try:
        yield
    finally:
        cluster.start_controller()


def running(**options):
    def count():
        for _ in job.steps(10_000):
            time.sleep(0.1)

    run = ns.submit(count, **options)
    until(lambda: run.step)
    return run


def test_requeues_go_through_once_the_controller_is_back(cluster):
    plain, moved, waiting = running(), running(), ns.submit(abs, -1, hold=True)
    with ThreadPoolExecutor() as threads, outage(cluster):
        calls = [
            threads.submit(plain.requeue),
            threads.submit(moved.requeue, partition="debug"),
            threads.submit(waiting.requeue, partition="debug"),
        ]
        until(lambda: said(plain, "Slurm is not answering"))
        until(lambda: moved.summary().stale)
    assert [call.exception() for call in calls] == [None] * 3
    until(lambda: all(run.attempt == 2 and run.state == "running" for run in (plain, moved)))
    until(lambda: sorted(cluster.jobs()) == sorted(run.job_id for run in (plain, moved, waiting)))
    assert sh("squeue", "-h", "-j", f"{moved.job_id},{waiting.job_id}", "-o", "%P").split() == ["debug"] * 2


def test_waiting_runs_can_be_cancelled_and_their_jobs_are_removed_later(cluster):
    waiting, resumed = ns.submit(abs, -1, hold=True), ns.submit(abs, -1, hold=True)
    with outage(cluster):
        waiting.cancel()
        sh("nbslurm", "cancel", resumed.id)  # this process is gone by the time that its job could be removed
        assert (waiting.state, resumed.state) == ("cancelled", "cancelled")
    resumed.resume()
    until(lambda: cluster.jobs() == [resumed.job_id], timeout=60)


def test_a_job_whose_sbatch_seemed_to_fail_is_removed_when_the_next_is_queued(cluster, monkeypatch):
    complaint = "sbatch: error: Batch job submission failed: Unable to contact slurm controller (connect failure)"
    first_time = '[ "$1" != --test-only ] && mv lose lost 2>/dev/null && $REAL --hold "$@" >/dev/null'
    wrap_command(monkeypatch, "sbatch", f'{first_time} && {{ echo "{complaint}"; exit 1; }}; exec $REAL "$@"')
    run = running()
    Path("lose").touch()
    run.requeue(partition="debug")
    until(lambda: run.attempt == 2)
    assert Path("lost").exists()
    until(lambda: cluster.jobs() == [run.job_id], timeout=30)
