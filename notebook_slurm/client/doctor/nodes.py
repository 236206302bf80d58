"""Checks, with the doctor's first job, the shared folder, signals, a requeue, locks, the network and Python."""

import time
from collections.abc import Iterator

from notebook_slurm.backends.slurm_tools import commands
from notebook_slurm.client import api
from notebook_slurm.client.doctor import findings, probe
from notebook_slurm.client.doctor.findings import QUEUE_SECONDS, Finding, Result, describe_state, wait_for
from notebook_slurm.client.run import Run
from notebook_slurm.config import settings
from notebook_slurm.config.layout import plan
from notebook_slurm.config.options import Options
from notebook_slurm.errors import NotebookSlurmError
from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.lifecycle.states import State
from notebook_slurm.store.files import locks

_SIGNAL_SECONDS = 60


def _findings_from_result(run: Run) -> Iterator[Finding]:
    seen: probe.Observations = run.result()
    if seen.lock_fault:
        yield Finding(Result.FAIL, "locks", f"On {seen.host}, {seen.lock_fault}. Set root to another shared folder.")
    else:
        yield Finding(Result.OK, "locks", f"{seen.host} took a lock, and was kept out of one that this machine held")

    submission = run.tracker.history.submission
    if seen.group_fault:
        text = f"{seen.group_fault}."
        if submission.nodes > 1:
            text += " Name the network that the nodes share with --interface; `ip -br address` on a node lists them."
        yield Finding(Result.FAIL, "process group", text)
    elif seen.group_backend:
        where = f"{submission.tasks} ranks on {run.tracker.history.attempts[-1].nodes}"
        yield Finding(Result.OK, "process group", f"{where} added up a tensor with {seen.group_backend}")
    else:
        yield Finding(Result.NOTE, "process group", "not tried with one task; -N 2 tries it across nodes")

    theirs = seen.versions
    differing = [
        f"{name} {theirs[name]} (here {ours})" for name, ours in probe.versions().items() if theirs[name] != ours
    ]
    if differing:
        text = f"{seen.python} has {', '.join(differing)}. Install the same versions."
        yield Finding(Result.FAIL if "missing" in theirs.values() else Result.NOTE, "interpreter", text)
    else:
        yield Finding(Result.OK, "interpreter", f"{seen.python} has the same Python and libraries as this one")


def _follow(run: Run) -> Iterator[Finding]:
    """Take the job through a signal and a requeue, and yield a finding for each stage until one fails."""
    history = run.tracker.history
    if not wait_for(run, lambda: run.logs().count(probe.READY) == history.submission.tasks, QUEUE_SECONDS):
        advice = "Try a quieter partition with -p."
        if not run.tracker.is_live:
            advice = "The nodes need the run folder, and a Python with notebook-slurm; see root, python and setup."
        yield Finding(Result.FAIL, "job", f"{describe_state(run)}. {advice}")
        return
    yield Finding(Result.OK, "shared folder", f"{history.attempts[0].nodes} read the work and wrote its log")

    if history.submission.local:
        run.requeue()
    else:  # as Slurm warns of the time limit
        commands.command("scancel", "--signal=USR2", str(run.job_id), cluster=history.submission.cluster)
    if not wait_for(run, lambda: probe.SIGNALLED in run.logs(), _SIGNAL_SECONDS):
        advice = "Runs could not save at the time limit. A wrapper must exec its command or pass signals on."
        yield Finding(Result.FAIL, "signals", f"Slurm's USR2 did not reach the work; {describe_state(run)}. {advice}")
        return
    yield Finding(Result.OK, "signals", "the request to save reached the work's handler")

    began = time.monotonic()
    if not wait_for(run, lambda: probe.RESTARTED in run.logs(), QUEUE_SECONDS):
        advice = "The job needs scontrol or sbatch on its node, and inside its wrapper; without, use run.resume()."
        yield Finding(Result.FAIL, "requeue", f"{describe_state(run)}. {advice}")
        return
    how = "as a new job, since Slurm would not requeue it" if len(history.submissions) > 1 else "after a requeue"
    yield Finding(Result.OK, "requeue", f"the run went on {how}, in {time.monotonic() - began:.0f} s")

    if wait_for(run, lambda: run.state == State.COMPLETED, QUEUE_SECONDS):
        yield from _findings_from_result(run)
    else:
        yield Finding(
            Result.FAIL, "process group" if history.submission.tasks > 1 else "locks", f"{describe_state(run)}."
        )


def examine(call: Options, options: Options) -> Iterator[Finding]:
    """Yield the findings of the first job. `call` holds the user's options, and `options` adds the settings."""
    ours = {"save_signal": "USR1", "save_grace": "1s", "max_requeues": 1}
    try:
        arguments = (settings.root(options), bool(plan(options, Kind.FUNCTION).gpus))
        run = api.submit(probe.run, *arguments, **findings.options_for_job(call, "doctor") | ours)
    except NotebookSlurmError as error:
        yield Finding(Result.FAIL, "job", str(error))
        return
    try:
        if not options["local"]:
            yield Finding(Result.OK, "job", f"Slurm took job {run.job_id}; waiting for it to start")
        with locks.held(probe.lock_held_by_doctor(run.tracker.folder)):
            yield from _follow(run)
    finally:
        run.cancel()
    if run.state == State.COMPLETED:
        findings.remove(run)
    else:
        yield findings.where_to_look(run)
