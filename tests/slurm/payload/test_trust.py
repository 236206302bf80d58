"""A run folder that belongs to someone else runs no code."""

import os

import pytest

import notebook_slurm as ns
from tests.support.cluster import as_admin


def test_nothing_is_unpickled_from_someone_elses_folder(cluster):
    run = ns.submit(abs, -1).wait()
    run.path.chmod(0o755)  # as its owner would, to share it
    as_admin(os.chown)(run.path, 12345, 12345)
    with pytest.raises(ns.UsageError, match="belongs to another user"):
        ns.attach(run.path).result()
