"""The grammar and the help of the `nbslurm` command."""

import argparse

_CONTROLS = {
    "checkpoint": "save and keep training",
    "requeue": "save, go back to the queue and continue; sbatch's options move or resize it",
    "pause": "save and free the nodes",
    "resume": "continue from the last checkpoint; takes sbatch's options",
    "stop": "finish now and keep the result",
    "cancel": "drop it now",
}
RUN_USAGE = "nbslurm run [--wait] [sbatch's options] SCRIPT [its arguments]"


def build() -> argparse.ArgumentParser:
    """Return the parser of every command. sbatch's options are taken off the line before it sees them."""
    parser = argparse.ArgumentParser("nbslurm", description="Start, watch and control runs.", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, help: str, on_run: bool = True) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        if on_run:
            added.add_argument("run", help="a run's id, name or Slurm job id")
        return added

    command("demo", "train a small model, with live progress and one requeue", on_run=False)
    doctor = command("doctor", "prove with small jobs that runs work here; takes options such as -p", on_run=False)
    doctor.add_argument("--json", action="store_true", help="print a report that is safe to paste into a bug report")
    command("ls", "list your runs", on_run=False).add_argument("--json", action="store_true")
    command("show", "one run's state, metrics and history").add_argument("--json", action="store_true")
    log = command("logs", "what a run has printed")
    log.add_argument("-f", "--follow", action="store_true", help="keep printing until the run ends")
    log.add_argument("--rank", type=int)
    for name, help in _CONTROLS.items():
        command(name, help)
    signal = command("signal", "send a signal to the work's own handler")
    signal.add_argument("name", nargs="?", default="USR1")
    signal.add_argument("--rank", type=int)
    command("stacks", "where each rank's Python is now")
    command("run", f"run a script written for torchrun: {RUN_USAGE}", on_run=False)
    clean = command("clean", "delete old runs, and the data files that no run uses", on_run=False)
    clean.add_argument("runs", nargs="*", metavar="RUN", help="delete these, however new, and no others")
    clean.add_argument("--older-than", "--older_than", default="30d", metavar="AGE", help="default: 30d")
    clean.add_argument("-y", "--yes", action="store_true", help="delete without asking")
    return parser
