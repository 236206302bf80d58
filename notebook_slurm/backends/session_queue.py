"""A session's queue, which is its journal of requests. Whoever adds to it or closes it holds the session's lock."""

import socket
import time
from contextlib import suppress
from pathlib import Path

from notebook_slurm.backends import jobs
from notebook_slurm.backends.slurm import commands, preemption
from notebook_slurm.config.options import Options
from notebook_slurm.errors import NotebookSlurmError, UsageError
from notebook_slurm.store import last_words, states
from notebook_slurm.store.folder import RunFolder, Spec
from notebook_slurm.store.history import History

NOTICE_SECONDS = 3


def ring(session: History) -> None:
    """Saves waiting for its next look. A firewall may drop this, and nothing is lost."""
    if doorbell := session.memos.get("doorbell"):
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as bell:
            bell.sendto(b"", tuple(doorbell))


def add(session: History, folder: RunFolder, spec: Spec, options: Options, number: int) -> bool:
    """False if the session takes no more."""
    with session.folder.submitting():
        session.refresh()
        if "closed" in session.memos or states.final_status(session):
            return False
        jobs.record(folder, spec, options, number, folder.add_request, session=str(session.folder.path))
        folder.add_request("queued", submission=number, job_id=session.submission.job_id)
        session.folder.add_request("turn", run=str(folder.path), submission=number)
    ring(session)
    return True


def close(session: History, reason: str, unless_more_turns_than: float = float("inf")) -> None:
    with session.folder.submitting():
        session.refresh()
        if "closed" not in session.memos and len(session.turns) <= unless_more_turns_than:
            session.folder.add_request("memo", key="closed", value=reason)
            session.refresh()


def why_ending(session: History, patience: float) -> str | None:
    """Slurm's signal may come a moment before its notice in the job's log."""
    give_up = time.monotonic() + patience
    while True:
        session.refresh()
        log = last_words.tail(session.submission.job_log(session.folder))
        if session.verdict:
            return "cancelled"
        if "closed" in session.memos and not commands.cause_in_log(log):
            return "its session ended"
        if commands.cause_in_log(log) or time.monotonic() >= give_up:
            return (
                None if session.submission.local else preemption.cause_of_sigterm(str(session.submission.job_id), log)
            )
        time.sleep(0.05)


def still_waiting(path: Path, number: int) -> History | None:
    """The run, unless it has ended, has gone elsewhere, or was deleted."""
    with suppress(UsageError, OSError):
        history = History(RunFolder(path))
        if history.submission.number == number and states.final_status(history) is None:
            return history
    return None


def hand_over(path: Path, number: int) -> None:
    """Gives the run a job of its own."""
    with suppress(FileNotFoundError), RunFolder(path).submitting():
        if history := still_waiting(path, number):
            folder, options = history.folder, history.submission.options
            try:
                job_id = jobs.submit(
                    folder, history.spec, options, history.highest_submission + 1, folder.add_request, number
                )
                folder.add_request("note", text=f"its session ended, so it continues as job {job_id}")
            except NotebookSlurmError as error:
                history.settle("paused", f"its session ended and no job could be submitted, so resume it. {error}")
