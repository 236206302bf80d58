"""`%slurm_fit` trains a LightningModule in a job."""

from notebook_slurm.client import api
from notebook_slurm.client.run import Run
from notebook_slurm.client.submit import fit
from notebook_slurm.errors import UsageError
from notebook_slurm.payload import trainers
from notebook_slurm.private.torch import uncompiled
from notebook_slurm.ui import widgets
from notebook_slurm.ui.magics import arguments
from notebook_slurm.ui.magics.parse_line import Line

_USAGE = "%slurm_fit model [data] [trainer] [--options]"


def run(line: Line) -> Run | None:
    if line.answered_help():
        return None
    words, options, wait = line.parse()
    named = arguments.evaluate(line, words)
    models = [value for _, value in named if trainers.family_of(uncompiled(value), "LightningModule")]
    if not named or len(models) > 1:
        raise UsageError(f"Name the model, and only one: {_USAGE}")
    model = models[0] if models else named[0][1]
    fit.family(uncompiled(model))  # this raises if it is not a LightningModule
    others = [(name, value) for name, value in named if value is not model]
    data, trainer, taken = arguments.data_and_trainer(line, others, fit.has_own_data(type(uncompiled(model))))
    submitted = api.fit(model, *data, trainer=trainer, **options)
    if taken:
        print(taken)
    return widgets.present(submitted, wait) if submitted else None
