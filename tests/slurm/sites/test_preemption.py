"""Sites that warn a job before they preempt it."""

from pathlib import Path

import pytest

import notebook_slurm as ns
from tests.support.cluster import sh, until
from tests.support.fits import assert_exact, simple, training
from tests.support.work import count_until_told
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
