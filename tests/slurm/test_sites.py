"""What real sites do and the plain test cluster does not: grace times, limits, other clusters, odd networks."""

import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import notebook_slurm as ns
from notebook_slurm import job
from notebook_slurm.backends.slurm import commands
from tests.slurm.test_interruption import assert_exact, simple, training
from tests.support.cluster import sh, until
from tests.training import Brake, plain_fit, said, submit_fit

pytestmark = pytest.mark.both_sites


def test_preemption_with_a_grace_time_requeues_and_scancel_still_cancels(any_cluster):
    cluster, brake = any_cluster(GraceTime=20), Brake()
    run = training(submit_fit(simple, brake, partition="scavenger"))
    cluster.preempt()
    training(run, 2)
    assert said(run, "preempted at step")
    sh("scancel", run.job_id)
    assert run.wait().state == "cancelled"
    run.resume(partition="spot")  # which cancels the jobs that it preempts
    training(run, 3)
    cluster.preempt()
    assert run.wait().state == "paused"
    assert run.summary().reason.startswith("preempted, and it was not requeued")
    brake.release()
    run.resume(partition="main")
    assert_exact(run, plain_fit(simple), 3)


def count_until_told():
    def count():
        seen = []
        for step in job.steps(100, seen=seen):
            seen.append(step)
            time.sleep(0 if os.path.exists("go") else 0.3)
        return seen

    return count


def test_a_session_that_is_preempted_with_a_grace_time_hands_its_runs_on(any_cluster):
    cluster = any_cluster(GraceTime=20)
    ns.session(partition="scavenger")
    running, waiting = ns.submit(count_until_told()), ns.submit(abs, -1)
    until(lambda: running.step > 1)
    cluster.preempt()
    until(lambda: said(running, "preempted at step"))
    Path("go").touch()
    assert (running.result(), running.attempt, waiting.result()) == (list(range(100)), 2, 1)


def test_preemption_that_is_announced_as_the_time_limit_is(any_cluster):
    cluster = any_cluster(GraceTime=20, SlurmctldParameters="preempt_send_user_signal")
    run = ns.submit(count_until_told(), partition="scavenger", max_requeues=0)
    until(lambda: run.step > 1)
    cluster.preempt()
    until(lambda: said(run, "preempted at step"))
    Path("go").touch()
    assert run.result() == list(range(100))
    until(lambda: not cluster.jobs(), timeout=30)  # and Slurm does not start it once more


@pytest.mark.parametrize("leave", ["sys.exit(0)", "os._exit(0)"])
def test_a_script_that_exits_in_its_sigterm_handler_has_not_completed(any_cluster, leave):
    cluster = any_cluster(GraceTime=20, ProctrackType="proctrack/linuxproc")
    Path("train.py").write_text(f"""
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: {leave})
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    print("begun"), time.sleep(600)
""")
    run = ns.script("train.py", partition="scavenger")
    until(lambda: "begun" in run.logs())
    cluster.preempt()
    assert (run.wait().state, run.attempt) == ("completed", 2)


@pytest.mark.parametrize(("largest", "at_once"), [(11, None), (11, 3), (4, 2)])
def test_a_map_larger_than_an_array_is_split(any_cluster, largest, at_once):
    any_cluster(MaxArraySize=largest)

    def square(number):
        began = time.time()
        print("item", number)
        return number**2, began, time.time()

    count = 23 if largest == 11 else 5
    runs = ns.map(square, range(count), max_concurrent=at_once, mem="400M", hold=True)
    queue = commands.queue()
    assert [queue[run.tracker.folder.job_script(1)].id for run in runs] == [run.job_id for run in runs]
    assert [run.id.rpartition("-")[2] for run in runs] == list(map(str, range(count)))
    if at_once:
        throttled, last = (sh("scontrol", "show", "job", run.job_id) for run in (runs[0], runs[-1]))
        assert "Dependency=afterany" in last and ("ArrayTaskThrottle=3" in throttled or largest == 4)
    sh("scontrol", "release", ",".join(dict.fromkeys(run.job_id.partition("_")[0] for run in runs)))
    results = [run.result() for run in runs]
    assert [value for value, _, _ in results] == [number**2 for number in range(count)]
    assert all("job starts" in (run.path / "jobs/1.log").read_text() for run in runs)


@pytest.mark.second_site
def test_a_map_over_the_submit_limit_is_refused_whole(cluster):
    with cluster.submit_limit(15), pytest.raises(ns.SlurmError, match="you may have no more jobs in the queue"):
        ns.map(abs, range(23), hold=True)
    until(lambda: not cluster.jobs())
    assert ns.runs() == []


@pytest.mark.second_site
def test_a_run_on_another_cluster_has_every_control(cluster, monkeypatch):
    with cluster.another_cluster() as name:
        run = ns.submit(count_until_told(), clusters=name)
        until(lambda: run.step > 1)
        assert cluster.jobs() == []
        run.requeue()
        until(lambda: run.attempt == 2 and run.state == "running", timeout=60)  # so its hold was lifted
        run.cancel()
        until(lambda: not sh("squeue", "-M", name, "-h", "-o", "job %i").count("job "))
        Path("go").touch()
        run.resume()
        assert run.result() == list(range(100))
        monkeypatch.setenv("SLURM_CLUSTERS", name)
        assert ns.submit(lambda: os.environ["SLURM_CLUSTER_NAME"]).result() == name
        monkeypatch.delenv("SLURM_CLUSTERS")


def test_extra_words_reach_sbatch_and_srun(cluster):
    words = {"sbatch_args": ["--comment", "it's a \\ #1"], "srun_args": "--job-name='a step'"}
    run = ns.submit(lambda: os.popen("squeue -hs -o %j").read(), **words)
    assert "a step" in run.result()
    assert sh("squeue", "-h", "-t", "all", "-j", run.job_id, "-o", "%k") == "it's a \\ #1"


@pytest.mark.parametrize(
    ("options", "address"),
    [({}, "n1"), ({"interface": "eth0"}, "10.77.0.11"), ({"setup": "export MASTER_ADDR=10.77.0.11"}, "10.77.0.11")],
)
def test_ranks_meet_across_nodes(cluster, options, address):
    def add_up():
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        return total.item(), os.environ["MASTER_ADDR"]

    assert ns.submit(add_up, nodes=2, **options).result() == (2, address)


def test_an_interface_that_the_nodes_lack_is_named(cluster):
    with pytest.raises(ns.RunFailed, match="interface is ib0, but n1 has IPv4 addresses only on eth0"):
        ns.submit(print, nodes=2, interface="ib0").result()
