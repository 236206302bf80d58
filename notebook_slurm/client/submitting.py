"""Turns work into a run folder and a job, or into an error and nothing else."""

import functools
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from notebook_slurm.client import checking
from notebook_slurm.client.finding import open_run
from notebook_slurm.client.run import Run
from notebook_slurm.client.watcher import watcher
from notebook_slurm.cluster import environment, jobs, settings
from notebook_slurm.cluster import options as option_rules
from notebook_slurm.cluster.options import Options
from notebook_slurm.errors import UsageError
from notebook_slurm.shipping import ambient, blame, payload, redefined, sizes, snapshot, usage, versions
from notebook_slurm.shipping.buffers import Buffers
from notebook_slurm.store import index
from notebook_slurm.store.folder import RunFolder, Spec

# One at a time: each takes the random streams in turn, and may remove data files if it fails.
_submitting = threading.Lock()
_LOOP = "job.steps("  # seen in the source, it enables the controls during start-up too
_FOR_FITS = ("max_epochs", "max_steps", "ckpt_path")


def _plan(kind: str, default_name: str, options: Options) -> tuple[RunFolder, Spec, Options] | None:
    """None after a dry run. Raises for anything that can be known before a file is written."""
    options = jobs.placed(options)
    folder = RunFolder.propose(settings.root(options), options.get("name", default_name))
    spec = Spec(options.get("name", default_name), kind, os.getcwd(), sys.executable)
    if not os.path.isdir(options.get("chdir", ".")):
        raise UsageError(f"chdir is {options['chdir']}, which is not a folder.")
    job_script = jobs.script(folder, spec, options, 1)
    if options.get("dry_run"):
        print(job_script)
        return None
    spec.environment, spec.withheld = environment.recordable(environment.inherited(options["local"]))
    spec.import_paths = snapshot.import_paths()
    return folder, spec, options


def _remove_data(folder: RunFolder, written: list[Path]) -> None:
    """Unless another process has come to use it; `nbslurm clean` takes what is left."""
    with suppress(OSError), usage.removing() as may_remove:
        used = usage.names_in(usage.folders_in(folder.path.parent))
        for path in written:
            if may_remove and path.name not in used:
                path.unlink()


@contextmanager
def _building(folder: RunFolder) -> Iterator[Buffers]:
    data = Buffers(folder.data)
    new_folders = [path for path in (folder.data, *folder.path.parents) if not path.exists()]
    try:
        with usage.adding():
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


def _queue(folder: RunFolder, spec: Spec, options: Options) -> Run:
    folder.write_spec(spec)
    if options.get("check"):
        checking.require_pass(folder, spec, options)
    index.remember(folder.path.parent)
    jobs.submit(folder, spec, options, 1, folder.add_request)
    run = open_run(folder)
    watcher.watch(run.tracker)
    return run


def ship(kind: str, name: str, work: dict[str, Any], parts: Mapping[str, object], options: Options) -> Run | None:
    """Submit pickled work. `parts` are its pieces under the names that an error should call them."""
    if (planned := _plan(kind, name, options)) is None:
        return None
    folder, spec, options = planned
    same_cpus = options["local"] and not options.keys() & {"ntasks", "ntasks_per_node", "cpus_per_task"}
    with _submitting, _building(folder) as data, ambient.taken(same_cpus) as taken:
        try:
            packed = payload.dump({**work, "ambient": taken}, folder, data)
        except OSError:
            raise
        except Exception as error:
            culprit = blame.culprit({**parts, "signal handlers": taken.handlers}) or name
            raise UsageError(
                f"{culprit} cannot be sent to the job: {error}. Create it in the job, inside setup() or the function."
            ) from None
        for notice in redefined.notices(packed.definitions, packed.named):
            print(notice)
        if (total := folder.payload.stat().st_size + sum(data.sizes.values())) >= sizes.WORTH_SAYING:
            print(sizes.describe(parts, total))
        spec.origins, spec.versions = snapshot.take(folder.code, packed.cells.text), versions.of(packed.modules)
        spec.saves = kind in ("fit", "tune") or _LOOP in packed.cells.text
        run = _queue(folder, spec, options)
    run.outputs.originals = packed.definitions
    return run


def _resolve(given: Mapping[str, object]) -> Options:
    call = option_rules.parse(given)
    for name in call.keys() & _FOR_FITS:
        raise UsageError(f"{name} is an option of a Lightning fit only.")
    return settings.resolve(call)


def submit(function: Callable[..., Any], /, *args: Any, **options: Any) -> Run:
    """Call `function(*args)` in a job. Keyword arguments are options; give the function's with functools.partial.

    With `dry_run` it prints the job script and returns None.
    """
    if not callable(function):
        raise UsageError(
            f"submit takes a function, not {type(function).__name__}: ns.submit(f, x), not ns.submit(f(x))."
        )
    inner = function.func if isinstance(function, functools.partial) else function
    name = getattr(inner, "__name__", type(inner).__name__).strip("<>")
    parts = {name: function} | {f"argument {place}": value for place, value in enumerate(args, 1)}
    return ship("function", name, {"function": function, "args": args}, parts, _resolve(options))  # type: ignore[return-value]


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
    if (planned := _plan("script", file.stem, _resolve(options))) is None:
        return None  # type: ignore[return-value]
    folder, spec, resolved = planned
    spec.argv = [str(file), *map(str, argv)]
    spec.import_paths = []
    with _submitting, _building(folder):
        folder.script.write_bytes(source)
        text = source.decode(errors="replace")
        spec.origins, spec.saves = snapshot.take(folder.code, text, file.resolve().parent), _LOOP in text
        return _queue(folder, spec, resolved)
