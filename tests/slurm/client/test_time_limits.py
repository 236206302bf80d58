"""A time limit that comes in the middle of a step, or again and again."""

import os
import shutil
import signal
import time
from pathlib import Path

import notebook_slurm as ns
from notebook_slurm import job
from tests.support.cluster import until
from tests.support.programs import program
from tests.training import said


def unanswered_until_the_time_limit():
    """Return a setup line after which a job finds the controller away until Slurm has ended it for its time limit."""
    Path("bin").mkdir()
    has_timed_out = f'grep -qs "TIME LIMIT" {Path.cwd()}/slurm_runs/outage-*/jobs/1.log'
    answer = f'{has_timed_out} && exec {shutil.which("squeue")} "$@"'
    program("bin/squeue", f'{answer}; echo "Unable to contact slurm controller" >&2; exit 1')
    return f"PATH={Path.cwd()}/bin:$PATH"


def test_a_run_that_could_not_requeue_before_the_time_limit_goes_on_in_a_new_job(any_cluster):
    """One test has all three causes, because Slurm's shortest limit is a minute."""

    def count(name):
        seen, is_first_attempt = [], os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        for step in job.steps(10**6, seen=seen):
            seen.append(step)
            if not is_first_attempt:
                break
            time.sleep(600 if Path(f"{name}-stalls").exists() else 0.1)
        return seen == list(range(len(seen))) and len(seen) > 1

    cluster = any_cluster(KillWait=15)
    outage = ns.submit(count, "outage", name="outage", time="1m", setup=unanswered_until_the_time_limit())
    with_long_steps = [
        ns.submit(count, "slurm", name="slurm", time="1m"),
        ns.submit(count, "local", name="local", time="40s", local=True),
    ]
    for run in with_long_steps:
        until(lambda run=run: run.step)
        run.checkpoint()
        Path(f"{run.name}-stalls").touch()
    for run in (outage, *with_long_steps):
        assert (run.result(timeout=150), run.attempt) == (True, 2)
        assert said(run, "continues as job")
    assert said(outage, "Slurm is not answering")
    assert all(said(run, "time limit: ended without a new checkpoint") for run in with_long_steps)
    until(lambda: not cluster.jobs())


def test_work_that_saves_by_itself_passes_four_time_limits_and_keeps_its_metrics():
    def train():
        asked, saved = [], Path("saved")
        signal.signal(signal.SIGUSR1, lambda *_: asked.append(True))
        start = int(saved.read_text()) if saved.exists() else 0
        for step in range(start, start + 10):
            job.log(position=step)
        if start < 40:
            os.kill(os.getppid(), signal.SIGUSR2)  # as Slurm warns
            while not asked:
                time.sleep(0.01)
            saved.write_text(str(start + 10))

    run = ns.submit(train, save_signal="USR1", save_grace="5s").wait()
    assert (run.state, run.attempt) == ("completed", 5)
    assert list(run.metrics["position"]) == list(range(50))


def test_a_local_run_does_not_use_up_its_time_while_it_waits_for_another():
    first = ns.submit(time.sleep, 6)
    assert ns.submit(abs, -1, after=first, time="4s").result(timeout=60) == 1
