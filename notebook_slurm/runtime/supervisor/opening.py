"""The start of an attempt: rank 0 decides on it and publishes it, and the other ranks wait for that."""

import os
import signal
import socket
import sys
import time
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from notebook_slurm.backends import followers, setup_lines
from notebook_slurm.errors import UsageError
from notebook_slurm.runtime import network
from notebook_slurm.runtime.leader.journal import Journal
from notebook_slurm.runtime.task import Task
from notebook_slurm.store import checkpoints, states
from notebook_slurm.store.history import Attempt, History

FRUITLESS_ATTEMPTS = 3


class Ports(NamedTuple):
    leader: socket.socket
    # Bound but not listening: nobody else is given the port, and torch can still take it.
    torch: socket.socket


def _is_wanted(history: History, submission: int) -> bool:
    """Slurm may restart a job whose run has ended or has moved on to another job."""
    return history.submission.number == submission and states.final_status(history) is None


def _missed_its_save(history: History, attempt: Attempt) -> bool:
    return attempt.ended is None or attempt.ended["cause"] in ("node failure", "time limit")


def _give_up(history: History) -> str | None:
    def fruitless(attempt: Attempt) -> bool:
        return attempt.number not in history.attempts_that_saved and _missed_its_save(history, attempt)

    if len(list(takewhile(fruitless, reversed(history.attempts_since_resume())))) < FRUITLESS_ATTEMPTS:
        return None
    return (
        f"{FRUITLESS_ATTEMPTS} attempts in a row ended before they saved a checkpoint."
        " Resume it with more time or a shorter checkpoint_every."
    )


def _newest_whole_checkpoint(journal: Journal) -> str | None:
    folder = journal.history.folder
    checkpoints.delete_unfinished(folder)
    for checkpoint in reversed(list(journal.history.checkpoints.values())):
        if checkpoint.resumable:
            if (damage := checkpoints.damage(folder, checkpoint)) is None:
                return checkpoint.name
            journal.note(f"the checkpoint of step {checkpoint.step:,} is damaged ({damage}); going back one")
            journal("dropped", checkpoint=checkpoint.name)
    return None


def _explain_start(journal: Journal, task: Task, resumes: str | None) -> None:
    history = journal.history
    source = "starting from the beginning"
    if resumes and history.spec.kind == "tune":
        source = "continuing from its last checkpoint"
    elif resumes:
        source = f"continuing from the checkpoint of step {history.checkpoints[resumes].step:,}"
    elif "save_signal" in history.submission.options:
        source = "starting the work again, to find what it saved"
    if history.attempts and (last := history.attempts[-1]).ended is None:
        how = "was lost, with its node or to SIGKILL"
        if last.interrupted:
            how = f"was killed before it could save ({last.interrupted}): the grace period was too short"
        journal.note(f"attempt {last.number} {how}")
    where = f"attempt {len(history.attempts) + 1} on {task.nodes}"
    if session := history.submission.session:
        where += f", in {os.path.basename(session)}"
    journal.note(f"{where}: {source}" if history.attempts else where)


def _explain_python(journal: Journal) -> None:
    history = journal.history
    options, kernels = history.submission.options, history.spec.python
    if unused := os.environ.get(setup_lines.UNUSED_PYTHON):
        journal.note(
            f"setup activates {unused}, which lacks notebook-slurm, so the work runs in the kernel's {kernels}."
            " To use that environment, install notebook-slurm in it"
        )
    elif options.get("setup") and "python" not in options and Path(sys.executable).parent != Path(kernels).parent:
        journal.note(f"the work runs in {sys.executable}, which setup activates")


def open_attempt(journal: Journal, task: Task, submission: int) -> Ports | None:
    """None if there is nothing to run."""
    history = journal.history
    if not _is_wanted(history, submission):
        return None
    if reason := _give_up(history):
        history.settle("failed", reason)
        return None
    try:
        address = network.meeting_address(task, history.submission)
    except UsageError as error:
        history.settle("failed", str(error))
        return None
    resumes = _newest_whole_checkpoint(journal)
    _explain_start(journal, task, resumes)
    _explain_python(journal)
    alone = history.submission.nodes == 1
    ports = Ports(socket.create_server((address if alone else "", 0), backlog=4096), socket.socket())
    ports.torch.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    ports.torch.bind(("", 0))
    # Not through the journal's buffer: an attempt that cannot be recorded must not start.
    history.folder.add_event(
        "started",
        number=len(history.attempts) + 1,
        submission=submission,
        restart=task.restart,
        job_id=task.job_id,
        nodes=task.nodes,
        address=address,
        leader_port=ports.leader.getsockname()[1],
        torch_port=ports.torch.getsockname()[1],
        token=os.urandom(16).hex(),
        resumes=resumes,
        resumes_step=history.checkpoints[resumes].step if resumes else 0,
    )
    history.refresh()
    return ports


def await_turn(history: History, submission: int) -> None:
    """Without Slurm to hold it, a run that follows others waits here."""
    while history.submission.local and _is_wanted(history, submission) and followers.awaited(history):
        if signal.SIGTERM in signal.sigpending():
            raise SystemExit
        time.sleep(0.2)
        history.refresh()


def await_attempt(history: History, task: Task, submission: int) -> bool:
    """False if there is nothing to run."""
    pause = 0.01
    while _is_wanted(history, submission) and signal.SIGTERM not in signal.sigpending():
        if history.attempt and history.attempt.restart == task.restart:
            return history.attempt.ended is None
        time.sleep(pause)
        pause = min(pause * 1.2, 1)
        history.refresh()
    return False
