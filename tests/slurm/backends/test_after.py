"""Runs that wait for other runs with `after=`."""

import json
import sys
from pathlib import Path

import notebook_slurm as ns
from tests.support.cluster import sh, until
from tests.support.work import counter
from tests.training import resumes


def test_after_waits_through_a_requeue_a_pause_and_a_new_job_with_nobody_watching(backend):
    Path("brake").touch()
    first = ns.submit(counter())
    Path("follow.py").write_text(
        "import notebook_slurm as ns\nfirst = ns.attach('count')\n"
        "ns.submit(lambda run: run.result() + 1000, first, after=first, name='second')"
    )
    sh(sys.executable, "follow.py")
    until(lambda: first.step > 1)
    first.requeue()
    until(lambda: resumes(first))
    first.pause()
    shown = json.loads(sh("nbslurm", "show", "second", "--json"))
    assert (shown["state"], shown["reason"]) == (
        "pending",
        f"waiting for {first.id}, which is paused; resume that, or cancel this",
    )
    Path("brake").unlink()
    first.resume()
    until(lambda: list(Path("slurm_runs").glob("second-*/result-1.pkl")))
    assert ns.attach("second").result() == first.result() + 1000
