"""Preemption, requeues, signals, time limits and crashed nodes."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightning as L
import psutil
import pytest

import notebook_slurm as ns
from notebook_slurm.lifecycle.events import Request
from notebook_slurm.lifecycle.states import Action
from tests.support.cluster import sh, until
from tests.support.fits import assert_exact, simple, training
from tests.support.system import CHECKOUT
from tests.training import (
    Brake,
    Interrupt,
    Net,
    assert_same_weights,
    loaders,
    plain_ddp_fit,
    plain_fit,
    said,
    submit_fit,
)

LINUXPROC = {"ProctrackType": "proctrack/linuxproc"}
both_trackers = pytest.mark.parametrize(
    "tracker", [{"ProctrackType": "proctrack/cgroup"}, LINUXPROC], ids=["cgroup", "linuxproc"]
)


def with_workers():
    return Net(), loaders(num_workers=1), {"max_epochs": 20}


def test_preemption_and_a_requeue_from_outside_with_loader_workers(tracked_cluster):
    brake = Brake()
    run = training(submit_fit(with_workers, brake, partition="scavenger"))
    tracked_cluster.preempt()
    until(lambda: run.state == "requeuing")
    until(lambda: said(run, "preempted at step"))
    # This hold is not ours to lift.
    until(lambda: "held until its start time" in run.summary().reason)
    tracked_cluster.lift_hold(run.job_id)
    training(run, 2)
    sh("scontrol", "requeue", run.job_id)
    tracked_cluster.lift_hold(run.job_id)
    assert said(run, "requeued from outside at step")
    brake.release()
    assert_exact(run, plain_fit(with_workers), 2)


def test_scancel_and_preemption_for_good_save_and_never_revive(tracked_cluster):
    brake = Brake()
    run = training(submit_fit(simple, brake))
    sh("scancel", run.job_id)
    assert run.wait().state == "cancelled"
    assert tracked_cluster.jobs() == []
    assert f"step-{run.step}-" in run.checkpoints[-1].name
    run.resume(partition="spot")
    training(run, 2)
    tracked_cluster.preempt()
    assert run.wait().state == "paused"
    assert run.summary().reason.startswith("preempted")
    brake.release()
    run.resume(partition="main")
    assert_exact(run, plain_fit(simple), 2)


def test_signals_to_one_rank_of_two_nodes_and_during_start_up(tracked_cluster):
    def build():
        return Net(), loaders(num_workers=1), {"max_epochs": 3}

    expected = plain_ddp_fit(build, nodes=2).result()
    run = submit_fit(build, Interrupt(("validation", 0, 0), ("train", 1, 5), rank=1), nodes=2)
    until(lambda: run.state == "running")
    until(lambda: len([each for each in tracked_cluster.job_processes() if "python" in each.name()]) >= 5)
    sh("scancel", "--signal=USR2", run.job_id)
    assert_exact(run, expected, 2)
    assert said(run, "time limit before the first step")


def test_requeue_pressed_again_and_again(cluster):
    brake = Brake()
    run = training(submit_fit(simple, brake))
    with ThreadPoolExecutor(5) as threads:
        list(threads.map(lambda _: run.requeue(), range(5)))
    training(run, 2)
    run.tracker.folder.add_request(Request("late", 1, Action.REQUEUE))
    kept = run.checkpoint()
    assert run.attempt == 2
    for attempt in (3, 4):
        run.requeue()
        training(run, attempt)
    assert len(run.checkpoints) == 3  # the one asked for, and the last two
    brake.release()
    assert_exact(run, plain_fit(simple), 3)
    assert run.attempt == 4
    assert list(run.metrics["train_loss_step"].dropna().index) == list(range(240))
    assert run.checkpoints[0] == kept
    assert len(run.checkpoints) == 2  # the one asked for, and the result
    until(lambda: sorted(run.checkpoints) == sorted((run.path / "checkpoints").iterdir()))


@both_trackers
def test_with_no_kernel_and_requeueing_forbidden_the_time_limit_resubmits(any_cluster, tracker):
    cluster = any_cluster(**tracker)
    Path("start.py").write_text(
        f"import sys; sys.path.insert(0, {str(CHECKOUT)!r})\n"
        "from tests.support.fits import simple\n"
        "from tests.training import Brake, submit_fit\n"
        "submit_fit(simple, Brake(0.4), time=1, no_requeue=True)"
    )
    sh(sys.executable, "start.py")
    [events] = Path("slurm_runs").glob("*/events.jsonl")
    until(lambda: "resumed exactly" in events.read_text())
    Path("brake").unlink()
    until(lambda: not cluster.jobs())
    [run] = ns.runs()
    assert said(run, "time limit at step")
    assert said(run, "Slurm would not requeue the job")
    assert_same_weights(run.result(), plain_fit(simple))


@pytest.mark.parametrize("node", ["n1", "n2"])
def test_a_crashed_node(cluster, node):
    def build():
        return Net(), loaders(), {"max_epochs": 60}

    expected = plain_ddp_fit(build, nodes=2).result()
    brake = Brake()
    run = training(submit_fit(build, brake, nodes=2, checkpoint_every="3s"))
    until(lambda: run.checkpoints and run.step > int(run.checkpoints[-1].name.split("-")[1]) + 2)
    cluster.crash(node)
    cluster.boot(node)
    brake.release()
    if node == "n1":  # Slurm requeues it; for another node, either Slurm or we may be the first
        cluster.lift_hold(run.job_id)
    else:
        until(lambda: run.state == "requeuing")
        if not said(run, "lost a node"):
            cluster.lift_hold(run.job_id)
    assert_exact(run, expected, 1)
    assert list(run.metrics["train_loss_step"].dropna().index) == list(range(360))


@both_trackers
def test_a_step_that_outlasts_the_grace_period(any_cluster, tracker):
    class Stalls(L.Callback):
        def on_train_batch_end(self, *_):
            if Path("stall").exists():
                Path("stall").rename("stalled")
                time.sleep(600)

    cluster, brake = any_cluster(KillWait=2, **tracker), Brake()
    run = submit_fit(simple, brake, Stalls(), checkpoint_every="1s")
    until(lambda: run.checkpoints)
    Path("stall").touch()
    until(Path("stalled").exists)
    sh("scontrol", "requeue", run.job_id)
    brake.release()
    cluster.lift_hold(run.job_id)
    assert_same_weights(run.result(), plain_fit(simple))
    assert said(run, "the grace period was too short")
    assert said(run, "continuing from the checkpoint of step")


def test_attempts_that_die_before_any_progress_are_given_up(tracked_cluster):
    def work():
        # As on a node that dies: the leader has no time to record anything.
        for process in psutil.Process().parent().children():
            if process.pid != os.getpid():
                process.suspend()
                subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]])
                process.kill()

    run = ns.submit(work)
    for attempt in range(1, 4):
        until(lambda attempt=attempt: run.attempt == attempt and run.state == "requeuing")
        tracked_cluster.lift_hold(run.job_id)
    with pytest.raises(ns.RunFailed, match="3 attempts in a row ended before they saved"):
        run.result()
