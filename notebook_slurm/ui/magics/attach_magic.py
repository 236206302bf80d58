"""`%slurm_attach` finds an earlier run and shows its panel."""

from notebook_slurm.client import api
from notebook_slurm.client.run import Run
from notebook_slurm.errors import UsageError
from notebook_slurm.ui import widgets
from notebook_slurm.ui.magics.parse_line import Line


def run(line: Line) -> Run | None:
    if line.answered_help():
        return None
    words, options, wait = line.parse()
    if options or len(words) > 1:
        raise UsageError("Name one run and no options: %slurm_attach ID [--wait]")
    if not words:
        if not (runs := api.runs()):
            raise UsageError("You have no runs yet; %slurm_fit model starts one.")
        return widgets.present(runs[-1], wait)
    variable = line.namespace.get(words[0])
    key = variable if isinstance(variable, Run) else line.expand("", words[0])
    return widgets.present(api.attach(key if isinstance(key, Run) else str(key)), wait)
