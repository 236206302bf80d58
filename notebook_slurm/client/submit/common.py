"""The steps that every kind of work takes: plan the run, pack the work into its folder, and queue it."""

import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from notebook_slurm import installation
from notebook_slurm.backends import job_script, jobs
from notebook_slurm.backends.choosing import placed
from notebook_slurm.backends.session import SessionHasEnded
from notebook_slurm.client.submit import current_cell, session_choice
from notebook_slurm.client.submit.checks import gpu_requests, local_check
from notebook_slurm.client.submit.run_folder import building
from notebook_slurm.client.submit.session_choice import Placement
from notebook_slurm.client.watching import trackers
from notebook_slurm.client.watching.tracker import Tracker
from notebook_slurm.client.watching.watcher import watcher
from notebook_slurm.config import environment, settings
from notebook_slurm.config import options as option_rules
from notebook_slurm.config.options import Options
from notebook_slurm.errors import UsageError
from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.lifecycle.states import State
from notebook_slurm.payload import code_copy, kernel_state, packing, versions
from notebook_slurm.payload.inspection import redefined, sizes, unpicklable
from notebook_slurm.payload.packing import Definition
from notebook_slurm.store import index
from notebook_slurm.store.folder import RunFolder, Spec, share
from notebook_slurm.store.history import StoredHistory

LOOP_CALL = "job.steps("  # seen in the source, it enables the controls during start-up too
_ONLY_FOR_FITS = ("max_epochs", "max_steps", "ckpt_path")


@dataclass
class Fork:
    """What a fit takes over from the run that it is forked from."""

    checkpoint: Path
    parent: tuple[str, int]
    lr: float | None
    parents_lr: float | None  # if that was itself a fork, which was given one
    options: Options
    trainer_class: type
    definitions: list[Definition]  # the parent's, which its checkpoint may name


def parse_call(given: Mapping[str, object]) -> Options:
    """Return the checked options of a call that submits anything but a fit."""
    call = option_rules.parse(given)
    if misplaced := [name for name in _ONLY_FOR_FITS if name in call]:
        raise UsageError(f"{misplaced[0]} is an option of a Lightning fit only.")
    return call


def name_of(function: object, caller: str) -> str:
    if not callable(function):
        raise UsageError(
            f"{caller} takes a function, not {type(function).__name__}: ns.{caller}(f, x), not ns.{caller}(f(x))."
        )
    inner = function.func if isinstance(function, functools.partial) else function
    return getattr(inner, "__name__", type(inner).__name__).strip("<>")


def _folder_to_wait_for(run: object) -> str:
    """`run` is a Run, or anything that `ns.attach` takes."""
    tracker = trackers.find(run) if isinstance(run, str | int | Path) else getattr(run, "tracker", None)
    if not isinstance(tracker, Tracker):
        raise UsageError(f"after takes runs or their ids, not {run!r:.60}.")
    tracker.folder.require_own()
    if tracker.refresh().state is State.CANCELLED:
        raise UsageError(f"Cannot run after {tracker.folder.id}: it is cancelled.")
    if tracker.history.traits.hosts_runs:
        raise UsageError(f"Cannot run after {tracker.folder.id}: it is a session.")
    return str(tracker.folder.path)


def plan(kind: Kind, default_name: str, options: Options) -> tuple[RunFolder, Spec, Options]:
    """Work out the run, and raise for anything that can be known before a file is written."""
    options = placed(options)
    name = options.get("name", default_name)
    folder = RunFolder.propose(settings.root(options), name)
    spec = Spec(name, kind, os.getcwd(), sys.executable, notebook=index.notebook(), installation=installation.STAMP)
    if not os.path.isdir(options.get("chdir", ".")):
        raise UsageError(f"chdir is {options['chdir']}, which is not a folder.")
    if "after" in options:
        options["after"] = list(map(_folder_to_wait_for, options["after"]))
    spec.environment, spec.withheld = environment.recordable(environment.inherited(options["local"]))
    job_script.text(folder, spec, options, 1)
    spec.import_paths = [path for path in code_copy.import_paths() if path != installation.copy_parent]
    spec.cell = current_cell.current
    return folder, spec, options


def print_if_dry_run(folder: RunFolder, spec: Spec, options: Options) -> bool:
    """Print the job script and return True if nothing is to be submitted."""
    if options.get("dry_run"):
        print(job_script.text(folder, spec, options, 1))
    return bool(options.get("dry_run"))


def finish_folder(folder: RunFolder, spec: Spec, options: Options) -> None:
    folder.write_spec(spec)
    if options.get("check"):
        local_check.require_pass(folder, spec, options)
    index.remember(folder.path.parent, settings.default_root())


def watched(folder: RunFolder) -> Tracker:
    tracker = trackers.of_folder(folder)
    watcher.watch(tracker)
    return tracker


def queue(folder: RunFolder, spec: Spec, options: Options, session: Tracker | None = None) -> Tracker:
    finish_folder(folder, spec, options)
    history = StoredHistory(folder)
    if session:
        try:
            jobs.submit(history, options, session=session.history)
            return watched(folder)
        except SessionHasEnded as error:
            session_choice.say_why_not(session, str(error))
    jobs.submit(history, options)
    return watched(folder)


@contextmanager
def packed(
    folder: RunFolder,
    spec: Spec,
    options: Options,
    work: dict[str, Any],
    parts: Mapping[str, object],
    fork: Fork | None = None,
    others: Sequence[RunFolder] = (),
) -> Iterator[list[Definition]]:
    """Pack the work into a new folder, which is removed again if the block fails.

    `parts` are the pieces of the work by the user's names for them, which messages use. This yields the classes and
    functions that travel in the payload.
    """
    same_cpus = options["local"] and not options.keys() & {"ntasks", "ntasks_per_node", "cpus_per_task"}
    with building(folder, others) as data, kernel_state.taken(same_cpus) as taken:
        try:
            packer = packing.dump({"ambient": taken, **work}, folder, data)
        except OSError:
            raise
        except Exception as error:
            culprit = unpicklable.culprit({**parts, "signal handlers": taken.handlers}) or spec.name
            raise UsageError(
                f"{culprit} cannot be sent to the job: {error}. Create it in the job, inside setup() or the function."
            ) from None
        notebooks = [each for each in packer.definitions if not fork or each not in fork.definitions]
        for notice in redefined.notices(notebooks, packer.named):
            print(notice)
        gpu_requests.warn_of_cpu_variables(parts, options, spec.kind)
        size = folder.payload.stat().st_size
        if size + sum(data.sizes[path.name] for path in data.written) >= sizes.WORTH_SAYING:
            print(sizes.describe(parts, size + sum(data.sizes.values())))
        spec.origins, spec.versions = code_copy.take(folder.code, packer.cells.text), versions.of(packer.modules)
        spec.saves |= spec.traits.always_saves or LOOP_CALL in packer.cells.text
        if fork:
            share(fork.checkpoint, folder.start)
            spec.parent = fork.parent
        yield packer.definitions


def pack_and_queue(
    kind: Kind,
    name: str,
    work: dict[str, Any],
    parts: Mapping[str, object],
    placement: Placement,
    fork: Fork | None = None,
) -> Tracker | None:
    """Submit work that travels as a payload. This returns None for a dry run."""
    folder, spec, options = plan(kind, name, placement.options)
    if print_if_dry_run(folder, spec, options):
        return None
    spec.saves = work.get("saves", False)
    with packed(folder, spec, options, work, parts, fork) as definitions:
        tracker = queue(folder, spec, options, placement.session)
    tracker.outputs.originals = definitions
    return tracker


def place_plainly(kind: Kind, given: Mapping[str, object]) -> Placement:
    call = parse_call(given)
    return session_choice.place(kind, call, lambda: settings.resolve(call))


def submit_function(function: Callable[..., Any], args: tuple[Any, ...], given: Mapping[str, object]) -> Tracker | None:
    name = name_of(function, "submit")
    parts = {name: function} | {f"argument {place}": value for place, value in enumerate(args, 1)}
    work = {"function": function, "args": args}
    return pack_and_queue(Kind.FUNCTION, name, work, parts, place_plainly(Kind.FUNCTION, given))
