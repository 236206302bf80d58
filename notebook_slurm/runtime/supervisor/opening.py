"""The start of an attempt: rank 0 decides on it and records it, and the other ranks wait for that."""

import errno
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from notebook_slurm.backends import awaited, setup_lines
from notebook_slurm.errors import UsageError
from notebook_slurm.lifecycle import starting
from notebook_slurm.lifecycle.controls import LEADERS_ACTIONS
from notebook_slurm.lifecycle.events import Attempt, Checkpoint, CheckpointDropped, DeclaredEnd, Note
from notebook_slurm.lifecycle.states import Cause, State
from notebook_slurm.runtime import network
from notebook_slurm.runtime.journal import Journal
from notebook_slurm.runtime.task import Task
from notebook_slurm.store import checkpoints, journals
from notebook_slurm.store.files.patience import patiently
from notebook_slurm.store.history import StoredHistory

_MISSING_SECONDS = 65  # NFS may go on saying for a minute that a file does not exist
_LONGEST_WAIT_FOR_RANK_0 = 3600  # it may have to check a very large checkpoint
_LOOK_FOR_RANK_0_SECONDS = 2


class Ports(NamedTuple):
    leader: socket.socket
    # It is bound but not listening, so nobody else is given the port, and torch can still take it.
    torch: socket.socket


def is_being_ended() -> bool:
    """Return whether SIGTERM has come. It is blocked until the attempt has begun, so it shows as pending."""
    return signal.SIGTERM in signal.sigpending()


def _describe_checkpoint(checkpoint: Checkpoint) -> str:
    return f"the checkpoint of step {checkpoint.step:,}"


def _damage_once_it_is_there(journal: Journal, checkpoint: Checkpoint, seconds: float) -> str | None:
    return patiently(
        lambda: checkpoints.damage(journal.history.folder, checkpoint),
        seconds=seconds,
        only={errno.ENOENT},
        on_first_failure=lambda _: journal.note(f"{_describe_checkpoint(checkpoint)} is missing; waiting a minute"),
        should_give_up=is_being_ended,
    )


def _newest_whole_checkpoint(journal: Journal) -> Checkpoint | None:
    """Return the checkpoint to resume from, and drop newer ones that are damaged.

    This raises OSError if a checkpoint cannot be read, because that says nothing of whether it is whole.
    """
    folder = journal.history.folder
    seconds = _MISSING_SECONDS
    for checkpoint in starting.checkpoints_to_try(journal.history):
        name = _describe_checkpoint(checkpoint)
        try:
            damage = _damage_once_it_is_there(journal, checkpoint, seconds)
        except FileNotFoundError:
            if is_being_ended() or not folder.spec_file.exists():  # then the whole folder is away
                raise
            # It stays in the history, in case it comes back.
            journal.note(f"{name} is missing; going back one")
            seconds = 0
            continue
        if damage is None:
            return checkpoint
        journal.record(Note(f"{name} is damaged ({damage}); going back one"), CheckpointDropped(checkpoint.name))
    return None


def _require_events(history: StoredHistory) -> None:
    """Raise if the journal is missing, which would otherwise look like a run that has never started."""
    if not history.attempts and not history.folder.events.exists() and any(history.folder.checkpoints.iterdir()):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(history.folder.events))


def _notes_on_start(history: StoredHistory, task: Task, resumes: Checkpoint | None) -> list[Note]:
    where = f"attempt {len(history.attempts) + 1} on {task.nodes}"
    if session := history.submission.session:
        where += f", in {os.path.basename(session)}"
    if history.attempts:
        where += f": {starting.describe_start(history, resumes)}"
    return [Note(text) for text in (starting.describe_lost_attempt(history), where, _describe_python(history)) if text]


def _describe_python(history: StoredHistory) -> str | None:
    options, kernels = history.submission.options, history.spec.python
    if unused := os.environ.get(setup_lines.UNUSED_PYTHON):
        return (
            f"setup activates {unused}, which lacks notebook-slurm, so the work runs in the kernel's {kernels}."
            " To use that environment, install notebook-slurm in it"
        )
    if options.get("setup") and "python" not in options and Path(sys.executable).parent != Path(kernels).parent:
        return f"the work runs in {sys.executable}, which setup activates"
    return None


def _reserve_ports(address: str, nodes: int) -> Ports:
    ports = Ports(socket.create_server((address if nodes == 1 else "", 0), backlog=4096), socket.socket())
    ports.torch.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    ports.torch.bind(("", 0))
    return ports


def _record_attempt(journal: Journal, task: Task, submission: int, address: str, ports: Ports, token: str) -> bool:
    """Return False if there is nothing to run. If this raises OSError, it can be called again."""
    history = journal.history
    history.refresh()
    if history.attempt and history.attempt.token == token:  # the write before seemed to fail, but got through
        return True
    if not starting.is_wanted(history, submission):
        return False
    if end := starting.giving_up(history):
        history.folder.add_request(end)
        return False
    history.folder.restore_empty_parts()
    _require_events(history)
    resumes = _newest_whole_checkpoint(journal)
    with history.changing():
        if not starting.is_wanted(history, submission):
            return False
        checkpoints.delete_unfinished(history.folder)
        notes = _notes_on_start(history, task, resumes)
        attempt = Attempt(
            number=len(history.attempts) + 1,
            submission=submission,
            restart=task.restart,
            job_id=task.job_id,
            nodes=task.nodes,
            address=address,
            leader_port=ports.leader.getsockname()[1],
            torch_port=ports.torch.getsockname()[1],
            token=token,
            resumes=resumes.name if resumes else None,
            resumes_step=resumes.step if resumes else 0,
            actions=list(LEADERS_ACTIONS),
        )
        # This does not go through the journal, which would let an attempt start that has not been recorded.
        journals.append(history.folder.events, [*notes, attempt])
        history.refresh()
    for note in notes:
        journal.show_in_log(note.text)
    return True


def open_attempt(journal: Journal, task: Task, submission: int) -> Ports | None:
    """Record a new attempt and return its ports, or None if there is nothing to run."""
    history, token = journal.history, os.urandom(16).hex()
    if not starting.is_wanted(history, submission):
        return None
    try:
        address = network.meeting_address(task, history.submission)
        ports = _reserve_ports(address, history.submission.nodes)
        is_open = patiently(
            lambda: _record_attempt(journal, task, submission, address, ports, token),
            on_first_failure=lambda error: journal.note(f"waiting for the run's folder, in order to start: {error}"),
            should_give_up=is_being_ended,
        )
        return ports if is_open else None
    except UsageError as error:
        reason = str(error)
    except OSError as error:
        if is_being_ended():  # the scheduler decides whether the job starts again
            return None
        reason = f"it could not start: {error}. Nothing was deleted, so resume it once that is put right"
    journal.show_in_log(reason)
    with suppress(OSError):  # the job's exit and its log then tell the user
        history.folder.add_request(DeclaredEnd(submission, State.FAILED, reason, False, cause=Cause.NEVER_STARTED))
    raise SystemExit(1)


def _refresh_if_possible(history: StoredHistory) -> None:
    with suppress(OSError):  # the caller is polling, and tries again
        history.refresh()


def await_other_runs(history: StoredHistory, submission: int) -> None:
    """Without Slurm to hold it, a run that follows others waits here."""
    while history.submission.local and starting.is_wanted(history, submission) and awaited.blocker_of(history):
        if is_being_ended():
            raise SystemExit
        time.sleep(0.2)
        _refresh_if_possible(history)


def _has_rank_0_died(history: StoredHistory) -> bool:
    from notebook_slurm.backends.table import backend_of

    try:
        return backend_of(history).has_lost_first_task()
    except OSError:
        return False


def await_attempt(history: StoredHistory, task: Task, submission: int) -> bool:
    """Wait for rank 0 to record the attempt. Return False if there is nothing to run."""
    pause, began = 0.01, time.monotonic()
    while starting.is_wanted(history, submission) and not is_being_ended():
        if history.attempt and history.attempt.restart == task.restart:
            return history.attempt.ended is None
        waited = time.monotonic() - began
        if waited > _LONGEST_WAIT_FOR_RANK_0 or (waited > _LOOK_FOR_RANK_0_SECONDS and _has_rank_0_died(history)):
            raise SystemExit(1)  # rank 0's own log says why, and nothing printed here should hide that
        time.sleep(pause)
        pause = min(pause * 1.2, 1)
        _refresh_if_possible(history)
    return False
