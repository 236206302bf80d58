"""Sites that have more than one cluster."""

import os
from pathlib import Path

import pytest

import notebook_slurm as ns
from tests.support.cluster import sh, until
from tests.support.work import count_until_told

pytestmark = pytest.mark.both_sites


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
