"""Jobs on this machine. Run as a module, it is the job: it starts the tasks and restarts them on requeue."""

import os
import signal
import subprocess
import sys
from pathlib import Path

MARK = "NBSLURM_LOCAL_JOB"
REQUEUE_STATUS = 144  # submitit's local controller restarts its tasks on this


def start(script: Path, log: Path, cwd: str, environment: dict[str, str]) -> str:
    """Start the script as an orphan in its own session, which a kernel's interrupt or restart cannot reach."""
    detach = 'bash "$0" >>"$1" 2>&1 </dev/null & echo $!'
    environment = environment | {MARK: str(script)}
    return subprocess.check_output(
        ["bash", "-c", detach, script, log], cwd=cwd, env=environment, text=True, start_new_session=True
    ).strip()


def is_alive(job_id: str, run: Path) -> bool:
    """The command line tells the job from a later process with the same id."""
    try:
        command_line = Path("/proc", job_id, "cmdline").read_bytes()
        state = Path("/proc", job_id, "stat").read_bytes().rpartition(b")")[2].split()[0]
    except OSError:
        return False
    # The command line is empty for a moment during exec, as it is for a zombie.
    return os.fsencode(run) in command_line if command_line else state not in b"ZX"


if __name__ == "__main__":
    from notebook_slurm.private.submitit import run_local_tasks

    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # a job that submitted this one has some blocked
    tasks, limit, warning, *command = sys.argv[1:]
    run_local_tasks(command, int(tasks), int(limit), int(warning))
