"""submitit's executors, given an environment and a command of ours.

Its own entry point is not used: it imports numpy and waits for a pickle before it handles any signal.
"""

import os
import shlex
import shutil
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from submitit import SlurmExecutor
from submitit.helpers import CommandFunction
from submitit.local.local import Controller
from submitit.slurm.slurm import _make_sbatch_string

SBATCH_SECONDS = 90
_FOREVER = 10**9
_POLL_SECONDS = 0.04


class Refused(Exception):
    """sbatch gave no job id; the message is what it printed."""


def sbatch_script(
    command: str, options: dict[str, Any], extra_words: list[str], setup: list[str], warning_seconds: int
) -> str:
    # sbatch reads a backslash as an escape even between single quotes.
    escaped = {
        name: value.replace("\\", "\\\\") if isinstance(value, str) else value for name, value in options.items()
    }
    no_defaults: dict[str, Any] = {"time": None, "wckey": None}
    script: str = _make_sbatch_string(
        command=command,
        folder="/",
        setup=setup,
        stderr_to_stdout=True,
        use_srun=False,
        additional_parameters=escaped | {"signal": f"USR2@{warning_seconds}"},
        **no_defaults,
    )
    if extra_words:
        line = shlex.join(word.replace("\\", "\\\\") for word in extra_words)
        script = script.replace("\n#SBATCH ", f"\n#SBATCH {line}\n#SBATCH ", 1)
    # Code in the job must not take itself for a submitit job, whose files it would look for.
    return script.replace("\nexport SUBMITIT_EXECUTOR=slurm\n", "\n")


def sbatch(script: Path, cwd: str, environment: dict[str, str]) -> str:
    # Always exits with 0, since submitit would otherwise print sbatch's complaint into the notebook.
    # It takes bash, because dash drops exported functions such as `module` from the environment.
    # Ctrl-C must not reach sbatch, or nobody would know whether the job was queued.
    # Only SIGKILL can end it in a job, whose leader has SIGTERM blocked and passes that on to its children.
    code = f"""trap '' INT; timeout -s KILL {SBATCH_SECONDS} "$0" "$1" 2>&1; [ $? != 137 ] || echo sbatch timed out"""
    command = ["bash", "-c", code, shutil.which("sbatch") or "sbatch", str(script)]
    reply = CommandFunction(command, verbose=False, cwd=cwd, env=environment)()
    _, accepted, rest = reply.rpartition("Submitted batch job")
    if not accepted:
        raise Refused(reply or "zero bytes came back")
    return SlurmExecutor._get_job_id_from_submission_command(accepted + rest)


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
