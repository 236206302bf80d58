"""What a run says when the kernel kills the processes that would have recorded its end."""

import os
from pathlib import Path

import psutil
import pytest

import notebook_slurm as ns


def test_a_job_whose_leader_is_killed_for_memory_says_so(cluster):
    def hog():
        supervisor = psutil.Process().parent()
        for process in (supervisor, *supervisor.children()):
            if process.pid != os.getpid():
                Path(f"/proc/{process.pid}/oom_score_adj").write_text("1000")
        kept = []
        while True:
            kept.append(b"x" * 20_000_000)

    with pytest.raises(ns.RunFailed) as raised:
        ns.submit(hog, mem="400M").result(timeout=100)
    assert "out of memory: ask for more with --mem" in str(raised.value).splitlines()[0]
