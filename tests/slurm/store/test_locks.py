"""Locks that need no flock, between hosts."""

import os
import subprocess
import sys

import pytest

from notebook_slurm.store.files import lines

APPEND = """
import sys, pathlib
from notebook_slurm.store.files import lines
for number in range(100):
    lines.append(pathlib.Path(sys.argv[1]), {"writer": sys.argv[2], "number": number}, lock=True)
"""


@pytest.mark.both_sites
def test_three_hosts_append_to_one_file_behind_caches(cluster):
    path = cluster.cached / f"journal-{os.urandom(4).hex()}"
    path.touch()
    prefixes = {"login": [], "n1": ["srun", "-w", "n1"], "n2": ["srun", "-w", "n2"]}
    writers = [subprocess.Popen([*words, sys.executable, "-c", APPEND, path, host]) for host, words in prefixes.items()]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    found = lines.Follower(path).records()
    for host in prefixes:
        assert [record["number"] for record in found if record["writer"] == host] == list(range(100))
