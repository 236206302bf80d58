"""Every way of interrupting a run, on Slurm."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightning as L
import psutil
import pytest
import torch

import notebook_slurm as ns
from tests.support.cluster import sh, until
from tests.training import (
    Brake,
    Interrupt,
    Net,
    assert_same_weights,
    loaders,
    plain_ddp_fit,
    plain_fit,
    resumes,
    said,
    submit_fit,
)

LINUXPROC = {"ProctrackType": "proctrack/linuxproc"}
both_trackers = pytest.mark.parametrize(
    "tracker", [{"ProctrackType": "proctrack/cgroup"}, LINUXPROC], ids=["cgroup", "linuxproc"]
)


def simple():
    return Net(), loaders(), {"max_epochs": 20}


def with_workers():
    return Net(), loaders(num_workers=1), {"max_epochs": 20}


def training(run, attempt=1):
    """Until this attempt has made two steps."""
    until(lambda: run.attempt == attempt and run.state == "running")
    first = run.tracker.history.attempts[-1].resumes_step
    until(lambda: (attempt == 1 or not first or len(resumes(run)) >= attempt - 1) and run.step > first + 1)
    return run


def assert_exact(run, expected, count):
    assert_same_weights(run.result(), expected)
    assert [line.startswith("resumed exactly") for line in resumes(run)] == [True] * count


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


def test_requeue_pressed_again_and_again(tracked_cluster):
    brake = Brake()
    run = training(submit_fit(simple, brake))
    with ThreadPoolExecutor(5) as threads:
        list(threads.map(lambda _: run.requeue(), range(5)))
    training(run, 2)
    run.tracker.folder.add_request("request", id="late", attempt=1, action="requeue")
    kept = run.checkpoint()
    assert run.attempt == 2
    for attempt in (3, 4):
        run.requeue()
        training(run, attempt)
    brake.release()
    assert_exact(run, plain_fit(simple), 3)
    assert run.attempt == 4
    assert list(run.metrics["train_loss_step"].dropna().index) == list(range(240))
    assert run.checkpoints[0] == kept
    assert sorted(run.checkpoints) == sorted((run.path / "checkpoints").iterdir())
    assert len(run.checkpoints) == 4  # the one asked for, the last two, and the result


def test_pause_stop_and_resume_keep_one_history(backend):
    brake = Brake()
    run = training(submit_fit(simple, brake))
    run.pause()
    with pytest.raises(ns.RunFailed, match="is paused"):
        run.result()
    run.resume()
    training(run, 2).requeue()
    training(run, 3).stop()
    assert run.state == "stopped"
    assert run.result().layers[1].num_batches_tracked == run.step
    run.resume()
    training(run, 4).cancel()
    assert run.state == "cancelled"
    brake.release()
    run.resume()
    assert_exact(run, plain_fit(simple), 4)


def test_a_waiting_run_can_be_paused_and_moved(cluster):
    run = ns.submit(lambda: os.environ["SLURM_JOB_PARTITION"], hold=True)
    run.pause()
    assert (run.state, cluster.jobs()) == ("paused", [])
    run.resume()
    with pytest.raises(ns.SlurmError, match="invalid partition"):
        run.requeue(partition="nope")
    assert run.state == "pending"
    run.requeue(partition="debug", hold=False)
    assert run.result() == "debug"


def test_resizing_continues_correctly_and_says_so(cluster):
    class Records(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            with Path(f"epoch-{trainer.current_epoch}").open("a") as file:
                file.write("".join(f"{float(value)}\n" for value in batch[0][:, 0]))

    def build():
        data = torch.utils.data.TensorDataset(torch.randn(1600, 8), torch.zeros(1600).long())
        return Net(), [torch.utils.data.DataLoader(data, batch_size=8, shuffle=True)], {"max_epochs": 1}

    brake = Brake()
    run = training(submit_fit(build, brake, Records(), nodes=2))
    first_job = run.job_id
    run.requeue(nodes=1, partition="debug")
    brake.release()
    assert run.wait().state == "completed"
    assert run.job_id != first_job
    assert "not exactly: the number of processes changed from 2 to 1" in resumes(run)[0]
    seen = Path("epoch-0").read_text().split()
    assert len(seen) == 1600


@both_trackers
def test_with_no_kernel_and_requeueing_forbidden_the_time_limit_resubmits(any_cluster, tracker):
    cluster = any_cluster(**tracker)
    Path("start.py").write_text(
        f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r})\n"
        "from tests.slurm.test_interruption import Brake, simple, submit_fit\n"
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


@pytest.mark.slow
def test_the_time_limit_requeues_at_most_max_requeues_times():
    run = submit_fit(simple, Interrupt(("train", 0, 2), ("train", 1, 2)), max_requeues=1).wait()
    assert (run.state, run.attempt, run.step) == ("paused", 2, 15)
    assert "time limit after 1 requeues" in run.summary().reason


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


def test_sigkill_during_a_save_and_a_damaged_checkpoint(tracked_cluster, tmp_path):
    die = tmp_path / "die"  # where no host caches that it is missing

    class Dies:
        def __reduce__(self):
            os.kill(os.getpid(), signal.SIGKILL)

    class DiesInSave(L.Callback):
        def on_save_checkpoint(self, trainer, module, checkpoint):
            if die.exists():
                die.unlink()
                checkpoint["last"] = Dies()

    brake = Brake()
    run = training(submit_fit(simple, brake, DiesInSave()))
    good, newest = run.checkpoint(), run.checkpoint()
    die.touch()
    with pytest.raises(ns.UsageError, match="the run is failed"):
        run.checkpoint()
    assert sorted((run.path / "checkpoints").iterdir()) == sorted([good, newest])
    content = bytearray(newest.read_bytes())
    content[content.index(torch.load(newest)["state_dict"]["layers.0.weight"].numpy().tobytes())] ^= 1
    newest.write_bytes(content)
    brake.release()
    run.resume()
    assert_exact(run, plain_fit(simple), 1)
    assert said(run, "is damaged (its checksum is wrong)")
    assert resumes(run)[0].endswith(f" {good.name.split('-')[1]}")


def test_a_full_disk(tracked_cluster):
    def build():
        return Net(width=20_000), loaders(), {"max_epochs": 20}

    brake, filler = Brake(), tracked_cluster.small / "filler"
    run = training(submit_fit(build, brake, root=tracked_cluster.small))
    run.checkpoint()
    space = os.statvfs(tracked_cluster.small)
    filler.write_bytes(bytes(space.f_bavail * space.f_bsize - 500_000))
    with pytest.raises(ns.UsageError, match="No space left"):
        run.checkpoint()
    with pytest.raises(ns.UsageError, match=r"No space left.*training goes on"):
        run.pause()
    sh("scontrol", "requeue", run.job_id)
    until(lambda: len(said(run, "the previous checkpoint stands")) == 3)
    filler.unlink()
    brake.release()
    tracked_cluster.lift_hold(run.job_id)
    assert_exact(run, plain_fit(build), 1)
    assert resumes(run)[0].endswith(f" {run.checkpoints[0].name.split('-')[1]}")


def test_only_the_runs_own_newest_checkpoint_is_resumed(tracked_cluster):
    trainer = L.Trainer(max_epochs=1, logger=False)
    trainer.fit(Net(), *loaders())
    trainer.save_checkpoint("hpc_ckpt_1.ckpt")

    def build():
        return Net(), loaders(), {"max_epochs": 2, "default_root_dir": os.getcwd()}

    stray = submit_fit(build)
    given = submit_fit(build, Interrupt(("train", 1, 3)), ckpt_path="hpc_ckpt_1.ckpt")
    assert_same_weights(stray.result(), plain_fit(build))
    assert resumes(given.wait()) == ["resumed exactly at step 16"]
    assert list(given.metrics["step"]) == list(range(13, 25))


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


@pytest.mark.slow
def test_a_checkpoint_loads_where_this_package_is_not_installed():
    run = submit_fit(lambda: (Net(), loaders(), {"max_epochs": 1}), Interrupt(("train", 0, 3))).wait()
    code = (
        f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); sys.modules['notebook_slurm'] = None\n"
        "from tests.training import Net\n"
        "print([int(Net.load_from_checkpoint(path).layers[1].num_batches_tracked) for path in sys.argv[1:]])"
    )
    assert sh(sys.executable, "-c", code, *run.checkpoints) == "[4, 12]"


@pytest.mark.slow
def test_the_leader_ignores_whoever_lacks_the_token():
    brake = Brake()
    run = training(submit_fit(simple, brake))
    attempt = run.tracker.history.attempts[-1]
    hello = {"type": "hello", "token": "wrong", "role": "supervisor", "rank": 0, "host": "x"}
    for greeting in (
        b"GET / HTTP/1.0\n",
        b"[]\n",
        json.dumps(hello).encode() + b'\n{"type":"signalled","name":"TERM"}\n',
    ):
        with socket.create_connection((attempt.address, attempt.leader_port)) as stranger:
            stranger.sendall(greeting)
            assert stranger.recv(1) == b""
    brake.release()
    assert (run.wait().state, run.attempt) == ("completed", 1)
