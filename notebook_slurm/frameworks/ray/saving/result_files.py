"""Carries a trial's result.json and progress.csv from one attempt to the next.

Tune writes them in a folder on the first node, and copies them over those in the trial's folder from time to time.
Each attempt has a new such folder, so the earlier rows must be put there first.
"""

import csv
import io
import json
from pathlib import Path

from notebook_slurm.store.files.patience import retried

_JSON, _CSV = "result.json", "progress.csv"
_ITERATION = "training_iteration"


def fetch(trial_folder: Path, node_folder: Path) -> None:
    """Copy the rows of earlier attempts to where Tune adds to them."""
    node_folder.mkdir(parents=True, exist_ok=True)
    for name in (_JSON, _CSV):
        try:
            rows = retried((trial_folder / name).read_bytes)
        except FileNotFoundError:  # the trial has not reported yet
            continue
        # An attempt that was killed may have copied half of the last line.
        (node_folder / name).write_bytes(rows[: rows.rfind(b"\n") + 1])


def drop_rows_from(iteration: int, node_folder: Path) -> None:
    """Remove the rows that a trial is about to report again, because it has gone back to an earlier save.

    The files are changed in place, since Tune has them open for appending.
    """
    if (path := node_folder / _JSON).exists():
        lines = path.read_bytes().splitlines(keepends=True)
        while lines and not _is_row_before(iteration, lines[-1]):
            lines.pop()
        path.write_bytes(b"".join(lines))
    if (path := node_folder / _CSV).exists():
        path.write_bytes(_csv_before(iteration, path.read_bytes().decode(errors="replace")).encode())


def _is_row_before(iteration: int, line: bytes) -> bool:
    try:
        return bool(json.loads(line)[_ITERATION] < iteration)
    except ValueError:  # a crash has garbled it, and Ray would give no rows at all for such a file
        return False


def _csv_before(iteration: int, text: str) -> str:
    try:
        header, *rows = csv.reader(io.StringIO(text, newline=""))
        column = header.index(_ITERATION)
        while rows and int(rows[-1][column]) >= iteration:
            rows.pop()
    except (ValueError, IndexError, csv.Error):
        # The file is empty, or its rows do not match its header: Tune takes the columns from each start's first result.
        return text
    if not rows:
        return ""  # so that Tune writes a new header
    csv.writer(kept := io.StringIO(newline="")).writerows([header, *rows])
    return kept.getvalue()
