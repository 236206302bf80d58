"""The entry point of `nbslurm`, which passes each command on and turns errors into one line and an exit status.

A command that needs more than a run's folder is imported only when it is used, so that the others start quickly.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from notebook_slurm.client import api, controls
from notebook_slurm.client.run import Run
from notebook_slurm.config import flags
from notebook_slurm.config.options import Options
from notebook_slurm.errors import NotebookSlurmError
from notebook_slurm.ui.cli import inspecting, parser

_TAKE_SBATCH_OPTIONS = ("requeue", "resume", "demo", "doctor")
_LIFT_SECONDS = 60


def _control(run: Run, action: str, options: Options) -> None:
    returned = getattr(run, action)(**options)
    if action == "requeue":
        # Lifting Slurm's hold on a requeued job takes a watcher, and this process is about to end.
        controls.wait_until(run.tracker, lambda: not run.tracker.awaits_lifting, _LIFT_SECONDS)
    print(returned or f"{run.id}: {run.state}")


def _dispatch_on_run(run: Run, arguments: argparse.Namespace, options: Options) -> None:
    match arguments.command:
        case "show":
            inspecting.show(run, arguments.json)
        case "logs" if arguments.follow:
            inspecting.follow_logs(run, arguments.rank)
        case "logs":
            print(run.logs(arguments.rank), end="")
        case "stacks":
            print(run.stacks())
        case "signal":
            print(run.signal(arguments.name, arguments.rank))
        case action:
            _control(run, action, options)


def _dispatch(words: list[str]) -> int:
    command = words[0] if words else None
    if command == "run":  # argparse must not see the script's own arguments
        from notebook_slurm.ui.cli import run_script

        return run_script.main(words[1:])
    options: Options = {}
    if command in _TAKE_SBATCH_OPTIONS:  # argparse gets what is left without them
        others, options, switches = flags.parse(words, switches=["help", "json"])
        words = others + [f"--{switch}" for switch in switches]
    arguments = parser.build().parse_args(words)
    match arguments.command:
        case "demo":
            from notebook_slurm.ui.cli import demo

            demo.main(options)
        case "doctor":
            from notebook_slurm.ui.cli import doctor

            return doctor.main(options, arguments.json)
        case "clean":
            from notebook_slurm.ui.cli import clean

            clean.main(arguments.runs, arguments.older_than, arguments.yes)
        case "ls":
            inspecting.list_runs(arguments.json)
        case _:
            _dispatch_on_run(api.attach(arguments.run), arguments, options)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except NotebookSlurmError as error:
        print(f"nbslurm: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit complains again
        return 0
    except OSError as error:
        print(f"nbslurm: {error}", file=sys.stderr)
        return 1
