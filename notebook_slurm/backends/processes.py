"""The processes of jobs on this machine."""

import os
import socket
import subprocess
from pathlib import Path

from notebook_slurm.lifecycle.events import Submission
from notebook_slurm.store.files.locks import is_running
from notebook_slurm.store.folder import RunFolder

MARK = "NBSLURM_LOCAL_JOB"  # in the environment of each, so that a job which starts another can tell them apart


def start(script: Path, log: Path, cwd: str, environment: dict[str, str]) -> str:
    """Start the script as an orphan in its own session, which a kernel's interrupt or restart cannot reach."""
    detach = 'bash "$0" >>"$1" 2>&1 </dev/null & echo $!'
    environment = environment | {MARK: str(script)}
    return subprocess.check_output(
        ["bash", "-c", detach, script, log], cwd=cwd, env=environment, text=True, start_new_session=True
    ).strip()


def is_alive(pid: str, folder: RunFolder) -> bool:
    """Return whether the job's process exists. Its command line tells it from a later process with the same id."""
    try:
        command_line = Path("/proc", pid, "cmdline").read_bytes()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return False
    # The command line is empty for a moment during exec, as it is for a zombie.
    return os.fsencode(folder.path) in command_line if command_line else is_running(pid)


def has_died(folder: RunFolder, submission: Submission) -> bool:
    """Return True only for a job of its own that was started on this machine and is gone."""
    is_here = submission.local and not submission.session and submission.host == socket.gethostname()
    return is_here and submission.job_id is not None and not is_alive(submission.job_id, folder)
