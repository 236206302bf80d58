"""The functions that users call as `ns.fit`, `ns.submit` and so on. client/submit does their work."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, cast

from notebook_slurm.client.run import Run
from notebook_slurm.client.session import Session
from notebook_slurm.client.submit import common
from notebook_slurm.client.sweep import Sweep
from notebook_slurm.client.watching import trackers
from notebook_slurm.client.watching.tracker import Tracker
from notebook_slurm.config import options as option_rules
from notebook_slurm.lifecycle.kinds import Kind

_HANDLE_TYPES: dict[Kind, type[Run]] = {Kind.SWEEP: Sweep, Kind.SESSION: Session}


def handle_of(tracker: Tracker) -> Run:
    """Return the Run, Sweep or Session for a run. A process has one for each."""
    return _HANDLE_TYPES.get(tracker.history.spec.kind, Run).of(tracker)


def _handle_unless_dry_run(tracker: Tracker | None) -> Any:
    return tracker and handle_of(tracker)


def attach(key: str | int | Path | Run) -> Run:
    """Return a run that was submitted earlier, from this kernel or any other.

    `key` is the run's id, its name, its Slurm job id, or the path of its folder. Of several runs with one name, you
    get the newest.

        run = ns.attach("net-3f2a")
    """
    if isinstance(key, Run):
        trackers.bring_up_to_date([key.tracker])
        return key
    return handle_of(trackers.find(key))


def runs() -> list[Run]:
    """Return all your runs, in every root that you have submitted to, oldest first."""
    found = trackers.of_all_runs()
    trackers.bring_up_to_date(found)
    return [handle_of(tracker) for tracker in found]


def fit(model: Any, /, *data: Any, trainer: Any = None, **options: Any) -> Run:
    """Train a LightningModule in a job, as `trainer.fit(model, *data)` would here, and return the run at once.

    `data` is a DataModule, or the training and the validation loader. `trainer` is a Trainer or a dict of its
    arguments. The options are sbatch's, with underscores, and this package's own, such as `name` and `after`. With
    `dry_run=True` this prints the job script and returns None.

        run = ns.fit(model, train_loader, val_loader, max_epochs=10, gpus=4, time="8h")
        model = run.result()
    """
    from notebook_slurm.client.submit.fit import submit_fit

    return cast(Run, _handle_unless_dry_run(submit_fit(model, data, trainer, option_rules.parse(options))))


def submit(function: Callable[..., Any], /, *args: Any, **options: Any) -> Run:
    """Call `function(*args)` in a job, and return the run at once. `run.result()` gives the function's value.

    Keyword arguments are options for the job, so give the function its own with `functools.partial`. With
    `dry_run=True` this prints the job script and returns None.

        run = ns.submit(evaluate, model, gpus=1, time="30m")
    """
    return cast(Run, _handle_unless_dry_run(common.submit_function(function, args, options)))


def map(
    function: Callable[..., Any], /, *iterables: Iterable[Any], max_concurrent: int | None = None, **options: Any
) -> list[Run]:
    """Call the function with each item in a job of its own, as a job array, and return the runs in order.

    With several iterables the function gets one item of each, as with Python's `map`. At most `max_concurrent` runs go
    at a time. The options apply to each item's job. With `dry_run=True` this prints the job script and returns [].

        runs = ns.map(train, [0.1, 0.01, 0.001], gpus=1)
        scores = [run.result() for run in runs]
    """
    from notebook_slurm.client.submit.map import submit_map

    return [handle_of(tracker) for tracker in submit_map(function, iterables, max_concurrent, options)]


def script(path: str | os.PathLike[str], /, *argv: object, **options: Any) -> Run:
    """Run a Python file on every rank of a job, with the environment that torchrun would give it.

    `argv` are the script's own arguments, and keyword arguments are options for the job. The run is returned at once.

        run = ns.script("train.py", "--lr", 0.01, nodes=2, gpus_per_node=4)
    """
    from notebook_slurm.client.submit.script import submit_script

    return cast(Run, _handle_unless_dry_run(submit_script(Path(path).expanduser(), argv, options)))


def cell(
    source: str, /, namespace: dict[str, Any] | None = None, *, out: str | Iterable[str] = (), **options: Any
) -> Run:
    """Run Python source in a job, as `%%slurm` does, with the variables that it reads from `namespace`.

    The namespace is the notebook's unless you give one. `run.result()` returns the value of the last expression, and
    puts the variables that `out` names into the namespace.

        ns.cell("scores = evaluate(model)", out="scores", gpus=1).result()
    """
    from notebook_slurm.client.submit.cell import submit_source

    return cast(Run, _handle_unless_dry_run(submit_source(source, namespace, out, options)))


def session(**options: Any) -> Session:
    """Hold an allocation with the libraries imported, in which this notebook's later runs start without queueing.

    Each run starts in a fresh process. If the notebook has a session with these options already, that one is returned.
    `session.stop()`, or leaving a `with` block, frees the nodes.

        with ns.session(gpus=1, time="2h"):
            ns.fit(model, loader).result()
    """
    from notebook_slurm.client.submit.session import submit_session

    return cast(Session, _handle_unless_dry_run(submit_session(options)))


def tune(
    trainable: Any,
    /,
    space: Mapping[str, Any] | None = None,
    *,
    samples: int = 1,
    metric: str | None = None,
    mode: str | None = None,
    scheduler: Any = None,
    search: Any = None,
    trial_cpus: float | None = None,
    trial_gpus: float | None = None,
    max_concurrent: int | None = None,
    stop: Any = None,
    data: Any = None,
    trainer: Any = None,
    **options: Any,
) -> Sweep:
    """Run Ray Tune in a job, on a Ray cluster of its own, and return the sweep at once.

    `trainable` is a function of a config, a Trainable class, a Ray Train trainer, or a LightningModule class whose
    constructor gets the config. That last also takes `data` (a DataModule, a loader, or a tuple of the training and
    validation loaders) and `trainer`. `scheduler` and `search` are Ray's objects, or names: "asha" or "pbt" for
    the scheduler, and "optuna" for the search.

    `samples` configs are drawn from `space`. The best trial has the lowest or highest `metric`, as `mode` is "min" or
    "max". Each trial gets `trial_cpus` and `trial_gpus`, which may be fractions, and at most `max_concurrent` run at a
    time. `stop` ends trials as it does in Ray Tune. Other keyword arguments are options for the job as a whole.

        space = {"lr": tune.loguniform(1e-4, 1e-1)}
        sweep = ns.tune(Net, space, data=loaders, samples=32, metric="val_loss", mode="min")
        sweep.wait().best_config
    """
    from notebook_slurm.client.submit.sweep import Search, submit_sweep

    how = Search(samples, metric, mode, scheduler, search, trial_cpus, trial_gpus, max_concurrent, stop)
    return cast(Sweep, _handle_unless_dry_run(submit_sweep(trainable, space, how, data, trainer, options)))
