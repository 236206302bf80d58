"""What happens when a run's folder is moved or deleted while its job is running."""

import shutil
import time
from pathlib import Path

import pytest

import notebook_slurm as ns
from tests.support.system import until


def test_a_run_whose_folder_was_moved_says_so_and_can_be_cancelled():
    run = ns.submit(time.sleep, 600)
    until(lambda: run.state == "running" and run.job_id)
    job = Path("/proc", run.job_id, "cwd")
    moved = ns.attach(run.path.rename(run.path.with_name("moved")))
    with pytest.raises(ns.UsageError, match="move the folder back, or cancel it"):
        moved.stacks()
    assert moved.state == "running"
    moved.cancel()
    until(lambda: not job.exists(), timeout=60)


def test_cancelling_a_deleted_run_frees_its_session():
    with ns.session():
        run, waiting = ns.submit(time.sleep, 600), ns.submit(abs, -1)
        until(lambda: run.state == "running")
        shutil.rmtree(run.path, ignore_errors=True)
        run.cancel()
        assert waiting.result(timeout=60) == 1


def test_a_run_that_was_moved_and_cancelled_in_a_session_can_be_resumed_while_that_lasts():
    def wait_unless_told():
        time.sleep(0 if Path("go").exists() else 600)
        return 42

    with ns.session():
        run = ns.submit(wait_unless_told)
        until(lambda: run.state == "running")
        moved = ns.attach(run.path.rename(run.path.with_name("moved")))
        moved.cancel()
        Path("go").touch()
        moved.resume()
        assert moved.result(timeout=60) == 42
