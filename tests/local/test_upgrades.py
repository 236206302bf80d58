"""The package is upgraded in place, under jobs and kernels of earlier releases and of this one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import notebook_slurm as ns
from notebook_slurm.backends import processes
from notebook_slurm.runtime.task import Task, package_copy_folder
from tests.conftest import require
from tests.support import releases
from tests.support.releases import COUNT
from tests.support.system import until
from tests.training import said


@pytest.fixture
def installed(tmp_path):
    require(releases.obstacle())
    return releases.Installation(tmp_path / "installed")


def counting_in(installed, release, code=COUNT):
    installed.install(release)
    path = installed.submit(code, "ns.submit(count)")
    until(Path("counting").exists)
    return ns.attach(path)


def upgraded_while_counting(installed, release):
    run = counting_in(installed, release)
    installed.install()
    return run


def assert_counts_to_the_end(run):
    Path("enough").touch()
    seen = run.result(timeout=120)
    assert seen == list(range(len(seen)))


def test_a_job_of_0_2_takes_checkpoint_and_stacks_and_then_finishes(installed):
    run = upgraded_while_counting(installed, "0.2.0")
    assert run.checkpoint().exists()
    assert "in count" in run.stacks()
    assert_counts_to_the_end(run)


def test_a_job_of_0_2_pauses_and_the_new_code_resumes_it(installed):
    run = upgraded_while_counting(installed, "0.2.0")
    run.pause()
    assert run.state == "paused"
    run.resume()
    assert_counts_to_the_end(run)
    assert said(run, "resumed exactly")


def test_a_job_of_0_2_is_cancelled(installed):
    run = upgraded_while_counting(installed, "0.2.0")
    run.cancel()
    until(lambda: not processes.is_alive(run.job_id, run.tracker.folder))
    assert run.state == "cancelled"


def test_a_session_of_0_2_gets_no_new_runs_and_can_be_stopped(installed, capsys):
    installed.install("0.2.0")
    session = ns.attach(installed.submit("import notebook_slurm as ns", "ns.session().wait()"))
    installed.install()
    session.use()
    run = ns.submit(len, "abc")
    assert "upgraded since the session began" in capsys.readouterr().out
    assert (run.result(), run.job_id != session.job_id) == (3, True)
    session.stop()
    until(lambda: not processes.is_alive(session.job_id, session.tracker.folder))
    assert session.state == "completed"


def test_stacks_is_refused_for_a_job_of_0_1_which_goes_on(installed):
    run = upgraded_while_counting(installed, "0.1.0")
    with pytest.raises(ns.UsageError, match="older release"):
        run.stacks()
    assert run.checkpoint().exists()


def test_what_a_later_release_may_ask_does_not_harm_a_job(installed):
    run = counting_in(installed, None)
    run.stacks()
    requests = run.path / "requests.jsonl"
    known = json.loads(requests.read_text().splitlines()[-1])
    later = [
        {"type": "invented", "time": 1},
        known | {"id": "unknown action", "action": "invented"},
        known | {"id": "unknown field", "invented": [1]},
    ]
    with requests.open("a") as file:
        file.writelines(json.dumps(record) + "\n" for record in later)
    answers = run.tracker.history.answers
    until(lambda: run.state != "running" or "unknown field" in answers)
    assert "older release" in answers["unknown action"].error
    assert "in count" in answers["unknown field"].value
    assert_counts_to_the_end(run)


def test_a_kernel_that_outlives_an_upgrade_is_told_to_restart(installed):
    installed.install()
    code = "import notebook_slurm as ns; print(flush=True); input(); ns.submit(len, 'abc')"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], env=installed.environment, text=True, **pipes) as kernel:
        kernel.stdout.readline()
        installed.install("0.2.0")
        _, complaint = kernel.communicate("\n")
    assert "UsageError: notebook-slurm has been upgraded since this process loaded it. Restart" in complaint


LATE_IMPORTS = """
import os, time
import notebook_slurm as ns

def count():
    open("counting", "w").close()
    while not os.path.exists("enough"):
        time.sleep(0.02)
    from notebook_slurm import job
    from torch.utils.data import DataLoader

    def total(batch):
        return sum(batch)

    loader = DataLoader(range(4), 2, collate_fn=total, num_workers=1, multiprocessing_context="spawn")
    return [list(loader) for _ in job.steps(1)]
"""


def with_its_copy(run):
    attempt = until(lambda: run.state and run.tracker.history.attempt)
    copy = package_copy_folder(attempt, Task(attempt.job_id, 0, 0, 0, 0, attempt.nodes))
    until((copy / "finished").exists)
    assert copy.stat().st_mode & 0o077 == 0
    return run, copy


def test_a_job_imports_and_spawns_from_its_own_copy_and_then_removes_it(installed):
    run, copy = with_its_copy(counting_in(installed, None, LATE_IMPORTS))
    installed.install("0.2.0")
    Path("enough").touch()
    assert run.result(timeout=120) == [[1, 5]]
    until(lambda: not copy.exists())


def test_a_job_saves_and_submits_its_successor_with_the_package_uninstalled(installed):
    """The successor's setup line holds it back until there is a package again."""
    run, _ = with_its_copy(counting_in(installed, None))
    installed.uninstall()
    run.requeue(setup="until [ -e reinstalled ]; do sleep 0.05; done")
    assert run.state == "requeuing"
    installed.install()
    Path("reinstalled").touch()
    assert_counts_to_the_end(run)
    assert said(run, "resumed exactly")
