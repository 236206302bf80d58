"""Queues the runs of a map as job arrays, in as many parts as the cluster's MaxArraySize demands.

The runs' folders end in -0, -1 and so on. Every array's indices start at 0, and Slurm can put an index into the log's
path but cannot add to it. So an array holds a power of ten of runs, and its index supplies the last digits of their
numbers: with a hundred to an array, the third one's pattern is `-2%2a`.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from notebook_slurm.backends import job_script
from notebook_slurm.backends.interface import new_submission
from notebook_slurm.backends.slurm_tools import commands, sbatch
from notebook_slurm.config import environment
from notebook_slurm.config.options import Options
from notebook_slurm.lifecycle.events import Queued, Withdrawn
from notebook_slurm.store.folder import RunFolder, Spec


@dataclass
class _Array:
    folders: list[RunFolder]
    pattern: RunFolder
    indices: str  # for sbatch's --array; empty for a single run, which needs no array
    waits_for: int | None  # the place of an earlier array


def _largest_array(cluster: str | None) -> int:
    config = commands.command("scontrol", "show", "config", cluster=cluster)
    return min(map(int, re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)), default=0)


def _split(folders: list[RunFolder], at_once: int | None, largest: int) -> Iterator[_Array]:
    digits = len(str(largest)) - 1
    size = len(folders) if len(folders) <= largest else 10**digits
    # Slurm's throttle holds within one array only, so an array waits for an earlier one to end.
    side_by_side = max(at_once // size, 1) if at_once else len(folders)
    throttle = f"%{at_once}" if at_once and at_once < size else ""
    for place, start in enumerate(range(0, len(folders), size)):
        own, stem = folders[start : start + size], folders[start].id.rpartition("-")[0]
        waits_for = place - side_by_side if place >= side_by_side else None
        if len(own) == 1:
            yield _Array(own, own[0], "", waits_for)
        else:
            pattern = own[0].path.with_name(f"{stem}-{place}%{digits}a" if place else f"{stem}-%a")
            yield _Array(own, RunFolder(pattern), f"0-{len(own) - 1}{throttle}", waits_for)


def first_script(folders: list[RunFolder], spec: Spec, options: Options, at_once: int | None) -> str:
    """Return the script of the first array, for a dry run."""
    largest = len(folders) if options["local"] else _largest_array(options.get("clusters"))
    array = next(_split(folders, at_once, largest))
    return job_script.text(array.pattern, spec, options, 1, array.indices)


def _submit_one(array: _Array, spec: Spec, options: Options, after_job: str | None) -> str:
    first, told = array.folders[0], dict(options)
    if after_job:
        told["dependency"] = ",".join(filter(None, [options.get("dependency"), f"afterany:{after_job}"]))
    path = first.jobs / commands.ARRAY_SCRIPT if array.indices else first.job_script(1)
    path.write_text(job_script.text(array.pattern, spec, told, 1, array.indices))
    cluster = sbatch.cluster_to_record()
    for folder in array.folders:
        submission = new_submission(folder, spec, options, number=1)
        submission.submitted_on_cluster = cluster
        folder.add_request(submission)
    job_id = sbatch.submit(path, spec.cwd, environment.for_job(spec, options), first.job_script(1), options)
    for index, folder in enumerate(array.folders):
        folder.add_request(Queued(1, f"{job_id}_{index}" if array.indices else job_id))
    return job_id


def submit(folders: list[RunFolder], spec: Spec, options: Options, at_once: int | None) -> None:
    """Queue all of the runs, or none."""
    job_ids: list[str] = []
    try:
        for array in _split(folders, at_once, _largest_array(options.get("clusters"))):
            after_job = None if array.waits_for is None else job_ids[array.waits_for]
            job_ids.append(_submit_one(array, spec, options, after_job))
    except BaseException:
        if job_ids:
            commands.command("scancel", *job_ids, cluster=options.get("clusters"))
        for folder in folders:
            with suppress(OSError):  # on a full disk; the error that is being raised says so
                folder.add_request(Withdrawn(1))
        raise
