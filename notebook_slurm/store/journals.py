"""Writes events as lines of JSON, and reads them back."""

import time
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from notebook_slurm.lifecycle.events import Event
from notebook_slurm.store import migrations
from notebook_slurm.store.files import lines
from notebook_slurm.store.files.lines import Follower

_TYPES: dict[str, type[Event]] = {each.__struct_config__.tag: each for each in typing.get_args(Event)}


def stamped(event: Event) -> Event:
    event.time = event.time or time.time()
    return event


def append(path: Path, events: Iterable[Event]) -> None:
    # Python's own json does the writing, because msgspec refuses the stray bytes that a path or a traceback may hold.
    lines.append(path, *(migrations.as_stored(msgspec.to_builtins(stamped(event))) for event in events))


def read_new(journal: Follower, folder_format: int) -> Iterator[Event]:
    """Yield the events that were added since the last call. One that is damaged or unknown loses only itself."""
    for stored in journal.records():
        try:
            record = migrations.as_current(stored, folder_format)
            event = msgspec.convert(record, _TYPES[record["type"]])
        except (LookupError, TypeError, ValueError, msgspec.ValidationError):
            continue
        yield event
