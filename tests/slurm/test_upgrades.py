"""The package is upgraded in place while a job of an earlier release waits in the queue."""

from pathlib import Path

import notebook_slurm as ns
from tests.conftest import require
from tests.support import releases
from tests.support.system import sh


def test_a_job_that_0_2_queued_starts_with_the_new_code(cluster, tmp_path):
    require(releases.obstacle())
    installed = releases.Installation(tmp_path / "installed")
    installed.install("0.2.0")
    run = ns.attach(installed.submit(releases.COUNT, "ns.submit(count, hold=True)"))
    installed.install()
    Path("enough").touch()
    sh("scontrol", "release", run.job_id)
    assert run.result(timeout=120) == [0]
    assert run.tracker.history.submission.number == 1
