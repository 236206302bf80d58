"""Which cell is running, in a way that holds across kernels, so that a run can be tied to its cell."""

import hashlib
import time
from types import SimpleNamespace
from typing import Any

from notebook_slurm.store import index

current: tuple[str, float] | None = None


def begin(info: Any) -> None:
    """Note that a cell begins. It is known by its id where the front end sends one, and otherwise by its text."""
    global current
    cell = f"{index.notebook()} {info.cell_id or info.raw_cell}"
    current = (hashlib.sha256(cell.encode(errors="replace")).hexdigest()[:16], time.time())


def begin_late(shell: Any) -> None:
    """Note the cell that loads the extension, which has begun already and may go on to submit."""
    request = getattr(shell, "parent_header", None) or {}
    begin(
        SimpleNamespace(
            cell_id=request.get("metadata", {}).get("cellId"), raw_cell=request.get("content", {}).get("code")
        )
    )
