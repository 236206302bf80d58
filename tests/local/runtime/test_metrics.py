"""Metrics from real local jobs."""

import os
import time
from pathlib import Path

import psutil
import pytest

import notebook_slurm as ns
from notebook_slurm import job
from notebook_slurm.store.metrics.outlines import Outlines
from tests.support.cluster import until
from tests.training import QUIET, Net, loaders

pytestmark = pytest.mark.slow


def test_the_leader_stays_under_100_mb_with_the_most_and_longest_names():
    def log():
        names = [str(number).rjust(256, "x") for number in range(10_000)]
        for step in range(150):
            job.log(**dict.fromkeys(names, step * 0.37))
        while not Path("end").exists():
            time.sleep(0.05)
        (leader,) = [each for each in psutil.Process().parent().children() if each.pid != os.getpid()]
        return int(Path(f"/proc/{leader.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024

    def steps_outlined():
        outlines = Outlines(run.tracker.folder)
        return outlines.load() and max(outline[-1].step for outline in outlines.series.values())

    run = ns.submit(log)
    until(lambda: run.step == 150 and steps_outlined(), every=1)
    Path("end").touch()
    assert run.result() < 100e6
    assert run.metrics.shape == (150, 10_001)


def test_a_job_that_logs_too_many_names_fails_with_the_limit():
    def log():
        for step in range(20_000):
            job.log(**{f"loss at {step}": 1})

    with pytest.raises(ns.RunFailed, match="at most 10,000 different metrics, and 'loss at 10000'"):
        ns.submit(log).result()


def test_a_fit_that_logs_a_refused_name_trains_on_and_says_so_once():
    class Wordy(Net):
        def on_train_batch_end(self, *_):
            self.log_dict({"x" * 300: 1.0, "short": 2.0})

    run = ns.fit(Wordy(), loaders()[0], trainer=QUIET | {"max_epochs": 1, "accelerator": "cpu"}).wait()
    assert run.state == "completed"
    assert list(run.metrics["short"]) == [2] * run.step
    (note,) = [line for line in run.history if "left out" in line]
    assert "at most 256 bytes" in note
