"""The commands that only look at runs: `ls`, `show` and `logs`."""

import codecs
import dataclasses
import json
import math
import time
from pathlib import Path

from notebook_slurm.client import api
from notebook_slurm.client.run import Run
from notebook_slurm.client.watching.watcher import TICK_SECONDS
from notebook_slurm.lifecycle import states
from notebook_slurm.store.files.lines import Follower
from notebook_slurm.ui.views import logs
from notebook_slurm.ui.views.summary import span


def _json_fields(run: Run) -> dict[str, object]:
    fields = dataclasses.asdict(run.summary())
    # JSON has no NaN.
    fields["metrics"] = {name: value if math.isfinite(value) else None for name, value in run.latest().items()}
    return fields


def list_runs(as_json: bool) -> None:
    """Print a table of the user's runs."""
    runs = api.runs()
    if as_json:
        print(json.dumps([_json_fields(run) for run in runs], indent=1))
        return
    if not runs:
        print("No runs yet. Try: nbslurm demo")
        return
    rows = [("RUN", "STATE", "JOB", "STEP", "AGE", "")]
    for run in runs:
        summary = run.summary()
        job = "local" if summary.local else str(summary.job_id)
        age = span(time.time() - summary.created)
        note = f"stale: {summary.stale}" if summary.stale else summary.reason
        rows.append((summary.id, summary.state, job, f"{summary.step:,}", age, note[:80]))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def show(run: Run, as_json: bool) -> None:
    """Print one run's state, metrics, checkpoints and history."""
    if as_json:
        extra = {"history": run.history, "checkpoints": list(map(str, run.checkpoints))}
        print(json.dumps(_json_fields(run) | extra, indent=1))
        return
    summary = run.summary()
    print(f"{summary.id}: {summary.state} · {summary.where}")
    stale = f"This state may be stale: {summary.stale}" if summary.stale else ""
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


class _LogReader:
    """Reads what is new in a log. A read may end in the middle of a character, which then waits for the next read."""

    def __init__(self, path: Path) -> None:
        self._file = Follower(path)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self) -> str:
        return self._decoder.decode(self._file.read())


def follow_logs(run: Run, rank: int | None) -> None:
    """Print one rank's log, or every rank's, as it grows, until the run ends."""
    history = run.tracker.history
    if rank is not None:
        logs.require_rank(history, rank)
    readers: dict[int, _LogReader] = {}
    last_printed = rank or 0
    while True:
        # The state is read before the logs, so that the last lines of a run that ends meanwhile are not missed.
        is_live = run.state in states.LIVE
        ranks = logs.ranks(history) if rank is None else [rank]
        for each in ranks:
            if each not in readers:
                readers[each] = _LogReader(history.folder.log(each))
            if text := readers[each].read():
                if each != last_printed:
                    print(f"\n--- rank {each} ---")
                print(text, end="", flush=True)
                last_printed = each
        if not is_live:
            return
        time.sleep(TICK_SECONDS)
