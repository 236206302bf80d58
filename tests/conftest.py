import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import notebook_slurm as ns
from notebook_slurm.backends.slurm_tools import commands
from notebook_slurm.config import settings
from tests.support import awkward
from tests.support import cluster as clusters
from tests.support.cluster import IS_SECOND_SITE
from tests.support.fake_gpus import library_that_starts_the_driver, on_gpu  # noqa: F401 (fixtures)
from tests.support.second_site import OBSTACLE_VARIABLE

# pytest shows the values in a failed assertion only in tests and in the modules that are named here.
pytest.register_assert_rewrite("tests.support.fits")

# `make quick` runs these folders, except for the tests in them that are marked slow.
QUICK_FOLDERS = {"unit", "formats"}
# Slurm otherwise lets a new job wait up to three seconds.
QUICK = {"SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0,sched_interval=1"}
SECOND_SITE = pytest.StashKey[awkward.AwkwardCluster]()
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def require(obstacle):
    """Skip what this machine cannot do. In CI everything must run."""
    if obstacle:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(obstacle)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    """On the second site, become the ordinary user before the tests are imported: libraries note who imports them."""
    only_hands_out_tests = config.getoption("dist", "no") != "no" and not hasattr(config, "workerinput")
    if IS_SECOND_SITE and not only_hands_out_tests:
        config.add_cleanup((stack := ExitStack()).close)
        config.stash[SECOND_SITE] = site = stack.enter_context(awkward.logged_in())
        config.option.basetemp = site.plain / "pytest"
        os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = str(site.plain / "hypothesis")


def is_slow_by_folder(item):
    folder = item.path.relative_to(Path(__file__).parent).parts[0]
    return folder not in QUICK_FOLDERS


def pytest_collection_modifyitems(config, items):
    for item in items:
        if is_slow_by_folder(item):
            item.add_marker(pytest.mark.slow)
    if why := os.environ.get(OBSTACLE_VARIABLE):
        for item in items:
            item.add_marker(pytest.mark.skip(reason=why))
    elif not IS_SECOND_SITE:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("second_site")])
        items[:] = [item for item in items if not item.get_closest_marker("second_site")]


@pytest.fixture(scope="session", autouse=True)
def base_of_temporary_folders(tmp_path_factory):
    """Made now, by the ordinary user. If a test that is root came first, nobody else could use it."""
    tmp_path_factory.getbasetemp()


@pytest.fixture
def as_root():
    """A test that names this fixture is root on the second site too, and so are its other fixtures."""


@pytest.fixture
def user(request):
    """Decides who runs the test. `workspace` asks for it, so it begins before the other fixtures and ends after."""
    if IS_SECOND_SITE and {"as_root", "hub"} & set(request.fixturenames):
        with awkward.being("root", 0):
            yield
    else:
        yield


@pytest.fixture(autouse=True)
def workspace(user, tmp_path, monkeypatch, request):
    """An empty folder and a user with no settings. Without a cluster fixture, runs are local."""
    for name in [name for name in os.environ if name.startswith(settings.PREFIX)]:
        monkeypatch.delenv(name)
    if IS_SECOND_SITE:
        site = request.config.stash[SECOND_SITE]
        home, work = awkward.new_folder(site.home), awkward.new_folder(site.briefly_cached)
        monkeypatch.setenv("HOME", str(home))
    else:
        home, work = tmp_path, tmp_path / "work"
        work.mkdir()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(home / "state"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setattr(settings, "kernel_defaults", {})
    if "any_cluster" not in request.fixturenames:
        monkeypatch.setenv("NOTEBOOK_SLURM_LOCAL", "true")
    monkeypatch.chdir(work)
    yield work
    monkeypatch.undo()
    from notebook_slurm.client import api
    from notebook_slurm.client.watching import trackers

    for run in [api.handle_of(tracker) for tracker in list(trackers._known.values())]:
        if run.tracker.is_live and not run.tracker.is_on_slurm and run.name != "shared":
            run.cancel()
    trackers._known.clear()


@pytest.fixture(scope="session")
def hosts(pytestconfig):
    if IS_SECOND_SITE:
        yield pytestconfig.stash[SECOND_SITE]
        return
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
    # slurm/sites/test_preemption.py has the tests with a grace time.
    return any_cluster(ProctrackType=f"proctrack/{request.param}", GraceTime=0)


@pytest.fixture(params=["slurm", "local"])
def backend(request, monkeypatch):
    if request.param == "slurm":
        request.getfixturevalue("cluster")
        monkeypatch.delenv("NOTEBOOK_SLURM_LOCAL")
        assert commands.is_present()
    return request.param


@pytest.fixture
def kernel(workspace):
    from tests.support.kernel import Kernel

    started = Kernel()
    yield started
    started.close()


@pytest.fixture
def kernel_in_job(cluster, workspace, monkeypatch):
    """A kernel in a small job on a node. On the second site, it and the test work in a folder of `cluster.cached`."""
    from tests.support.kernel import KernelInJob

    if IS_SECOND_SITE:
        monkeypatch.chdir(awkward.new_folder(cluster.cached))
    started = KernelInJob()
    yield started
    started.close()


def runs_of_failed_test():
    try:
        return ns.runs()
    except ns.UsageError:  # the test has written a bad settings file, and an error here would end the whole session
        return []


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.when == "call":
        for run in runs_of_failed_test():
            job_logs = "".join(path.read_text() for path in sorted(run.path.glob("jobs/*.log")))
            text = "\n".join([repr(run), *run.history, job_logs, run.logs()[-2500:]])
            report.sections.append((run.id, text))
    return report
