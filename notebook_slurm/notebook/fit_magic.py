"""`%slurm_fit`."""

from notebook_slurm.client import fitting
from notebook_slurm.client.run import Run
from notebook_slurm.errors import UsageError
from notebook_slurm.notebook import arguments, panel
from notebook_slurm.notebook.words import Line
from notebook_slurm.private.torch import uncompiled
from notebook_slurm.shipping import recipe

_USAGE = "%slurm_fit model [data] [trainer] [--options]"


def run(line: Line) -> Run | None:
    if line.answered_help():
        return None
    words, options, wait = line.parse()
    named = arguments.evaluate(line, words)
    models = [value for _, value in named if recipe.family_of(uncompiled(value), "LightningModule")]
    if not named or len(models) > 1:
        raise UsageError(f"Name the model, and only one: {_USAGE}")
    model = models[0] if models else named[0][1]
    fitting.family(uncompiled(model))
    others = [(name, value) for name, value in named if value is not model]
    data, trainer, taken = arguments.data_and_trainer(line, others, fitting.has_own_data(type(uncompiled(model))))
    submitted = fitting.fit(model, *data, trainer=trainer, **options)
    if taken:
        print(taken)
    return panel.present(submitted, wait) if submitted else None
