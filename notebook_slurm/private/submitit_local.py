"""submitit's local controller, which starts the tasks of a job on this machine."""

import os
import shlex
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from submitit.local.local import Controller

_FOREVER = 10**9
_POLL_SECONDS = 0.04


class TimeLimit(NamedTuple):
    deadline: Callable[[int], float | None]  # of the start with this restart count; None until its clock runs
    warning_seconds: int
    seconds_to_kill: int  # after SIGTERM


class _LocalController(Controller):
    """It ends the tasks as Slurm does. submitit's own would kill them one second after the time limit."""

    def __init__(self, folder: Path, limit: TimeLimit | None) -> None:
        super().__init__(folder)
        self._limit = limit
        self._restart = -1

    def start_tasks(self) -> None:
        self._restart += 1
        os.environ["NBSLURM_RESTART_COUNT"] = str(self._restart)
        super().start_tasks()

    def _wait_until(self, is_time: Callable[[], object]) -> None:
        while any(task.poll() is None for task in self.tasks) and not is_time():
            time.sleep(_POLL_SECONDS)

    def _signal_at(self, moment: float, number: signal.Signals) -> None:
        self._wait_until(lambda: time.time() >= moment)
        for task in self.tasks:
            task.send_signal(number)  # which does nothing to one that has exited

    def _enforce(self, limit: TimeLimit) -> None:
        self._wait_until(lambda: limit.deadline(self._restart))
        if deadline := limit.deadline(self._restart):
            if limit.warning_seconds:
                self._signal_at(deadline - limit.warning_seconds, signal.SIGUSR2)
            self._signal_at(deadline, signal.SIGTERM)
            self._signal_at(deadline + limit.seconds_to_kill, signal.SIGKILL)

    def wait(self, freq: int = 0) -> list[int]:
        if self._limit:
            self._enforce(self._limit)
        return [task.wait() for task in self.tasks]


def run_local_tasks(command: list[str], tasks: int, limit: TimeLimit | None) -> None:
    os.environ.update(
        SUBMITIT_LOCAL_NTASKS=str(tasks),
        SUBMITIT_LOCAL_COMMAND=shlex.join(command),
        SUBMITIT_LOCAL_TIMEOUT_S=str(_FOREVER),
        SUBMITIT_LOCAL_SIGNAL_DELAY_S="0",
        SUBMITIT_STDERR_TO_STDOUT="1",
        SUBMITIT_LOCAL_WITH_SHELL="",
    )
    # The supervisors write their own logs; what lands here is only a crash before they could.
    with tempfile.TemporaryDirectory() as early_output:
        _LocalController(Path(early_output), limit).run(max_retry=_FOREVER)
        for log in Path(early_output).iterdir():
            print(log.read_text(errors="replace"), end="")
