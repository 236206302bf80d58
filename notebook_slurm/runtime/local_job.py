"""The first process of a job on this machine. It starts the tasks, keeps their time limit, and requeues them."""

import functools
import signal
import sys
from collections.abc import Callable

from notebook_slurm.errors import UsageError
from notebook_slurm.private.submitit_local import TimeLimit, run_local_tasks

_SECONDS_TO_KILL = 60  # the leader gives the ranks half of that to save, and must then submit the next job


def _deadlines(run_path: str, submission: int, limit_seconds: int) -> Callable[[int], float | None]:
    """The time counts from when the attempt is recorded, so that waiting for another run uses none of it."""

    # Imported here, so that a job with no limit starts sooner.
    from notebook_slurm.runtime.task import run_folder
    from notebook_slurm.store.history import StoredHistory

    open_history = functools.cache(lambda: StoredHistory(run_folder(run_path)))

    def deadline(restart: int) -> float | None:
        try:
            (history := open_history()).refresh()
        except (OSError, UsageError):  # the storage is away, and the caller asks again
            return None
        attempts = (each for each in history.attempts if (each.submission, each.restart) == (submission, restart))
        return next((attempt.time + limit_seconds for attempt in attempts), None)

    return deadline


def main(tasks: int, limit_seconds: int, warning_seconds: int, command: list[str]) -> None:
    """`command` starts a task, and ends with the run's folder and the submission's number."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # a job that submitted this one has some blocked
    limit = None
    if limit_seconds:
        limit = TimeLimit(_deadlines(command[-2], int(command[-1]), limit_seconds), warning_seconds, _SECONDS_TO_KILL)
    run_local_tasks(command, tasks, limit)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
