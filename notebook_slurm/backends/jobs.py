"""Gives a run a job, on Slurm or locally, and takes it away."""

import errno
import os
import re
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from notebook_slurm.backends import followers, job_script, local
from notebook_slurm.backends.slurm import commands
from notebook_slurm.config import environment
from notebook_slurm.config.layout import plan
from notebook_slurm.config.options import Options
from notebook_slurm.errors import SlurmError, UsageError
from notebook_slurm.private import submitit
from notebook_slurm.store.folder import RunFolder, Spec
from notebook_slurm.store.fresh import size_of
from notebook_slurm.store.history import History, Submission

# sbatch's words when the controller may have taken the job all the same.
_LOST_REPLY = ("timed out", "zero bytes", "connection", "communication")
_LOST_REPLY_SECONDS = 20


def _refusal(error: object, options: Options) -> SlurmError:
    reason = commands.complaint(str(error)).rstrip(".")
    if "contact slurm controller" in reason or any(words in reason.lower() for words in _LOST_REPLY):
        return SlurmError(f"Slurm did not take the job: {reason}. Try again when `sinfo` answers.")
    if "MaxSubmit" in reason or "GrpSubmit" in reason:
        return SlurmError(
            f"Slurm refused the job, because you may have no more jobs in the queue ({reason.partition(';')[0]})."
            " Each item of a map counts as one. Wait for some to end, or submit fewer at a time."
        )
    is_about_resources = not re.search("unrecognized option|invalid (account|qos|cluster)|no cluster", reason.lower())
    partitions = commands.describe_partitions(options.get("clusters")) if is_about_resources else ""
    return SlurmError(f"Slurm refused the job: {reason}.{partitions}")


def check(history: History, options: Options) -> None:
    """Raise if Slurm would refuse these options, without queueing anything."""
    text = job_script.text(history.folder, history.spec, options, history.highest_submission + 1)
    if not options.get("local"):
        try:
            commands.command("sbatch", "--test-only", script=text, env=environment.for_job(history.spec, options))
        except SlurmError as error:
            raise _refusal(error, options) from None


def cannot_write(folder: RunFolder, error: OSError) -> UsageError:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    way_out = "Free space with `nbslurm clean`, or set root" if is_full else "Set root"
    where = error.filename or folder.path.parent
    return UsageError(f"Cannot write {where}: {error.strerror}. {way_out} to another folder.")


def _find(path: Path, cluster: str | None, patience: float) -> str | None:
    give_up = time.monotonic() + patience
    while True:
        with suppress(SlurmError):
            if job := commands.queue(cluster).get(path):
                return job.id.partition("_")[0]
        if time.monotonic() >= give_up:
            return None
        time.sleep(2)


def sbatch(path: Path, cwd: str, variables: dict[str, str], key: Path, options: Options) -> str:
    """Queue the script and return the job's id. `key` is what `slurm.queue` will know the job by."""
    cluster = options.get("clusters")
    try:
        return submitit.sbatch(path, cwd, variables)
    except submitit.Refused as error:
        # Never send it again: the controller may have queued the first.
        lost = any(words in str(error).lower() for words in _LOST_REPLY)
        if lost and (job_id := _find(key, cluster, _LOST_REPLY_SECONDS)):
            return job_id
        raise _refusal(error, options) from None
    except KeyboardInterrupt:
        if job_id := _find(key, cluster, 0):
            commands.command("scancel", job_id, cluster=cluster)
        raise


def record(
    folder: RunFolder, spec: Spec, options: Options, number: int, journal: Callable[..., None], **fields: object
) -> None:
    """Written first, because the job may start before sbatch returns."""
    layout = plan(options, spec.kind)
    try:
        for file in (folder.job_log(number), *map(folder.log, range(layout.tasks))):
            file.touch()
    except OSError as error:
        raise cannot_write(folder, error) from None
    fields = {"nodes": layout.nodes, "tasks": layout.tasks, "gpus": layout.gpus, "continues": None} | fields
    if number > 1:
        fields["log_starts"] = [size_of(folder.log(rank)) for rank in range(layout.tasks)]
    journal("submitted", number=number, options=options, host=socket.gethostname(), **fields)


def write_script(folder: RunFolder, path: Path, text: str) -> None:
    try:
        path.write_text(text)
    except OSError as error:
        raise cannot_write(folder, error) from None


def submit(
    folder: RunFolder,
    spec: Spec,
    options: Options,
    number: int,
    journal: Callable[..., None],
    continues: int | None = None,
) -> str:
    """Queue the run's job and return its id. `journal` is the caller's side of the run's history."""
    write_script(folder, path := folder.job_script(number), job_script.text(folder, spec, options, number))
    record(folder, spec, options, number, journal, continues=continues)
    variables = environment.for_job(spec, options)
    try:
        if options.get("local"):
            job_id = local.start(path, folder.job_log(number), spec.cwd, variables)
        else:
            job_id = sbatch(path, spec.cwd, variables, path, options)
    except BaseException:
        journal("withdrawn", submission=number)
        raise
    journal("queued", submission=number, job_id=job_id)
    if missing := [name for name in spec.withheld if name not in os.environ]:
        journal("note", text=f"job {job_id} lacks {', '.join(missing)}: not set where it was submitted from")
    if "after" in options:
        followers.follow([folder], options)
    return job_id


def cancel(folder: RunFolder, submission: Submission) -> None:
    """A run in a session needs no more than its verdict, which its leader or the session reads."""
    if submission.session:
        return
    if not submission.local:
        # Looked up by its script, so that a stranger with a reused id is left alone.
        job = commands.queue(submission.cluster).get(submission.job_key(folder))
        if job and job.state not in commands.ENDED:
            commands.command("scancel", job.id, cluster=submission.cluster)
    elif submission.job_id and local.is_alive(submission.job_id, folder.path):
        with suppress(ProcessLookupError):
            os.kill(int(submission.job_id), signal.SIGTERM)


def is_active(folder: RunFolder, submission: Submission) -> bool:
    if submission.local:
        return bool(submission.job_id and local.is_alive(submission.job_id, submission.job_of(folder)[0].path))
    job = commands.queue(submission.cluster).get(submission.job_key(folder))
    return job is not None and job.state not in commands.ENDED


def require_reachable(submission: Submission) -> None:
    """Raise if the job could not be cancelled from here."""
    if submission.session:
        return
    if not submission.local:
        commands.queue(submission.cluster)
    elif submission.host != socket.gethostname():
        raise UsageError(f"This run is local to {submission.host}; do that from there.")
