"""Gives a run a job, on Slurm or locally, and takes it away."""

import errno
import os
import shlex
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from notebook_slurm.cluster import chains, environment, local, slurm, values
from notebook_slurm.cluster.layout import plan, sbatch_options
from notebook_slurm.cluster.options import Options
from notebook_slurm.errors import SlurmError, UsageError
from notebook_slurm.private import submitit
from notebook_slurm.store.folder import RunFolder, Spec
from notebook_slurm.store.history import History, Submission
from notebook_slurm.store.lines import is_empty

ENTRY_POINT = "notebook_slurm.runtime"
RESCUE = "notebook_slurm.runtime.rescue"
_WARNING_SECONDS = 90
# sbatch's words when the controller may have taken the job all the same.
_LOST_REPLY = ("timed out", "zero bytes", "connection", "communication")
_LOST_REPLY_SECONDS = 20


def interpreter(spec: Spec, options: Options) -> list[str]:
    """The words that start a task's Python."""
    return [*shlex.split(options.get("wrapper", "")), options.get("python", spec.python)]


def _must_wait(folder: RunFolder, options: Options) -> bool:
    return "after" in options and is_empty(folder.events) and chains.unfinished(options["after"]) is not None


def script(folder: RunFolder, spec: Spec, options: Options, number: int, array: str = "") -> str:
    layout = plan(options, spec.kind)
    limit = int(values.seconds(options.get("time", 0)))
    warning = min(_WARNING_SECONDS, limit // 4) if limit else _WARNING_SECONDS
    flags = ["-P", "-u", "-m"]
    # What runs outside the tasks runs outside their wrapper too, where their Python may not exist.
    python = [spec.python, *flags] if "wrapper" in options else [*interpreter(spec, options), *flags]
    # Until Python has its handlers, these would kill the task.
    task = ["bash", "-c", "trap '' USR1 USR2; exec -- \"$@\"", "task", *interpreter(spec, options), *flags]
    task += [ENTRY_POINT, str(folder.path), str(number)]
    # An empty job log then means that the node could not write to the folder.
    setup = [f'echo "{slurm.JOB_STARTS} $HOSTNAME"', "set -e", *options.get("setup", [])]
    if options.get("local"):
        controller = [spec.python, *flags, local.__name__, str(layout.tasks), str(limit), str(warning), *task]
        return "\n".join(["#!/bin/bash", *setup, "exec " + shlex.join(controller), ""])

    if "\\" in str(folder.path) or not str(folder.path).isprintable():
        raise UsageError(f"Slurm cannot write to {str(folder.path.parent)!r}: set root to a plainer path.")
    srun = ["srun", "--export=ALL", "--kill-on-bad-exit=0", "--wait=0", "--input=none"]
    srun += [f"--ntasks={layout.tasks}", f"--ntasks-per-node={layout.tasks_per_node}"]
    # A session asks for what a fit would, and its one task on each node gets all of that.
    asked = plan(options, "fit") if spec.kind == "session" else layout
    if "cpus_per_task" in options:
        srun.append(f"--cpus-per-task={options['cpus_per_task'] * asked.tasks // layout.tasks}")
    told = {"job_name": folder.id.removesuffix(slurm.ANY_INDEX)} | sbatch_options(options, asked)
    output = folder.job_log(number).relative_to(folder.path.parent)
    told |= {"output": f"{str(folder.path.parent).replace('%', '%%')}/{output}", "export": "ALL"}
    told |= {"array": array} if array else {}
    if _must_wait(folder, options):
        told["hold"] = True
    # srun kills every task when a node restarts under it, and Slurm need not requeue the job for that.
    rescue = shlex.join([*python, RESCUE, str(folder.path), str(number)])
    return submitit.sbatch_script(f"{shlex.join(srun + task)} ||\n{rescue}", told, setup, warning)


def _refusal(error: object) -> SlurmError:
    reason = slurm.complaint(str(error)).rstrip(".")
    if "contact slurm controller" in reason or any(words in reason.lower() for words in _LOST_REPLY):
        return SlurmError(f"Slurm did not take the job: {reason}. Try again when `sinfo` answers.")
    return SlurmError(f"Slurm refused the job: {reason}.{slurm.describe_partitions()}")


def check(history: History, options: Options) -> None:
    """Raise if Slurm would refuse these options, without queueing anything."""
    text = script(history.folder, history.spec, options, history.highest_submission + 1)
    if not options.get("local"):
        try:
            slurm.command("sbatch", "--test-only", script=text, env=environment.for_job(history.spec, options))
        except SlurmError as error:
            raise _refusal(error) from None


def cannot_write(folder: RunFolder, error: OSError) -> UsageError:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    way_out = "Free space with `nbslurm clean`, or set root" if is_full else "Set root"
    where = error.filename or folder.path.parent
    return UsageError(f"Cannot write {where}: {error.strerror}. {way_out} to another folder.")


def _find(path: Path, patience: float) -> str | None:
    give_up = time.monotonic() + patience
    while True:
        with suppress(SlurmError):
            if job := slurm.queue().get(path):
                return job.id.partition("_")[0]
        if time.monotonic() >= give_up:
            return None
        time.sleep(2)


def _sbatch(path: Path, cwd: str, variables: dict[str, str], key: Path) -> str:
    try:
        return submitit.sbatch(path, cwd, variables)
    except submitit.Refused as error:
        # Never send it again: the controller may have queued the first.
        lost = any(words in str(error).lower() for words in _LOST_REPLY)
        if lost and (job_id := _find(key, _LOST_REPLY_SECONDS)):
            return job_id
        raise _refusal(error) from None
    except KeyboardInterrupt:
        if job_id := _find(key, 0):
            slurm.command("scancel", job_id)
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
    journal("submitted", number=number, options=options, host=socket.gethostname(), **fields)


def _write(folder: RunFolder, path: Path, text: str) -> None:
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
    _write(folder, path := folder.job_script(number), script(folder, spec, options, number))
    record(folder, spec, options, number, journal, continues=continues)
    variables = environment.for_job(spec, options)
    try:
        if options.get("local"):
            job_id = local.start(path, folder.job_log(number), spec.cwd, variables)
        else:
            job_id = _sbatch(path, spec.cwd, variables, key=path)
    except BaseException:
        journal("withdrawn", submission=number)
        raise
    journal("queued", submission=number, job_id=job_id)
    if missing := [name for name in spec.withheld if name not in os.environ]:
        journal("note", text=f"job {job_id} lacks {', '.join(missing)}: not set where it was submitted from")
    if "after" in options:
        chains.follow([folder], options)
    return job_id


def array_script(first: RunFolder, spec: Spec, options: Options, count: int, at_once: int | None) -> str:
    pattern = RunFolder(first.path.with_name(first.id.removesuffix("-0") + slurm.ANY_INDEX))
    return script(pattern, spec, options, 1, array=f"0-{count - 1}" + f"%{at_once}" * bool(at_once))


def submit_array(folders: list[RunFolder], spec: Spec, options: Options, at_once: int | None) -> None:
    """The folders' names end in -0, -1 and so on."""
    first = folders[0]
    _write(first, path := first.jobs / slurm.ARRAY_SCRIPT, array_script(first, spec, options, len(folders), at_once))
    for folder in folders:
        record(folder, spec, options, 1, folder.add_request)
    job_id = _sbatch(path, spec.cwd, environment.for_job(spec, options), key=first.job_script(1))
    for index, folder in enumerate(folders):
        folder.add_request("queued", submission=1, job_id=f"{job_id}_{index}")
    if "after" in options:
        chains.follow(folders, options)


def cancel(folder: RunFolder, submission: Submission) -> None:
    """A run in a session needs no more than its verdict, which its leader or the session reads."""
    if submission.session:
        return
    if not submission.local:
        # Looked up by its script, so that a stranger with a reused id is left alone.
        job = slurm.queue().get(submission.job_key(folder))
        if job and job.state not in slurm.ENDED:
            slurm.command("scancel", job.id)
    elif submission.job_id and local.is_alive(submission.job_id, folder.path):
        with suppress(ProcessLookupError):
            os.kill(int(submission.job_id), signal.SIGTERM)


def is_active(folder: RunFolder, submission: Submission) -> bool:
    if submission.local:
        return bool(submission.job_id and local.is_alive(submission.job_id, submission.job_of(folder)[0].path))
    job = slurm.queue().get(submission.job_key(folder))
    return job is not None and job.state not in slurm.ENDED


def require_reachable(submission: Submission) -> None:
    """Raise if the job could not be cancelled from here."""
    if submission.session:
        return
    if not submission.local:
        slurm.queue()
    elif submission.host != socket.gethostname():
        raise UsageError(f"This run is local to {submission.host}; do that from there.")
