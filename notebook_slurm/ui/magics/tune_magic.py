"""`%slurm_tune` runs a Ray Tune sweep in a job."""

from collections.abc import Mapping

from notebook_slurm.client import api
from notebook_slurm.client.run import Run
from notebook_slurm.client.submit import fit, sweep
from notebook_slurm.errors import UsageError
from notebook_slurm.ui import widgets
from notebook_slurm.ui.magics import arguments
from notebook_slurm.ui.magics.parse_line import Line

_USAGE = "%slurm_tune trainable space [data] [trainer] [--options]"
_SWEEP_OPTIONS = (
    "samples",
    "metric",
    "mode",
    "scheduler",
    "search",
    "trial_cpus",
    "trial_gpus",
    "max_concurrent",
    "stop",
)
_BUILT_IN_NAMES = ("asha", "pbt", "optuna")


def _object_or_name(line: Line, option: str, typed: object) -> object:
    """Return the notebook's object that --scheduler, --search or --stop names, or else the name as it was typed."""
    if not isinstance(typed, str):
        return typed
    # An unknown word is passed on too, so that the sweep can list the names that it takes.
    is_name = typed.lower() in _BUILT_IN_NAMES or (typed.isidentifier() and option != "stop")
    if is_name and typed not in line.namespace:
        return typed
    found = line.evaluate(typed)
    # After `import optuna`, the word still means the searcher and not the module.
    return typed if getattr(found, "__name__", None) == typed else found


def run(line: Line) -> Run | None:
    if line.answered_help():
        return None
    sweep.require_ray()
    words, options, wait = line.parse(own=_SWEEP_OPTIONS)
    for name in options.keys() & {"scheduler", "search", "stop"}:
        options[name] = _object_or_name(line, name, options[name])
    if not (named := arguments.evaluate(line, words)):
        raise UsageError(f"Name what to tune: {_USAGE}")
    (_, trainable), *rest = named
    form = sweep.form_of(trainable)
    space = next((value for _, value in rest if isinstance(value, Mapping)), None)
    rest = [(name, value) for name, value in rest if value is not space]
    if form == "module":
        data, trainer, taken = arguments.data_and_trainer(line, rest, fit.has_own_data(trainable))
        options |= {"data": tuple(data), "trainer": trainer}
        if taken:
            print(taken)
    elif rest:
        raise UsageError(f"{rest[0][0]} is not a search space, and only a LightningModule class takes data: {_USAGE}")
    submitted = api.tune(trainable, space, **options)
    return widgets.present(submitted, wait) if submitted else None
