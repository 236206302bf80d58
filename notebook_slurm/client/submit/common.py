"""Turns work into a run folder and a job, or into an error and nothing else."""

import functools
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from notebook_slurm.backends import job_script, jobs
from notebook_slurm.backends.choosing import placed
from notebook_slurm.client.finding import attach, open_run
from notebook_slurm.client.run import Run
from notebook_slurm.client.submit import current_cell, session_choice
from notebook_slurm.client.submit.checks import gpu_requests, local_check
from notebook_slurm.client.watching.watcher import watcher
from notebook_slurm.config import environment, settings
from notebook_slurm.config import options as option_rules
from notebook_slurm.config.options import Options
from notebook_slurm.errors import UsageError
from notebook_slurm.payload import code_copy, kernel_state, versions
from notebook_slurm.payload import packing as payload
from notebook_slurm.payload.data import files_in_use
from notebook_slurm.payload.data.files import DataFiles
from notebook_slurm.payload.inspection import redefined, sizes, unpicklable
from notebook_slurm.payload.packing import Definition
from notebook_slurm.store import index
from notebook_slurm.store.folder import RunFolder, Spec, share

if TYPE_CHECKING:
    from notebook_slurm.client.submit.fork import Fork

# One at a time: each takes the random streams in turn, and may remove data files if it fails.
_submitting = threading.Lock()
_LOOP = "job.steps("  # seen in the source, it enables the controls during start-up too
_FOR_FITS = ("max_epochs", "max_steps", "ckpt_path")


def plan(kind: str, default_name: str, options: Options) -> tuple[RunFolder, Spec, Options]:
    """Raises for anything that can be known before a file is written."""
    options = placed(options)
    folder = RunFolder.propose(settings.root(options), options.get("name", default_name))
    spec = Spec(options.get("name", default_name), kind, os.getcwd(), sys.executable)
    if not os.path.isdir(options.get("chdir", ".")):
        raise UsageError(f"chdir is {options['chdir']}, which is not a folder.")
    if "after" in options:
        options["after"] = [str(_awaited(each).path) for each in options["after"]]
    spec.environment, spec.withheld = environment.recordable(environment.inherited(options["local"]))
    job_script.text(folder, spec, options, 1)
    spec.import_paths = code_copy.import_paths()
    spec.cell = current_cell.current
    return folder, spec, options


def _awaited(key: Any) -> Run:
    if not isinstance(key, Run | str | int | Path):
        raise UsageError(f"after takes runs or their ids, not {key!r:.60}.")
    (run := attach(key)).tracker.folder.require_own()
    if run.state == "cancelled" or run.tracker.history.spec.kind == "session":
        raise UsageError(
            f"Cannot run after {run.id}: it is {'cancelled' if run.state == 'cancelled' else 'a session'}."
        )
    return run


def is_dry(folder: RunFolder, spec: Spec, options: Options) -> bool:
    if options.get("dry_run"):
        print(job_script.text(folder, spec, options, 1))
    return bool(options.get("dry_run"))


def _remove_data(folder: RunFolder, written: list[Path]) -> None:
    """Unless another process has come to use it; `nbslurm clean` takes what is left."""
    with suppress(OSError), files_in_use.removing([folder.path.parent]) as may_remove:
        used = files_in_use.names_in(files_in_use.folders_in(folder.path.parent))
        for path in written:
            if may_remove and path.name not in used:
                path.unlink()


@contextmanager
def building(folder: RunFolder) -> Iterator[DataFiles]:
    data = DataFiles(folder.data)
    new_folders = [path for path in (folder.data, *folder.path.parents) if not path.exists()]
    with _submitting:
        try:
            with files_in_use.adding(folder.path.parent):
                folder.create()
                yield data
        except BaseException as error:
            shutil.rmtree(folder.path, ignore_errors=True)
            if data.written:
                _remove_data(folder, data.written)
            for path in new_folders:
                with suppress(OSError):
                    path.rmdir()
            if isinstance(error, OSError):
                raise jobs.cannot_write(folder, error) from None
            raise


def finish(folder: RunFolder, spec: Spec, options: Options) -> None:
    folder.write_spec(spec)
    if options.get("check"):
        local_check.require_pass(folder, spec, options)
    index.remember(folder.path.parent, settings.default_root())


def watched(folder: RunFolder) -> Run:
    run = open_run(folder)
    watcher.watch(run.tracker)
    return run


def queue(folder: RunFolder, spec: Spec, options: Options) -> Run:
    session = options.pop(session_choice.IN_SESSION, None)
    finish(folder, spec, options)
    if not (session and session_choice.hand_in(session, folder, spec, options, 1)):
        jobs.submit(folder, spec, options, 1, folder.add_request)
    return watched(folder)


@contextmanager
def packing(
    folder: RunFolder,
    spec: Spec,
    options: Options,
    work: dict[str, Any],
    parts: Mapping[str, object],
    fork: "Fork | None" = None,
) -> Iterator[list[Definition]]:
    """Fills a new folder, and removes it unless the block succeeds. `parts` are the work's pieces, by their names."""
    same_cpus = options["local"] and not options.keys() & {"ntasks", "ntasks_per_node", "cpus_per_task"}
    with building(folder) as data, kernel_state.taken(same_cpus) as taken:
        try:
            packed = payload.dump({"ambient": taken, **work}, folder, data)
        except OSError:
            raise
        except Exception as error:
            culprit = unpicklable.culprit({**parts, "signal handlers": taken.handlers}) or spec.name
            raise UsageError(
                f"{culprit} cannot be sent to the job: {error}. Create it in the job, inside setup() or the function."
            ) from None
        notebooks = [each for each in packed.definitions if not fork or each not in fork.definitions]
        for notice in redefined.notices(notebooks, packed.named):
            print(notice)
        gpu_requests.name_cpu_variables(parts, options, spec.kind)
        size = folder.payload.stat().st_size
        if size + sum(data.sizes[path.name] for path in data.written) >= sizes.WORTH_SAYING:
            print(sizes.describe(parts, size + sum(data.sizes.values())))
        spec.origins, spec.versions = code_copy.take(folder.code, packed.cells.text), versions.of(packed.modules)
        spec.saves |= spec.kind in ("fit", "tune") or _LOOP in packed.cells.text
        if fork:
            share(fork.checkpoint, folder.start)
            spec.parent = fork.parent
        yield packed.definitions


def ship(
    kind: str,
    name: str,
    work: dict[str, Any],
    parts: Mapping[str, object],
    options: Options,
    fork: "Fork | None" = None,
) -> Run | None:
    folder, spec, options = plan(kind, name, options)
    if is_dry(folder, spec, options):
        return None
    spec.saves = work.get("saves", False)
    with packing(folder, spec, options, work, parts, fork) as definitions:
        run = queue(folder, spec, options)
    run.outputs.originals = definitions
    return run


def parse_call(given: Mapping[str, object]) -> Options:
    """For any work but a fit."""
    call = option_rules.parse(given)
    for name in call.keys() & _FOR_FITS:
        raise UsageError(f"{name} is an option of a Lightning fit only.")
    return call


def _resolve(kind: str, given: Mapping[str, object]) -> Options:
    call = parse_call(given)
    return session_choice.place(kind, call, lambda: settings.resolve(call))


def name_of(function: Any, caller: str) -> str:
    if not callable(function):
        raise UsageError(
            f"{caller} takes a function, not {type(function).__name__}: ns.{caller}(f, x), not ns.{caller}(f(x))."
        )
    inner = function.func if isinstance(function, functools.partial) else function
    return getattr(inner, "__name__", type(inner).__name__).strip("<>")


def submit(function: Callable[..., Any], /, *args: Any, **options: Any) -> Run:
    """Call `function(*args)` in a job. Keyword arguments are options; give the function's with functools.partial.

    With `dry_run` it prints the job script and returns None.
    """
    name = name_of(function, "submit")
    parts = {name: function} | {f"argument {place}": value for place, value in enumerate(args, 1)}
    return ship("function", name, {"function": function, "args": args}, parts, _resolve("function", options))  # type: ignore[return-value]


def script(path: str | os.PathLike[str], /, *argv: object, **options: Any) -> Run:
    """Run a Python file on every rank, with the environment that torchrun would give it."""
    file = Path(path).expanduser()
    try:
        source = file.read_bytes()
        compile(source, file, "exec", dont_inherit=True)
    except OSError as error:
        raise UsageError(f"Cannot read the script {file}: {error.strerror}.") from None
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{file} is not a Python script that can run: {error}.") from None
    text = source.decode(errors="replace")
    folder, spec, resolved = plan(
        "script", file.stem, gpu_requests.with_a_task_per_gpu(text, _resolve("script", options))
    )
    if is_dry(folder, spec, resolved):
        return None  # type: ignore[return-value]
    spec.argv = [str(file), *map(str, argv)]
    spec.import_paths = []
    with building(folder):
        folder.script.write_bytes(source)
        spec.origins, spec.saves = code_copy.take(folder.code, text, file.resolve().parent), _LOOP in text
        return queue(folder, spec, resolved)
