"""`ns.map`."""

import dataclasses
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

from notebook_slurm.backends import followers, jobs
from notebook_slurm.backends.slurm import arrays
from notebook_slurm.client.submit import common
from notebook_slurm.client.watching.tracker import Tracker
from notebook_slurm.config import settings, values
from notebook_slurm.config.options import Options, checked
from notebook_slurm.errors import UsageError
from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.payload.data import files
from notebook_slurm.store.folder import RunFolder, Spec, share
from notebook_slurm.store.history import StoredHistory


def _copy(first: RunFolder, folder: RunFolder, spec: Spec) -> None:
    folder.create()
    share(first.payload, folder.payload)
    share(first.cells, folder.cells)
    files.share_links(first, folder)
    shutil.copytree(first.code, folder.code, symlinks=True, copy_function=share, dirs_exist_ok=True)
    folder.write_spec(spec)


def _start_locally(folders: list[RunFolder], options: Options, at_once: int) -> None:
    """With no scheduler to count them, each waits behind an earlier one."""
    for index, folder in enumerate(folders):
        behind = [str(each.path) for each in folders[index % at_once : index : at_once]]
        jobs.submit(StoredHistory(folder), options | {"behind": behind})


def _items(iterables: tuple[Iterable[Any], ...]) -> list[tuple[Any, ...]]:
    if not iterables or not all(isinstance(each, Iterable) for each in iterables):
        raise UsageError("map takes a function and what to call it with: ns.map(train, [1, 2, 3]).")
    if len(sizes := sorted({len(each) for each in iterables if isinstance(each, Sized)})) > 1:
        raise UsageError(f"map's lists must be equally long, and these have from {sizes[0]} to {sizes[-1]} items.")
    return list(zip(*iterables, strict=False))  # an endless one, such as itertools.repeat, gives a constant


def submit_map(
    function: Callable[..., Any],
    iterables: tuple[Iterable[Any], ...],
    max_concurrent: int | None,
    given: Mapping[str, object],
) -> list[Tracker]:
    name, items = common.name_of(function, "map"), _items(iterables)
    at_once = checked("max_concurrent", max_concurrent, values.count)
    stem, spec, options = common.plan(Kind.FUNCTION, name, settings.resolve(common.parse_call(given)))
    folders = [RunFolder(stem.path.with_name(f"{stem.id}-{index}")) for index in range(len(items))]
    if folders and options.get("dry_run"):
        print(arrays.first_script(folders, spec, options, at_once))
    if not folders or options.get("dry_run"):
        return []
    spec.index = 0
    work, parts = {"function": function, "args": items}, {name: function, "items": items}
    with common.packed(folders[0], spec, options, work, parts, others=folders[1:]) as definitions:
        common.finish_folder(folders[0], spec, options)
        for index, folder in enumerate(folders[1:], 1):
            _copy(folders[0], folder, dataclasses.replace(spec, index=index, created=spec.created + index * 1e-6))
        if options["local"]:
            _start_locally(folders, options, at_once or len(os.sched_getaffinity(0)))
        else:
            jobs.uninterrupted(lambda: arrays.submit(folders, spec, options, at_once))
            if "after" in options:
                followers.follow(folders, options)
    submitted = [common.watched(folder) for folder in folders]
    for tracker in submitted:
        tracker.outputs.originals = definitions
    return submitted
