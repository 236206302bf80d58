"""Controls that are given at the same moment, or while sbatch hangs."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import notebook_slurm as ns
from notebook_slurm.client.watching.tracker import Tracker
from tests.slurm.backends.test_slurm_commands import wrap_command
from tests.support.cluster import sh, until
from tests.support.work import count_until_told


def at_once(run, *controls):
    """Give each control through a tracker of its own, as separate processes would. Return what each raised."""
    barrier = threading.Barrier(len(controls))

    def give(control):
        own = ns.Run(Tracker(run.tracker.folder))
        barrier.wait()
        getattr(own, control)()

    with ThreadPoolExecutor(len(controls)) as threads:
        errors = [future.exception() for future in [threads.submit(give, control) for control in controls]]
    assert all(error is None or isinstance(error, ns.UsageError) for error in errors), errors
    return errors


def make_sbatch_hang(monkeypatch):
    """The next sbatch takes the file `hang`, and waits for as long as `hanging` exists."""
    Path("hang").touch()
    waiting = "mv hang hanging 2>/dev/null && while [ -e hanging ]; do sleep 0.05; done"
    wrap_command(monkeypatch, "sbatch", f'{waiting}; $REAL "$@"; touch answered')


def test_of_two_resumes_at_once_one_is_refused(cluster):
    run = ns.submit(abs, -1, hold=True)
    for _ in range(5):
        run.pause()
        [error] = filter(None, at_once(run, "resume", "resume"))
        assert "the run is pending" in str(error)
        assert cluster.jobs() == [run.job_id]


def test_cancel_wins_over_a_pause_of_a_running_job(cluster):
    run = ns.submit(count_until_told())
    until(lambda: run.step)
    with ThreadPoolExecutor() as threads:
        pausing = threads.submit(run.pause)
        until(lambda: run.tracker.history.requests, every=0.001)
        run.cancel()
        pausing.result()
    until(lambda: not cluster.jobs())
    assert run.state == "cancelled"


def test_cancel_wins_over_a_pause_of_a_waiting_job(cluster):
    run = ns.submit(abs, -1, hold=True)
    for _ in range(5):
        at_once(run, "pause", "cancel")
        assert (run.state, cluster.jobs()) == ("cancelled", [])
        run.resume()


def test_a_cancel_that_crosses_a_resume_leaves_a_job_only_if_the_resume_came_last(cluster):
    run = ns.submit(abs, -1, hold=True)
    for _ in range(10):
        at_once(run, "cancel", "resume")
        assert (run.state, cluster.jobs()) in [("cancelled", []), ("pending", [run.job_id])]
        if run.state == "cancelled":
            run.resume()


@pytest.mark.parametrize("is_resumed_again", [False, True])
def test_cancel_does_not_wait_for_sbatch_and_the_late_job_is_removed(cluster, monkeypatch, is_resumed_again):
    run = ns.submit(abs, -1, hold=True)
    run.pause()
    make_sbatch_hang(monkeypatch)
    with ThreadPoolExecutor() as threads:
        resuming = threads.submit(run.resume)
        until(Path("hanging").exists)
        try:
            sh("timeout", 30, "nbslurm", "cancel", run.id)
            assert run.state == "cancelled"
            if is_resumed_again:
                run.resume()
        finally:
            Path("hanging").unlink()
        resuming.result()
    assert (run.state, cluster.jobs()) == (("pending", [run.job_id]) if is_resumed_again else ("cancelled", []))


@pytest.mark.parametrize("call", ["ns.submit(abs, -1, hold=True)", "ns.map(abs, [-1, -2], hold=True)"])
def test_ctrl_c_twice_while_sbatch_hangs_leaves_cancelled_runs_and_no_job(cluster, monkeypatch, call):
    make_sbatch_hang(monkeypatch)
    # A test that was started in the background inherits an ignored SIGINT.
    code = f"import signal, notebook_slurm as ns; signal.signal(signal.SIGINT, signal.default_int_handler); {call}"
    with Path("said").open("w") as said:
        kernel = subprocess.Popen([sys.executable, "-c", code], stderr=said, start_new_session=True)
    try:
        until(Path("hanging").exists)
        for times in (1, 2):
            os.killpg(kernel.pid, signal.SIGINT)  # as Jupyter interrupts a kernel
            until(lambda times=times: Path("said").read_text().count("Waiting for Slurm") == times, timeout=20)
    finally:
        Path("hanging").unlink()
        kernel.wait()
    assert Path("answered").exists()
    assert "KeyboardInterrupt" in Path("said").read_text()
    assert ({run.state for run in ns.runs()}, cluster.jobs()) == ({"cancelled"}, [])
