"""What a job tells of itself for the panel: its use of the allocation, and its stacks."""

import multiprocessing
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

import notebook_slurm as ns
from notebook_slurm.store import usage
from notebook_slurm.ui.views import html_parts
from tests.support.cluster import until


def test_use_is_measured_against_the_request_and_hours_add_up_over_attempts(cluster, monkeypatch):
    Path("bin").mkdir()
    Path("bin/nvidia-smi").write_text('#!/bin/sh\n[ "$3" = --id=0,1 ] && echo "90, 1024, 8192\n30, 1024, 8192"\n')
    Path("bin/nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")

    def work():
        held = b"x" * 200_000_000
        with multiprocessing.get_context("fork").Pool(2):
            print("forked")
            while held:
                sum(range(500_000)), time.sleep(0.02)

    run = ns.submit(work, nodes=2, gpus=4, cpus_per_task=2, mem="1G")
    folder = run.tracker.folder
    until(lambda: run.logs().count("forked") == 2)
    forked = time.time()
    used = until(lambda: (used := usage.latest(folder)) and used.time > forked + 5.5 and used)
    assert 400e6 < used.memory_used < 1200e6  # the least that it would be if each fork's share counted
    assert used.cpus_busy > 0.1
    shown = re.sub("<[^>]*>", "", html_parts.usage(used, is_running=True))
    assert re.search(r"CPU +[\d.]+ of 4Memory +\d+ MB of 2 GBGPU +60% of 4, 4 GB of 32 GB.*GPU-hours", shown)
    run.cancel()
    run.resume()
    until(lambda: usage.latest(folder).attempt == 2)
    run.cancel()
    attempts = run.tracker.history.attempts
    until(lambda: run.state and attempts[1].ended)
    held_for = sum(each.ended.time - each.time for each in attempts)
    assert usage.latest(folder).gpu_seconds == pytest.approx(4 * held_for, rel=0.15)


def test_stacks_come_from_a_rank_that_holds_the_gil_and_from_its_forks(cluster):
    def in_a_fork():
        time.sleep(600)

    def work():
        if os.environ["RANK"] == "1":
            print("stuck")
            sum(range(10**15))
        other_program = subprocess.Popen(["sleep", "600"])
        multiprocessing.get_context("fork").Process(target=in_a_fork).start()
        print("stuck")
        other_program.wait()

    run = ns.submit(work, nodes=2)
    until(lambda: run.logs().count("stuck") == 2)
    until(lambda: "in in_a_fork" in run.stacks())
    first, second = run.stacks().split("Rank 1")
    assert re.search(r"(?s)Rank 0.*other_program.wait\(\).*1 of its processes.*time.sleep\(600\)", first)
    assert second.rstrip().endswith("sum(range(10**15))")
    assert run.state == "running"
