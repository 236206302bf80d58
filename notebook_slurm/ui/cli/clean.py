"""`nbslurm clean`: lists what can be deleted, asks, and deletes it."""

import sys

from rich.filesize import decimal

from notebook_slurm.client import cleaning
from notebook_slurm.config import values
from notebook_slurm.errors import UsageError
from notebook_slurm.ui.views.summary import span


def main(keys: list[str], older_than: str, is_confirmed: bool) -> None:
    """Delete the named runs, or else the old ones. Unless `is_confirmed`, ask first at a terminal, or only list."""
    try:
        seconds = values.age(older_than)
    except ValueError as error:
        raise UsageError(f"--older-than takes {error}, not {older_than!r}.") from None
    plan = cleaning.plan(keys, seconds)
    for path, state in plan.runs.items():
        print(f"{decimal(cleaning.size([path])):>10}  {path}  ({state}, {span(cleaning.idle_seconds(path))} old)")
    for store in dict.fromkeys(file.parent for file in plan.data):
        files = [file for file in plan.data if file.parent == store]
        # The runs hold hard links to these files, whose space is freed only if both go.
        size = cleaning.size([*plan.runs, *files]) - cleaning.size(plan.runs)
        print(f"{decimal(size):>10}  {store}  (unused data files: {len(files)})")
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
