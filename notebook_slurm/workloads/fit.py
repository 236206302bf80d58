"""Builds the Trainer from its arguments, fits, and saves the result."""

import importlib
from pathlib import Path
from typing import Any

from notebook_slurm.config.options import Options
from notebook_slurm.frameworks.lightning import arguments, fork_start, managed
from notebook_slurm.frameworks.lightning.private import Internals
from notebook_slurm.frameworks.lightning.reporting import Reporter
from notebook_slurm.frameworks.lightning.saving import rank_states
from notebook_slurm.lifecycle.events import LayersSaved, ResultSaved
from notebook_slurm.lifecycle.messages import AfterSave
from notebook_slurm.payload import results
from notebook_slurm.payload.packing import Definition
from notebook_slurm.runtime.worker.link import Interrupted, Link
from notebook_slurm.runtime.worker.unpack import unpack
from notebook_slurm.store.files.patience import SERVER_FAULTS, patiently
from notebook_slurm.store.folder import RunFolder


def _send_back_new_layers(link: Link, model: Any, shipped: set[str], definitions: list[Definition]) -> None:
    """`setup()` may make layers that the notebook's model lacks, and could not make without a Trainer."""
    new = {
        name: module
        for name, module in model.named_modules()
        if name not in shipped and name.rpartition(".")[0] in shipped
    }
    if new and not link.history.has_saved_layers:
        try:
            patiently(lambda: results.dump(new, link.folder.layers, definitions), only=SERVER_FAULTS)
        except Exception as error:  # training matters more, and loading then names the layers that are missing
            link.note(f"the layers that setup() made cannot be sent back to the notebook: {error}")
        else:
            link.record(LayersSaved())


def run(link: Link) -> None:
    loaded = unpack(link.folder)
    work = loaded.work
    family = work["family"]
    lightning = importlib.import_module(family)
    trainer = work["trainer_class"](**arguments.for_job(link, work["trainer"], lightning))
    internals = Internals(trainer, family)
    reporter = Reporter(link, internals)
    if link.rank == 0 and internals.saves_one_plain_file():
        shipped = set(dict(work["model"].named_modules()))
        internals.after_train_start(lambda: _send_back_new_layers(link, work["model"], shipped, loaded.definitions))
    model = work.get("compiled", work["model"])
    start = link.options.get("ckpt_path")
    if "fork" in work:
        internals.before_fit_start(lambda: fork_start.record_rate(work["model"], work["fork"]["lr"]))
    if "fork" in work and not link.resumes:
        start = link.folder.start
        fork_start.ForkStart(internals, work["fork"], link.note if link.rank == 0 else lambda _: None)
        if patiently(
            lambda: fork_start.can_continue_exactly(start, work["model"], rank_states.KEY), only=SERVER_FAULTS
        ):
            link.resumes_from = start
    saver = managed.fit(link, internals, reporter, model, **work["data"], ckpt_path=start)
    if saver.after_save is not AfterSave.EXIT:
        reporter.announce_best()
        name = saver.save_result()
        link.flush()
        if link.rank == 0:
            link.record(ResultSaved(name))
    saver.close_loggers()
    if saver.after_save is AfterSave.EXIT:
        raise Interrupted


def check(folder: RunFolder, options: Options, scratch: Path) -> str:
    from notebook_slurm.frameworks.lightning import check as trial_fit

    return trial_fit.run(unpack(folder).work, options, scratch)
