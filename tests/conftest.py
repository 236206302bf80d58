import os
import sys
from pathlib import Path

import pytest

import notebook_slurm as ns
from notebook_slurm.cluster import settings, slurm
from tests import cluster as clusters

# Slurm otherwise lets a new job wait up to three seconds.
QUICK = {"SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=1"}
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def require(obstacle):
    """Skip what this machine cannot do. In CI everything must run."""
    if obstacle:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(obstacle)


def pytest_collection_modifyitems(items):
    for item in items:
        if {"any_cluster", "backend", "kernel"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, request):
    """An empty folder and a user with no settings. Without a cluster fixture, runs are local."""
    for name in [name for name in os.environ if name.startswith(settings.PREFIX)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setattr(settings, "kernel_defaults", {})
    if "any_cluster" not in request.fixturenames:
        monkeypatch.setenv("NOTEBOOK_SLURM_LOCAL", "true")
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    yield work
    monkeypatch.undo()
    from notebook_slurm.client import finding

    for run in list(finding._known.values()):
        if run.tracker.is_live and not run.tracker.is_on_slurm and run.name != "shared":
            run.cancel()
    finding._known.clear()


@pytest.fixture(scope="session")
def hosts():
    require(clusters.obstacle())
    cluster = clusters.Cluster()
    yield cluster
    cluster.close()


@pytest.fixture
def any_cluster(hosts):
    """Call it with lines for slurm.conf."""
    yield lambda **settings: hosts.configure(**QUICK, **settings)
    hosts.clear()


@pytest.fixture
def cluster(any_cluster):
    return any_cluster()


@pytest.fixture(params=["cgroup", "linuxproc"])
def tracked_cluster(request, any_cluster):
    """With cgroups a signal reaches the task alone; with linuxproc, every descendant."""
    return any_cluster(**({"ProctrackType": "proctrack/linuxproc"} if request.param == "linuxproc" else {}))


@pytest.fixture(params=["slurm", "local"])
def backend(request, monkeypatch):
    if request.param == "slurm":
        request.getfixturevalue("cluster")
        monkeypatch.delenv("NOTEBOOK_SLURM_LOCAL")
        assert slurm.is_present()
    return request.param


@pytest.fixture
def kernel(workspace):
    from tests.kernel import Kernel

    started = Kernel()
    yield started
    started.close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """For `python -m tests.cluster --ordinary-user`."""
    if not (user := os.environ.get("TEST_CLUSTER_USER")):
        return (yield)
    folder, uid = item.funcargs["tmp_path"], clusters.USERS[user]
    folder.parent.chmod(0o755)
    clusters.sh("chown", "-R", f"{uid}:{uid}", folder)
    with pytest.MonkeyPatch.context() as patch, clusters.acting_as(user):
        for name, value in {"HOME": str(folder), "USER": user, "LOGNAME": user}.items():
            patch.setenv(name, value)
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.when == "call":
        for run in ns.runs():
            job_logs = "".join(path.read_text() for path in sorted(run.path.glob("jobs/*.log")))
            text = "\n".join([repr(run), *run.history, job_logs, run.logs()[-2500:]])
            report.sections.append((run.id, text))
    return report
