"""The first process of a job on this machine. It starts the tasks, and starts them again on a requeue."""

import signal
import sys

from notebook_slurm.private.submitit import run_local_tasks

if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # a job that submitted this one has some blocked
    tasks, limit, warning, *command = sys.argv[1:]
    run_local_tasks(command, int(tasks), int(limit), int(warning))
