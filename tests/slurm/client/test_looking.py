"""Looking at a run changes nothing, so every process works out for itself how a job ended that left no word."""

import json
import os
import sys
import time
from pathlib import Path

import pytest

import notebook_slurm as ns
from tests.support.cluster import sh, until
from tests.support.programs import program

LOOK = """
import contextlib, notebook_slurm as ns
from notebook_slurm.ui.server.sidebar import Sidebar
from notebook_slurm.ui.widgets.run_panel import Panel

for run in ns.runs():
    with contextlib.suppress(TimeoutError, ns.RunFailed):
        ns.attach(run.id).result(timeout=0.3)
    repr(run), run.history, run.logs(), run.latest(), run.metrics, run.checkpoints
    Panel(run, on_new_state=lambda: None)
    Sidebar().detail(run.id, "", "")
"""


def contents():
    """Every file and folder of the runs. A folder's time shows a lock that came and went."""
    paths = Path("slurm_runs").rglob("*")
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


def listed(*prefix):
    return {run["name"]: run for run in json.loads(sh(*prefix, "nbslurm", "ls", "--json"))}


def make_old():
    """Too long ago for anything still to be on its way."""
    for path in Path("slurm_runs").rglob("*"):
        os.utime(path, (time.time() - 100,) * 2)


def in_another_process(code):
    return sh(sys.executable, "-c", f"import notebook_slurm as ns\n{code}")


def test_another_cluster_that_shares_the_folder_changes_nothing_and_fails_nothing(cluster):
    in_another_process("ns.submit(abs, -42, hold=True); ns.map(abs, [-1, -2], hold=True, name='item')")
    make_old()
    Path("other").mkdir()
    program("other/squeue", "")
    program("other/scontrol", "echo ClusterName = other")
    on_other_cluster = ["env", f"PATH={Path('other').absolute()}:{os.environ['PATH']}"]
    before = contents()

    runs = json.loads(sh(*on_other_cluster, "nbslurm", "ls", "--json"))
    sh(*on_other_cluster, "nbslurm", "clean", "--older-than", "0s", "--yes")

    assert [run["state"] for run in runs] == ["pending"] * 3
    assert all("its job is on the cluster test" in run["stale"] for run in runs)
    assert contents() == before


@pytest.fixture
def forgotten(any_cluster):
    """Slurm has forgotten the jobs of three runs, none of which could record its end, and one that completed."""
    cluster = any_cluster()
    Path("die").touch()
    in_another_process("""
import os, psutil, subprocess
from notebook_slurm import job
def work():
    for _ in job.steps(3):
        job.log(loss=1.0)
    if os.path.exists("die") and os.environ["SLURM_JOB_NAME"].startswith("killed"):
        supervisor = psutil.Process().parent()
        supervisor.suspend()
        for process in [each for each in supervisor.children() if each.pid != os.getpid()] + [supervisor]:
            process.kill()
        os._exit(1)
    return 42
ns.submit(work, name="killed"), ns.submit(work, name="done"), ns.submit(work, name="broken", setup="test ! -e die")
subprocess.run(["scancel", ns.submit(work, name="removed", hold=True).job_id])
""")
    until(lambda: not cluster.jobs())
    any_cluster(MinJobAge=301)  # other settings start a controller that knows no jobs
    Path("die").unlink()
    make_old()


def test_an_end_that_was_only_inferred_is_never_written_and_the_run_can_still_be_used(forgotten):
    before = contents()
    runs = listed()
    in_another_process(LOOK)
    assert contents() == before
    assert [runs[name]["state"] for name in ("done", "killed", "broken", "removed")] == ["completed", *["failed"] * 3]
    assert "cancelled before it started" in runs["removed"]["reason"]

    in_another_process("ns.submit(abs, -1, after='broken', name='follower')")
    follower = json.loads(sh("nbslurm", "show", "follower", "--json"))
    assert f"waiting for {runs['broken']['id']}, which has failed" in follower["reason"]
    sh("nbslurm", "resume", "broken")
    sh("nbslurm", "resume", "killed")
    assert [ns.attach(name).result(timeout=90) for name in ("killed", "broken", "follower")] == [42, 42, 1]
    assert any(line.startswith("failed: the job ended before") for line in ns.attach("broken").history)

    sh("nbslurm", "clean", "removed", "--yes")
    assert listed().keys() == {"killed", "done", "broken", "follower"}
