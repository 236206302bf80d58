"""A run shows its true state when the queue, the controller or its folder could mislead."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import pytest

import notebook_slurm as ns
from notebook_slurm.store.files.fresh import read_fresh
from tests.support.cluster import as_admin, sh, until
from tests.support.work import count_until_told, started, waiter
from tests.training import Brake, Net, loaders, said, submit_fit


def shown(run):
    """As a process that has never seen the run finds it."""
    return json.loads(sh("nbslurm", "show", run.id, "--json"))


def test_a_job_that_has_left_the_queue(any_cluster):
    any_cluster(MinJobAge=2)
    Path("start.py").write_text(
        "import time, notebook_slurm as ns\n"
        "for name in 'cancelled', 'killed': ns.submit(time.sleep, 600, name=name)\n"
        "ns.submit(print, name='done')"
    )
    sh(sys.executable, "start.py")  # and so nothing watches them
    folders = {path.name.partition("-")[0]: path for path in Path("slurm_runs").iterdir()}
    until(lambda: all("started" in (path / "events.jsonl").read_text() for path in folders.values()))
    sh("scancel", f"--name={folders['cancelled'].name}")
    sh("scancel", "--signal=KILL", "--full", f"--name={folders['killed'].name}")
    until(lambda: not sh("squeue", "-h", "-t", "all"), every=0.5)
    for path in Path("slurm_runs").rglob("*"):
        os.utime(path, (time.time() - 100,) * 2)  # too long ago for anything still to be on its way
    states = {run["name"]: run["state"] for run in json.loads(sh("nbslurm", "ls", "--json"))}
    assert states.pop("killed") in ("failed", "cancelled")
    assert states == {"cancelled": "cancelled", "done": "completed"}


def test_a_reused_job_id_is_not_mistaken_for_the_run(any_cluster):
    Path("start.py").write_text("import notebook_slurm as ns; print(ns.submit(print, hold=True).job_id)")
    first = int.from_bytes(os.urandom(2)) * 1000
    any_cluster(FirstJobId=first)
    job_id = sh(sys.executable, "start.py")
    cluster = any_cluster(FirstJobId=first, MinJobAge=301)  # a controller that has lost its state
    assert sh("sbatch", "--parsable", "-o", "/dev/null", "--wrap", "sleep 600") == job_id
    for path in Path("slurm_runs").rglob("*"):
        os.utime(path, (time.time() - 100,) * 2)
    run = ns.attach(job_id)
    assert run.state == "failed"
    run.cancel()
    assert cluster.jobs() == [job_id]


def test_a_suspended_job_is_still_running(cluster):
    run = started(ns.submit(waiter()))
    as_admin(sh)("scontrol", "suspend", run.job_id)
    until(lambda: shown(run)["reason"] == "suspended by Slurm")
    assert run.state == "running"
    as_admin(sh)("scontrol", "resume", run.job_id)
    Path("go").touch()
    assert run.result() == 42


def test_a_late_result_is_waited_for(cluster):
    Path("start.py").write_text("import notebook_slurm as ns; ns.submit(abs, -42)")
    sh(sys.executable, "start.py")
    until(lambda: not cluster.jobs())
    [events] = Path("slurm_runs").glob("*/events.jsonl")
    whole = read_fresh(events).decode()
    events.write_text(whole[: whole.index('{"type":"result"')])
    run = ns.attach("abs")
    assert (run.tracker.job.state, run.state) == ("COMPLETED", "running")
    events.write_text(whole)
    assert run.result() == 42


def test_everything_is_prompt_behind_a_caching_mount(cluster):
    """The caches last 30 s, and each wait here is shorter."""
    brake = Brake()
    run = submit_fit(lambda: (Net(), loaders(), {"max_epochs": 50}), brake, root=cluster.cached, nodes=2)
    until(lambda: run.step > 0, timeout=28)
    until(lambda: "val_loss" in run.logs(0), timeout=15)
    began = time.monotonic()
    assert run.checkpoint().stat().st_size > 0
    assert "no handler" in run.signal("USR1")
    run.stop()
    assert run.result(timeout=15).layers[1].num_batches_tracked == run.step
    assert time.monotonic() - began < 25


def test_state_is_kept_and_marked_stale_while_the_controller_is_down(any_cluster):
    cluster = any_cluster(MessageTimeout=2)
    run, waiting = started(ns.submit(waiter())), ns.submit(waiter(), hold=True)
    unwanted = ns.submit(count_until_told())
    until(lambda: unwanted.step)
    cluster.stop_controller()
    try:
        until(lambda: run.summary().stale and waiting.summary().stale)
        assert (run.state, waiting.state) == ("running", "pending")
        assert "not answering" in shown(run)["stale"]
        unwanted.cancel()
        assert unwanted.state == "cancelled"
        until(lambda: said(unwanted, "cancelled at step"))
        Path("go").touch()
        assert run.result() == 42
    finally:
        cluster.start_controller()
    until(lambda: not waiting.summary().stale)
    assert waiting.state == "pending"


def test_a_run_whose_folder_was_deleted_can_still_be_cancelled(cluster):
    run = started(ns.submit(waiter()))
    shutil.rmtree(run.path, ignore_errors=True)
    assert (run.state, cluster.jobs()) == ("failed", [run.job_id])
    with pytest.raises(ns.UsageError, match="has been deleted"):
        run.resume()
    run.cancel()
    until(lambda: not cluster.jobs())
