"""Sessions: runs in forks of a warm process, in order, and what becomes of them when the session ends."""

import ctypes
import gzip
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import notebook_slurm as ns
from tests.support.cluster import sh, until
from tests.support.kernel import MODEL_CELL
from tests.support.work import counter
from tests.training import Brake, Net, assert_same_weights, loaders, plain_fit, resumes, said, submit_fit


def build():
    return Net(), loaders(), {"max_epochs": 3}


def is_in(session, run):
    return run.tracker.history.submissions[1].session == str(session.path)


def waiter(name="go"):
    def wait():
        print("begun")
        while not os.path.exists(name):
            time.sleep(0.02)
        return time.time()

    return wait


def test_runs_are_fresh_forks_and_no_fault_ends_the_session(cluster, monkeypatch, capsys):
    monkeypatch.setenv("GOES", "1"), monkeypatch.setenv("FROM_SETUP", "old")
    session = ns.session(nodes=2, gpus=4, cpus_per_task=2, mem="2G", time="2h", setup="export FROM_SETUP=$FROM_SETUP+")
    early = ns.submit(waiter())
    later = [ns.submit(time.time) for _ in range(3)]
    assert session.wait() is ns.session(
        nodes=2, gpus=4, cpus_per_task=2, mem="2G", time="2h", setup="export FROM_SETUP=$FROM_SETUP+"
    )
    until(lambda: f"running {early.id}, 3 waiting, 1h 5" in sh("nbslurm", "ls"))
    assert later[0].summary().reason == "waiting its turn in the session"
    later.pop(1).cancel()
    Path("go").touch()
    times = [run.result() for run in (early, *later)]
    assert times == sorted(times)

    def litter():
        sys.left_behind, os.environ["LEFT"] = True, "1"
        torch.set_default_dtype(torch.float64)
        return subprocess.Popen(["setsid", "sleep", "999"]).pid

    def look():
        names = ["LEFT", "GOES", "COMES", "FROM_SETUP", "CUDA_VISIBLE_DEVICES", "WORLD_SIZE"]
        return hasattr(sys, "left_behind"), torch.get_default_dtype(), [os.environ.get(name) for name in names]

    ns.submit(litter).result()
    monkeypatch.delenv("GOES"), monkeypatch.setenv("COMES", "2"), monkeypatch.setenv("FROM_SETUP", "new")
    assert ns.submit(look, gpus=1).result() == (False, torch.float32, [None, None, "2", "new+", "0", "1"])
    assert not [each for each in cluster.job_processes() if each.cmdline() == ["sleep", "999"]]
    Path("untidy.py").write_text(
        "import atexit, gzip, threading, time\nplain, packed = open('plain', 'w'), gzip.open('packed', 'wt')\n"
        "plain.write('now'), packed.write('packed'), atexit.register(plain.write, ' at exit')\n"
        "threading.Timer(0.2, plain.write, [' later']).start()"
    )
    ns.script("untidy.py", gpus=1).result()
    assert (Path("plain").read_text(), gzip.decompress(Path("packed").read_bytes())) == ("now later at exit", b"packed")
    Path("draw.py").write_text("import os, torch, numpy; print('drew', torch.rand(1).item(), numpy.random.rand())")
    drawn = ns.script("draw.py").wait().logs().split()
    assert len({word for word in drawn if word.startswith("0.")}) == 8

    def hog():
        return len(b"x" * 3_000_000_000)

    for fault, cause in (
        (lambda: ctypes.string_at(0), "Segmentation"),
        (hog, "out of memory"),
        (lambda: 1 / 0, "Zero"),
    ):
        with pytest.raises(ns.RunFailed, match=cause):
            ns.submit(fault).result()
    assert ns.submit(os.killpg, 0, 15).wait().state in ("paused", "completed")
    hung = ns.submit(lambda: (print("begun"), sum(range(10**15))))
    until(lambda: "begun" in hung.logs())
    hung.cancel()

    def add():
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        return int(total)

    assert ns.submit(add, ntasks=4, nodes=2).result() == 4
    assert (session.state, session.attempt, cluster.jobs()) == ("running", 1, [session.job_id])
    assert all(is_in(session, run) for run in ns.runs()[1:])

    capsys.readouterr()
    monkeypatch.setenv("NEW_TOKEN", "abc")
    misfits = [({}, "NEW_TOKEN has been set"), ({"mem": "3G"}, "more memory"), ({"partition": "debug"}, "--partition")]
    for options, why in [*misfits, ({"time": "3h"}, "more time")]:
        apart = ns.submit(print, **options)
        assert not is_in(session, apart)
        assert why in capsys.readouterr().out
        apart.cancel()
        monkeypatch.delenv("NEW_TOKEN", raising=False)
    with pytest.raises(ns.UsageError, match="Stop it first"):
        ns.session(gpus=1)
    session.stop()
    until(lambda: not cluster.jobs())


def test_a_fit_in_a_session_has_every_control_and_carries_on_exactly(backend):
    brake = Brake()
    with ns.session() as session:
        run = submit_fit(build, brake)
        until(lambda: run.step > 1)
        assert run.checkpoint().exists()
        assert "no handler" in run.signal("USR1")
        run.pause()
        run.resume()
        until(lambda: len(resumes(run)) == 1)
        assert run.job_id == session.job_id
        run.requeue()
        assert run.job_id != session.job_id

        Path("brake").touch()
        torch.manual_seed(1)
        outliving, waiting = ns.submit(counter()), ns.submit(abs, -42)
        until(lambda: outliving.step > 1)
    assert session.state == "completed"
    brake.release()
    assert_same_weights(run.result(), plain_fit(build))
    assert [line[:15] for line in resumes(run)] == ["resumed exactly"] * 2
    torch.manual_seed(1)
    assert (outliving.result(), outliving.attempt, waiting.result()) == (counter()(), 2, 42)
    assert said(outliving, "its session ended at step")


def test_a_session_that_is_preempted_hands_on_its_runs_and_one_that_is_cancelled_does_not(cluster):
    Path("brake").touch()
    session = ns.session(partition="scavenger", nodes=2)
    running, waiting = ns.submit(counter()), ns.submit(abs, -42)
    until(lambda: running.step > 1)
    cluster.preempt()
    until(lambda: said(running, "preempted at step") and waiting.job_id != session.job_id)
    cluster.lift_hold(session.job_id)
    cancelled, never_begun = ns.submit(counter()), ns.submit(abs, -1)
    until(lambda: cancelled.step > 1)
    sh("scancel", session.job_id)
    assert (cancelled.wait().state, never_begun.wait().state) == ("cancelled", "paused")
    assert cancelled.checkpoints
    Path("brake").unlink()
    assert (running.wait().state, waiting.result(), session.state) == ("completed", 42, "cancelled")


def test_the_time_limit_of_a_session_moves_its_run_to_a_job(cluster):
    Path("brake").touch()
    session = ns.session(time="1h")
    run = ns.submit(counter())
    until(lambda: run.step > 1)
    sh("scancel", "--signal=USR2", session.job_id)  # as Slurm warns
    until(lambda: session.state == "completed")
    Path("brake").unlink()
    assert (run.wait().state, run.attempt) == ("completed", 2)
    assert said(run, "time limit at step")


def test_stopping_a_session_that_is_still_queued_loses_no_run(cluster):
    session = ns.session(begin="now+1hour")
    run = ns.submit(abs, -42)
    assert is_in(session, run)
    session.stop()
    assert (session.state, run.result()) == ("stopped", 42)


def test_a_session_outlives_its_kernel_and_frees_itself(cluster, kernel):
    Path("helper.py").write_text("VALUE = 1")
    kernel.run("%load_ext notebook_slurm\nimport notebook_slurm as ns, helper")
    assert len(kernel.run("%slurm_session start --idle-timeout 20s --time 1h").widgets) == 1
    kernel.run(MODEL_CELL)
    kernel.run("run = %slurm_fit model dm --max-epochs 1 --wait")
    kernel.run("class Twice(nn.Module):\n    def forward(self, x): return helper.VALUE * 3")
    assert kernel.value("ns.submit(Twice(), 0).result()") == 3
    Path("helper.py").write_text("VALUE = 20")
    assert kernel.value("ns.submit(Twice(), 0).result()") == 60
    until(lambda: "idle, frees its nodes if unused for" in kernel.value("repr(ns.attach('session'))"))

    kernel.kill_and_restart()
    kernel.run("%load_ext notebook_slurm")
    kernel.run("%%slurm --out job\nimport os\njob = os.environ['SLURM_JOB_ID']")
    assert [kernel.value("job")] == cluster.jobs()
    kernel.kill_and_restart()
    until(lambda: not cluster.jobs())
    assert "idle" in " ".join(json.loads(sh("nbslurm", "show", "session", "--json"))["history"])
    kernel.run("%load_ext notebook_slurm")
    assert "has ended: it has been idle" in kernel.run("%slurm_session status").text


def test_a_sweep_runs_in_a_session(cluster):
    from ray import tune

    with ns.session(cpus_per_task=2) as session:
        sweep = ns.tune(lambda config: config["x"] ** 2, {"x": tune.grid_search([2, 1])}, metric="m", mode="min")
        assert (sweep.wait().best_config, sweep.job_id) == ({"x": 1}, session.job_id)
        assert ns.submit(abs, -1).result() == 1
