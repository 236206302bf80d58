"""`ns.map`."""

import dataclasses
import os
import shutil
from collections.abc import Callable, Iterable, Sized
from typing import Any

from notebook_slurm.backends import jobs
from notebook_slurm.backends.slurm import arrays
from notebook_slurm.client.run import Run
from notebook_slurm.client.submit import common
from notebook_slurm.config import settings, values
from notebook_slurm.config.options import Options, checked
from notebook_slurm.errors import UsageError
from notebook_slurm.store.folder import RunFolder, Spec, share
from notebook_slurm.store.history import History


def _copy(first: RunFolder, folder: RunFolder, spec: Spec) -> None:
    folder.create()
    share(first.payload, folder.payload)
    share(first.cells, folder.cells)
    shutil.copytree(first.code, folder.code, symlinks=True, copy_function=share, dirs_exist_ok=True)
    folder.write_spec(spec)


def _start_locally(folders: list[RunFolder], spec: Spec, options: Options, at_once: int) -> None:
    """With no scheduler to count them, each waits behind an earlier one."""
    for index, folder in enumerate(folders):
        behind = {"behind": [str(each.path) for each in folders[index % at_once : index : at_once]]}
        try:
            jobs.submit(folder, spec, options | behind, 1, folder.add_request)
        except BaseException:
            for started in folders[:index]:
                jobs.cancel(started, History(started).submission)
            raise


def _items(iterables: tuple[Iterable[Any], ...]) -> list[tuple[Any, ...]]:
    if not iterables or not all(isinstance(each, Iterable) for each in iterables):
        raise UsageError("map takes a function and what to call it with: ns.map(train, [1, 2, 3]).")
    if len(sizes := sorted({len(each) for each in iterables if isinstance(each, Sized)})) > 1:
        raise UsageError(f"map's lists must be equally long, and these have from {sizes[0]} to {sizes[-1]} items.")
    return list(zip(*iterables, strict=False))  # an endless one, such as itertools.repeat, gives a constant


def map(
    function: Callable[..., Any], /, *iterables: Iterable[Any], max_concurrent: int | None = None, **options: Any
) -> list[Run]:
    """Call the function with each item, as a job array, `max_concurrent` at a time. Options are each item's."""
    name, items = common.name_of(function, "map"), _items(iterables)
    at_once = checked("max_concurrent", max_concurrent, values.count)
    stem, spec, resolved = common.plan("function", name, settings.resolve(common.parse_call(options)))
    folders = [RunFolder(stem.path.with_name(f"{stem.id}-{index}")) for index in range(len(items))]
    if folders and resolved.get("dry_run"):
        print(arrays.first_script(folders, spec, resolved, at_once))
    if not folders or resolved.get("dry_run"):
        return []
    spec.index = 0
    work, parts = {"function": function, "args": items}, {name: function, "items": items}
    with common.packing(folders[0], spec, resolved, work, parts) as definitions:
        try:
            common.finish(folders[0], spec, resolved)
            for index, folder in enumerate(folders[1:], 1):
                _copy(folders[0], folder, dataclasses.replace(spec, index=index, created=spec.created + index * 1e-6))
            if resolved["local"]:
                _start_locally(folders, spec, resolved, at_once or len(os.sched_getaffinity(0)))
            else:
                arrays.submit(folders, spec, resolved, at_once)
        except BaseException:
            for folder in folders[1:]:
                shutil.rmtree(folder.path, ignore_errors=True)
            raise
    runs = [common.watched(folder) for folder in folders]
    for run in runs:
        run.outputs.originals = definitions
    return runs
