"""However a job ends, its run reaches the true state and names the cause."""

import ctypes
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import notebook_slurm as ns
from notebook_slurm.store.fresh import read_fresh
from tests.support.cluster import as_admin, sh, until
from tests.training import Brake, Net, Noisy, loaders, submit_fit


def waiter():
    def wait():
        print("begun")
        while not os.path.exists("go"):
            time.sleep(0.05)
        return 42

    return wait


def started(run):
    until(lambda: "begun" in run.logs())
    return run


def shown(run):
    """As a process that has never seen the run finds it."""
    return json.loads(sh("nbslurm", "show", run.id, "--json"))


def faults():
    def raises():
        raise KeyError("missing")

    def segfault():
        ctypes.string_at(0)

    def exits():
        os._exit(3)

    def hog():
        kept = []
        while True:
            kept.append(b"x" * 20_000_000), time.sleep(0.05)

    return {
        "raises": (raises, "KeyError: 'missing'", 'raise KeyError("missing")'),
        "segfault": (segfault, "Segmentation fault", "ctypes.string_at(0)"),
        "exits": (exits, "exited with status 3", ""),
        "hog": (hog, "out of memory", 'kept.append(b"x" * 20_000_000)'),
    }


@pytest.mark.parametrize("fault", faults())
def test_a_failure_names_its_cause_and_line(cluster, fault):
    function, cause, line = faults()[fault]
    with pytest.raises(ns.RunFailed) as raised:
        ns.submit(function, mem="900M").result(timeout=60)
    assert cause in str(raised.value).splitlines()[0]
    assert line in str(raised.value)


def test_sys_exit_in_a_fit_is_a_failure(cluster):
    class Quits(Net):
        def on_train_epoch_end(self):
            sys.exit(0)

    with pytest.raises(ns.RunFailed, match=r"(?s)sys.exit\(0\) was called.*in on_train_epoch_end"):
        submit_fit(lambda: (Quits(), loaders(), {"max_epochs": 3})).result()


def test_one_rank_of_four_raises(cluster):
    class Fails(Net):
        def training_step(self, batch):
            if self.global_rank == 2 and self.global_step == 1:
                Path("raised").touch()
                raise ValueError("only here")
            return super().training_step(batch)

    run = submit_fit(lambda: (Fails(), loaders(), {"max_epochs": 3, "devices": 2}), nodes=2)
    until(Path("raised").exists)
    with pytest.raises(ns.RunFailed, match=r"(?s)failed: rank 2 on n2: ValueError: only here.*raise ValueError"):
        run.result(timeout=15)
    until(lambda: not cluster.jobs())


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
    events.write_text(whole[: whole.index('{"type":"memo"')])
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
    cluster.stop_controller()
    try:
        until(lambda: run.summary().stale and waiting.summary().stale)
        assert (run.state, waiting.state) == ("running", "pending")
        assert "not answering" in shown(run)["stale"]
        with pytest.raises(ns.SlurmError):
            waiting.cancel()
        Path("go").touch()
        assert run.result() == 42
    finally:
        cluster.start_controller()
    until(lambda: not waiting.summary().stale)
    assert waiting.state == "pending"


@pytest.mark.slow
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


def stubborn_work():
    def ignore_term(*_):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def work(then_wait):
        work.pool = multiprocessing.Pool(2, ignore_term)
        work.batches = iter(DataLoader(Noisy(), num_workers=1, persistent_workers=True, worker_init_fn=ignore_term))
        work.pool.apply_async(time.sleep, [600])
        daemon = subprocess.check_output("setsid sh -c 'trap \"\" TERM; exec sleep 600' >&- & echo $!", shell=True)
        print("begun", int(daemon))
        time.sleep(600 * then_wait)
        return 42

    return work


def test_nothing_lingers(tracked_cluster):
    finishing, cancelled = (started(ns.submit(stubborn_work(), wait)) for wait in (False, True))
    cancelled.cancel()
    assert finishing.result(timeout=40) == 42
    until(lambda: not tracked_cluster.jobs(), timeout=25)
    assert tracked_cluster.job_processes() == []


@pytest.mark.slow
def test_nothing_lingers_locally():
    run = started(ns.submit(stubborn_work(), True))
    daemon = Path("/proc", run.logs().split()[-1])
    assert daemon.exists()
    run.cancel()
    until(lambda: not daemon.exists() and not Path("/proc", run.job_id, "cwd").exists(), timeout=25)
    assert run.state == "cancelled"


@pytest.mark.slow
def test_a_local_job_that_is_killed_fails():
    run = started(ns.submit(waiter()))
    os.killpg(os.getpgid(int(run.job_id)), signal.SIGKILL)
    with pytest.raises(ns.RunFailed, match="killed without a word"):
        run.result(timeout=10)


@pytest.mark.slow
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


def test_nothing_is_unpickled_from_someone_elses_folder(cluster):
    run = ns.submit(abs, -1).wait()
    run.path.chmod(0o755)  # as its owner would, to share it
    as_admin(os.chown)(run.path, 12345, 12345)
    with pytest.raises(ns.UsageError, match="belongs to another user"):
        ns.attach(run.path).result()


def test_a_run_whose_folder_was_deleted_can_still_be_cancelled(cluster):
    run = started(ns.submit(waiter()))
    shutil.rmtree(run.path, ignore_errors=True)
    assert (run.state, cluster.jobs()) == ("failed", [run.job_id])
    with pytest.raises(ns.UsageError, match="has been deleted"):
        run.resume()
    run.cancel()
    until(lambda: not cluster.jobs())
