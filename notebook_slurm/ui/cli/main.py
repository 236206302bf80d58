"""The `nbslurm` command."""

import argparse
import codecs
import contextlib
import dataclasses
import json
import math
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

from notebook_slurm.client import controls, finding
from notebook_slurm.client.run import Run
from notebook_slurm.client.watching.watcher import TICK_SECONDS
from notebook_slurm.config import flags, values
from notebook_slurm.config.options import Options
from notebook_slurm.errors import NotebookSlurmError, UsageError
from notebook_slurm.store import states
from notebook_slurm.store.lines import Follower
from notebook_slurm.ui.views import logs
from notebook_slurm.ui.views.summary import span

_CONTROLS = {
    "checkpoint": "save and keep training",
    "requeue": "save, go back to the queue and continue; sbatch's options move or resize it",
    "pause": "save and free the nodes",
    "resume": "continue from the last checkpoint; takes sbatch's options",
    "stop": "finish now and keep the result",
    "cancel": "drop it now",
}
_LIFT_SECONDS = 60
_RUN_USAGE = "nbslurm run [--wait] [sbatch's options] SCRIPT [its arguments]"


def _parser() -> argparse.ArgumentParser:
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
    command("run", f"run a script written for torchrun: {_RUN_USAGE}", on_run=False)
    clean = command("clean", "delete old runs, and the data files that no run uses", on_run=False)
    clean.add_argument("runs", nargs="*", metavar="RUN", help="delete these, however new, and no others")
    clean.add_argument("--older-than", "--older_than", default="30d", metavar="AGE", help="default: 30d")
    clean.add_argument("-y", "--yes", action="store_true", help="delete without asking")
    return parser


def _as_json(run: Run) -> dict[str, Any]:
    fields = dataclasses.asdict(run.summary())
    # JSON has no NaN.
    fields["metrics"] = {name: value if math.isfinite(value) else None for name, value in run.latest().items()}
    return fields


def _list(as_json: bool) -> None:
    runs = finding.runs()
    if as_json:
        print(json.dumps([_as_json(run) for run in runs], indent=1))
        return
    rows = [("RUN", "STATE", "JOB", "STEP", "AGE", "")]
    for each in (run.summary() for run in runs):
        job, age = "local" if each.local else str(each.job_id), span(time.time() - each.created)
        note = f"stale: {each.stale}" if each.stale else each.reason
        rows.append((each.id, each.state, job, f"{each.step:,}", age, note[:80]))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows if runs else []:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    if not runs:
        print("No runs yet. Try: nbslurm demo")


def _show(run: Run, as_json: bool) -> None:
    if as_json:
        extra = {"history": run.history, "checkpoints": list(map(str, run.checkpoints))}
        print(json.dumps(_as_json(run) | extra, indent=1))
        return
    summary = run.summary()
    print(f"{summary.id}: {summary.state} · {summary.where}")
    stale = summary.stale and f"This state may be stale: {summary.stale}"
    print(*filter(None, (summary.reason, stale, summary.progress, summary.path)), sep="\n")
    sections = {
        "Metrics": [f"{name} {value:.6g}" for name, value in run.latest().items()],
        "Checkpoints": [path.name for path in run.checkpoints],
        "History": run.history,
        "Failure": summary.traceback.splitlines(),
    }
    for title, lines in sections.items():
        if lines:
            print(f"\n{title}", *lines, sep="\n  ")


def _follow(run: Run, rank: int | None) -> None:
    history = run.tracker.history
    files: dict[int, tuple[Follower, codecs.IncrementalDecoder]] = {}
    if rank is not None:
        logs.require_rank(history, rank)
    last = 0 if rank is None else rank
    while True:
        is_live = run.state in states.LIVE
        for each in logs.ranks(history) if rank is None else [rank]:
            if each not in files:
                files[each] = (
                    Follower(history.folder.log(each)),
                    codecs.getincrementaldecoder("utf-8")("replace"),
                )
            if text := files[each][1].decode(files[each][0].read()):
                print(f"\n--- rank {each} ---\n" * (each != last) + text, end="", flush=True)
                last = each
        if not is_live:
            return
        time.sleep(TICK_SECONDS)


def _control(run: Run, action: str, options: Options) -> None:
    returned = getattr(run, action)(**options)
    if action == "requeue":
        # Lifting Slurm's hold on a requeued job takes a watcher, and this process is about to end.
        controls.wait_until(run.tracker, lambda: not run.tracker.awaits_lifting, _LIFT_SECONDS)
    print(returned or f"{run.id}: {run.state}")


def _run_script(words: list[str]) -> int:
    from notebook_slurm.client.submit import common

    argv, options, switches = flags.parse(words, switches=["wait", "help"], options_first=True)
    if "help" in switches:
        print(f"usage: {_RUN_USAGE}\n\nRuns the script on every task, with the environment that torchrun would set.")
        return 0
    if not argv:
        raise UsageError(f"Name the script: {_RUN_USAGE}")
    if run := common.script(*argv, **options):
        print(run.id, flush=True)
        if "wait" in switches:
            _follow(run, None)
            return int(run.state not in states.SUCCEEDED)
    return 0


def _doctor(options: Options, as_json: bool) -> int:
    from notebook_slurm.client.doctor import examination, report

    found = []
    # With --json the lines show the progress, and are no part of the report.
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        for each in examination.examine(options):
            print(f"{each.verdict:<5} {each.subject:<14} {each.text}", flush=True)
            found.append(each)
    if as_json:
        print(report.as_json(found, options))
    return int(any(each.verdict == "FAIL" for each in found))


def _clean(keys: list[str], older_than: str, is_confirmed: bool) -> None:
    from rich.filesize import decimal

    from notebook_slurm.client import cleaning

    try:
        seconds = values.age(older_than)
    except ValueError as error:
        raise UsageError(f"--older-than takes {error}, not {older_than!r}.") from None
    plan = cleaning.plan(keys, seconds)
    for path, state in plan.runs.items():
        print(f"{decimal(cleaning.size([path])):>10}  {path}  ({state}, {span(cleaning.idle_seconds(path))} old)")
    for store in dict.fromkeys(file.parent for file in plan.data):
        files = [file for file in plan.data if file.parent == store]
        print(f"{decimal(cleaning.size(files)):>10}  {store}  (unused data files: {len(files)})")
    for remark in plan.remarks:
        print(remark)
    if not plan.runs and not plan.data:
        print(f"Nothing to delete. Runs count as old after {older_than}; name one, or set --older-than.")
        return
    total = decimal(cleaning.size([*plan.runs, *plan.data]))
    if not is_confirmed and sys.stdin.isatty():
        print(f"Delete these, checkpoints included, and free {total}? [y/N] ", end="", flush=True)
        is_confirmed = sys.stdin.readline().strip().lower() in ("y", "yes")
    if is_confirmed:
        print("\n".join(cleaning.carry_out(plan)) or f"Freed {total}.")
    else:
        print(f"Nothing was deleted. With --yes, this frees {total}.")


def _dispatch(words: list[str]) -> int:
    if words[:1] == ["run"]:
        return _run_script(words[1:])
    options: Options = {}
    if words[:1] in (["requeue"], ["resume"], ["demo"], ["doctor"]):
        others, options, switches = flags.parse(words, switches=["help", "json"])
        words = others + [f"--{switch}" for switch in switches]
    arguments = _parser().parse_args(words)
    if arguments.command == "demo":
        from notebook_slurm.ui.cli import demo

        demo.main(options)
    elif arguments.command == "doctor":
        return _doctor(options, arguments.json)
    elif arguments.command == "clean":
        _clean(arguments.runs, arguments.older_than, arguments.yes)
    elif arguments.command == "ls":
        _list(arguments.json)
    elif arguments.command == "show":
        _show(finding.attach(arguments.run), arguments.json)
    elif arguments.command == "logs" and arguments.follow:
        _follow(finding.attach(arguments.run), arguments.rank)
    elif arguments.command == "logs":
        print(finding.attach(arguments.run).logs(arguments.rank), end="")
    elif arguments.command == "stacks":
        print(finding.attach(arguments.run).stacks())
    elif arguments.command == "signal":
        print(finding.attach(arguments.run).signal(arguments.name, arguments.rank))
    else:
        _control(finding.attach(arguments.run), arguments.command, options)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except NotebookSlurmError as error:
        print(f"nbslurm: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit complains again
        return 0
    except OSError as error:
        print(f"nbslurm: {error}", file=sys.stderr)
        return 1
