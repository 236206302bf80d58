"""submitit's executors, given an environment and a command of ours.

Its own entry point is not used: it imports numpy and waits for a pickle before it handles any signal.
submitit is imported only when a job is submitted, so that listing runs and starting a leader do not wait for it.
"""

import shlex
import shutil
from pathlib import Path
from typing import Any

SBATCH_SECONDS = 90


class Refused(Exception):
    """sbatch gave no job id; the message is what it printed."""


def sbatch_script(
    command: str, options: dict[str, Any], extra_words: list[str], setup: list[str], warning_seconds: int
) -> str:
    from submitit.slurm.slurm import _make_sbatch_string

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
    from submitit import SlurmExecutor
    from submitit.helpers import CommandFunction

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
