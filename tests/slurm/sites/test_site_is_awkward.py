"""The second site has every habit that it claims, or the tests that pass there would prove nothing.

These tests use Slurm's own commands, and nothing of the package.
"""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest

from tests.support.awkward import new_folder
from tests.support.cluster import ADDRESSES, IS_SECOND_SITE, sh, until

second_site = pytest.mark.second_site
TRY_LOCKS = """
import errno, fcntl, sys
for folder in sys.argv[1:]:
    for lock in fcntl.flock, fcntl.lockf:
        with open(f"{folder}/lock", "a") as file:
            try:
                lock(file, fcntl.LOCK_EX)
                print("locked")
            except OSError as error:
                print(errno.errorcode[error.errno])
"""


def sbatch(script, *options):
    return sh("sbatch", "--parsable", *options, "--wrap", script).partition(";")[0]


def refusal(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    assert done.returncode
    return done.stderr


def text_of(name):
    return Path(name).read_text() if Path(name).exists() else ""


@second_site
def test_python_is_condas_and_the_user_is_ordinary(workspace, tmp_path):
    assert sys.version_info[:2] == (3, 14)
    [record] = Path(sys.prefix, "conda-meta").glob("pytorch-[0-9]*.json")
    assert "conda-forge" in json.loads(record.read_text())["channel"]
    [torch] = Path(sys.prefix).glob("lib/python3.14/site-packages/torch-*-info")
    assert text_of(torch / "INSTALLER").strip() != "pip" or f"{torch.name}/" in record.read_text()
    assert os.getuid() == workspace.stat().st_uid == tmp_path.stat().st_uid != 0
    assert sh("id", "--user", "--name") == sh("id", "--groups", "--name") == os.environ["USER"] == "tester"
    assert socket.gethostname() == "login"


@second_site
def test_a_test_can_ask_to_be_root(as_root):
    assert sh("id", "--user", "--name") == os.environ["USER"] == "root"


@second_site
def test_slurm_is_newer_and_keeps_accounts(cluster):
    assert " 24.11." in sh("sbatch", "--version")
    assert "Version=24.11." in sh("scontrol", "show", "node", "n1")
    assert "proctrack/linuxproc" in sh("scontrol", "show", "config")
    job = sbatch("exit 3")
    until(lambda: sh("sacct", "-nXP", "-j", job, "-o", "user,qos,state") == "tester|normal|FAILED", every=0.2)
    assert "Invalid account" in refusal("sbatch", "--account=unknown", "--wrap", "true")


@second_site
def test_submissions_and_arrays_are_limited(cluster):
    assert "Invalid job array" in refusal("sbatch", "--hold", "--array=0-11", "--wrap", "true")
    sbatch("true", "--hold", "--array=0-10")
    with cluster.submit_limit(11):
        assert "QOSMaxSubmitJobPerUserLimit" in refusal("sbatch", "--hold", "--wrap", "true")
    sbatch("true", "--hold", "--array=0-10")
    sbatch("true", "--hold", "--array=0-7")
    assert "QOSMaxSubmitJobPerUserLimit" in refusal("sbatch", "--hold", "--wrap", "true")


@second_site
def test_locks_are_refused_on_every_host(cluster, workspace):
    trying = [sys.executable, "-c", TRY_LOCKS, workspace, new_folder(cluster.cached), cluster.local]
    for where in ([], ["srun", "--nodelist=n1"], cluster.on("n2")):
        assert sh(*where, *trying).split() == ["ENOLCK"] * 4 + ["locked"] * 2


@second_site
def test_hosts_cache_what_they_have_seen(cluster, workspace):
    slow, quick = new_folder(cluster.cached) / "flag", workspace / "flag"
    assert not slow.exists()
    asked = time.monotonic()
    assert not quick.exists()
    sh(*cluster.on("n1"), "touch", slow, quick)
    until(quick.exists, timeout=5)
    assert time.monotonic() - asked > 0.9
    assert not slow.exists()


@second_site
def test_the_nodes_cannot_write_to_the_home(cluster):
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME"):
        assert Path(os.environ[name]).is_relative_to(Path.home())
    (note := Path.home() / "note").write_text("from the login host")
    assert sh("srun", "cat", note) == "from the login host"
    assert "Read-only file system" in refusal("srun", "touch", note)


@second_site
def test_a_node_takes_its_own_name_for_a_loopback_address(cluster):
    asking = "import socket; print(*map(socket.gethostbyname, ['n1', 'n2']))"
    lines = sh("srun", "--nodes=2", "--label", sys.executable, "-c", asking).splitlines()
    assert sorted(lines) == [f"0: 127.0.1.1 {ADDRESSES['n2']}", f"1: {ADDRESSES['n1']} 127.0.1.1"]


@second_site
def test_another_cluster_has_its_own_queue(cluster):
    with cluster.another_cluster() as name:
        where = f"--clusters={name}"
        job = sbatch("srun printenv SLURM_CLUSTER_NAME SLURMD_NODENAME; sleep 600", where, "--output=said")
        until(lambda: text_of("said").split() == [name, "n3"])
        assert cluster.jobs() == []
        assert job in sh("squeue", where, "--noheader")
        assert "JobState=RUNNING" in sh("scontrol", where, "show", "job", job)
        sh("scancel", where, job)
        until(lambda: job not in sh("squeue", where, "--noheader"), every=0.1)


@pytest.mark.both_sites
def test_a_kernel_runs_in_a_job(cluster, kernel_in_job):
    kernel = kernel_in_job
    cells = ["import os, socket, tempfile", "print(socket.gethostname(), os.getuid(), os.getcwd())"]
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), "work.ipynb")
    node = sh("squeue", "--noheader", "--format=%N", "--jobs", kernel.job_id)
    assert kernel.execute_notebook("work.ipynb").cells[1].outputs[0].text == f"{node} {os.getuid()} {Path.cwd()}\n"
    first, scratch = kernel.job_id, Path(kernel.value("tempfile.gettempdir()"))
    if IS_SECOND_SITE:
        assert Path.cwd().is_relative_to(cluster.cached)
        assert scratch == cluster.local / first == Path(kernel.value("os.environ['SLURM_TMPDIR']"))
        assert not scratch.exists()
        assert not kernel.value("os.access(os.environ['HOME'], os.W_OK)")
    kernel.kill_and_restart()
    until(lambda: cluster.jobs() == [kernel.job_id] != [first])
    if IS_SECOND_SITE:
        assert first not in sh(*cluster.on(node), "ls", cluster.local)


@pytest.mark.both_sites
def test_a_preempted_job_hears_sigterm_and_has_time_to_answer(any_cluster):
    cluster = any_cluster() if IS_SECOND_SITE else any_cluster(GraceTime=20)
    for partition in ("scavenger", "spot"):
        assert "GraceTime=20 " in sh("scontrol", "show", "partition", partition)
    Path("task").write_text("trap 'echo warned' TERM; echo begun; until test -e go; do sleep 0.1; done")
    job = sbatch("srun bash task", "--partition=scavenger", "--output=said")
    until(lambda: "begun" in text_of("said"))
    cluster.preempt()
    until(lambda: "warned" in text_of("said"))
    state, end = sh("env", "SLURM_TIME_FORMAT=%s", "squeue", "-h", "-j", job, "-o", "%T %e").split()
    assert state == "RUNNING"
    assert 0 < int(end) - time.time() <= 20
    Path("go").touch()


@second_site
def test_slurm_restarts_with_other_settings_and_the_same_limits(any_cluster):
    any_cluster()
    cluster = any_cluster(ProctrackType="proctrack/cgroup")
    assert "proctrack/cgroup" in sh("scontrol", "show", "config")
    assert sh("srun", "id", "--user", "--name") == "tester"
    with cluster.submit_limit(1):
        assert "QOSMaxSubmitJobPerUserLimit" in refusal("sbatch", "--hold", "--array=0-1", "--wrap", "true")
