"""`%slurm_tune`."""

from collections.abc import Mapping

from notebook_slurm.client.run import Run
from notebook_slurm.client.submit import fit, sweep
from notebook_slurm.errors import UsageError
from notebook_slurm.ui import widgets
from notebook_slurm.ui.magics import arguments
from notebook_slurm.ui.magics.parse_line import Line

_USAGE = "%slurm_tune trainable space [data] [trainer] [--options]"
_OWN = ("samples", "metric", "mode", "scheduler", "search", "trial_cpus", "trial_gpus", "max_concurrent", "stop")
_NAMED = ("asha", "pbt", "optuna")


def run(line: Line) -> Run | None:
    if line.answered_help():
        return None
    sweep.require_ray()
    words, options, wait = line.parse(own=_OWN)
    for name in options.keys() & {"scheduler", "search", "stop"}:
        typed = options[name]
        if isinstance(typed, str) and (typed.lower() not in _NAMED or typed in line.namespace):
            is_word = typed.isidentifier() and typed not in line.namespace
            found = typed if is_word and name != "stop" else line.evaluate(typed)
            options[name] = typed if getattr(found, "__name__", None) == typed else found  # `import optuna`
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
    submitted = sweep.tune(trainable, space, **options)
    return widgets.present(submitted, wait) if submitted else None
