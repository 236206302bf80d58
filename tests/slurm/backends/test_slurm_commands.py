"""Slurm's commands when they lose a reply or refuse, and how often they are called."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import notebook_slurm as ns
from tests.support.cluster import until
from tests.training import said


def wrap_command(monkeypatch, name, lines):
    """Put a shell script in front of a real Slurm command, which it knows as $REAL."""
    (folder := Path("bin").absolute()).mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/bash\nREAL={shutil.which(name)}\n{lines}\n")
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


def test_a_lost_reply_from_sbatch_gives_exactly_one_job(cluster, monkeypatch):
    complaint = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"
    wrap_command(monkeypatch, "sbatch", f'$REAL "$@" >/dev/null; echo "{complaint}" >&2; exit 1')
    run = ns.submit(lambda: 1, hold=True)
    assert cluster.jobs() == [run.job_id]


def test_a_requeue_goes_on_where_nodes_may_neither_requeue_nor_submit(cluster, monkeypatch):
    wrap_command(monkeypatch, "sbatch", '[[ $(hostname) == login ]] && exec $REAL "$@"; echo "not from here"; exit 1')

    def count():
        from notebook_slurm import job

        for _ in job.steps(100):
            time.sleep(0.2 * (os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"))

    run = ns.submit(count, no_requeue=True)
    until(lambda: run.step)
    run.requeue()
    assert (run.wait().state, run.attempt) == ("completed", 2)
    assert said(run, "not from here")


def test_one_query_covers_all_runs_and_backs_off(cluster, monkeypatch):
    wrap_command(monkeypatch, "squeue", f'date +%s.%N >>{Path.cwd()}/queries; exec $REAL "$@"')
    with ThreadPoolExecutor(4) as threads:
        runs = list(threads.map(lambda _: ns.submit(lambda: 1, hold=True), range(8)))
    assert len({run.job_id for run in runs}) == 8

    def gaps():
        return np.diff(list(map(float, Path("queries").read_text().split())))

    until(lambda: all("held" in run.summary().reason and run.state == "pending" for run in runs))
    until(lambda: gaps().max(initial=0) > 3)
    assert len(gaps()) < 20
