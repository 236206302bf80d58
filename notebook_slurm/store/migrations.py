"""Reads the journals of formats 1 and 2 as today's events. The files themselves are never rewritten."""

from collections.abc import Callable
from typing import Any

from notebook_slurm.lifecycle.states import Action, Cause
from notebook_slurm.store.files.lines import Record

# These facts were once all memos, told apart by their keys.
_MEMOS: dict[str, Callable[[Any], Record]] = {
    "saves": lambda _: {"type": "saving_enabled"},
    "result": lambda name: {"type": "result", "name": name},
    "best": lambda path: {"type": "best", "path": path},
    "layers": lambda _: {"type": "layers"},
    "out": lambda names: {"type": "variables", "names": names},
    "model": lambda names: {"type": "trial_model", "module": names[0], "name": names[1]},
    "closed": lambda reason: {"type": "session_closed", "reason": reason},
    "activity": lambda fields: {"type": "session_activity", **fields},
    "doorbell": lambda address: {"type": "session_address", "host": address[0], "port": address[1]},
    "share": lambda share: {"type": "session_capacity", "cpus": share[0], "memory": share[1]},
    "secrets": lambda tags: {"type": "session_secrets", "tags": tags},
}
# Any other request would kill a leader of that format.
_ACTIONS_OF_FORMAT_1 = [Action.CHECKPOINT, Action.REQUEUE, Action.PAUSE, Action.STOP, Action.SIGNAL]
_ACTIONS_OF_FORMAT_2 = [*_ACTIONS_OF_FORMAT_1, Action.STACKS, Action.STOP_TRIAL]


def as_current(record: Record, folder_format: int) -> Record:
    match record["type"]:
        case "memo" if record["key"] in _MEMOS:
            return {"time": record["time"], **_MEMOS[record["key"]](record["value"])}
        case "started" if "actions" not in record:
            return record | {"actions": _ACTIONS_OF_FORMAT_1 if folder_format == 1 else _ACTIONS_OF_FORMAT_2}
        case "ended" | "verdict" if not record.get("cause") and "out of memory: ask for more" in record["reason"]:
            return record | {"cause": Cause.OUT_OF_MEMORY}
    return record


def as_stored(record: Record) -> Record:
    """Return a record as it is written. A session that release 0.2.0 is still running must understand its Stop."""
    if record["type"] == "session_closed":
        return {"type": "memo", "time": record["time"], "key": "closed", "value": record["reason"]}
    return record
