"""`nbslurm run`: submits a script that was written for torchrun."""

from notebook_slurm.client import api
from notebook_slurm.config import flags
from notebook_slurm.errors import UsageError
from notebook_slurm.lifecycle import states
from notebook_slurm.ui.cli.inspecting import follow_logs
from notebook_slurm.ui.cli.parser import RUN_USAGE


def main(words: list[str]) -> int:
    """Submit the script and return the exit status, which with --wait is 1 unless the run succeeded."""
    argv, options, switches = flags.parse(words, switches=["wait", "help"], options_first=True)
    if "help" in switches:
        print(f"usage: {RUN_USAGE}\n\nRuns the script on every task, with the environment that torchrun would set.")
        return 0
    if not argv:
        raise UsageError(f"Name the script: {RUN_USAGE}")
    run = api.script(*argv, **options)
    if run is None:  # it was a dry run
        return 0
    print(run.id, flush=True)
    if "wait" not in switches:
        return 0
    follow_logs(run, None)
    return 0 if run.state in states.SUCCEEDED else 1
