"""Checks that a resume is exact: a tiny model is trained twice, and one of the two runs is requeued."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from notebook_slurm.client import api
from notebook_slurm.client.doctor import findings
from notebook_slurm.client.doctor.findings import QUEUE_SECONDS, Finding, Result, describe_state, wait_for
from notebook_slurm.client.run import Run
from notebook_slurm.config.layout import plan
from notebook_slurm.config.options import Options
from notebook_slurm.errors import NotebookSlurmError, SlurmError
from notebook_slurm.lifecycle.kinds import Kind
from notebook_slurm.lifecycle.states import State

_STEPS = 200
_STEPS_BEFORE_REQUEUE = 5


class TinyModel(L.LightningModule):
    """A model whose dropout and shuffled data make its weights depend on every random stream."""

    def __init__(self, waits_for_requeue: bool) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(0.2), nn.Linear(32, 1))
        self.waits_for_requeue = waits_for_requeue

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        is_first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        if self.waits_for_requeue and is_first_attempt and self.global_step >= _STEPS_BEFORE_REQUEUE:
            time.sleep(0.4)
        return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def _submit(call: Options, has_gpus: bool, waits_for_requeue: bool) -> Run:
    torch.manual_seed(0)
    model, points = TinyModel(waits_for_requeue), torch.randn(512, 8)
    loader = DataLoader(TensorDataset(points, points.sum(dim=1, keepdim=True)), batch_size=8, shuffle=True)
    trainer = {"accelerator": "gpu" if has_gpus else "cpu", "max_steps": _STEPS, "max_epochs": -1}
    trainer |= {"logger": False, "enable_checkpointing": False}
    return api.fit(model, loader, trainer=trainer, **findings.options_for_job(call, "doctor-fit"))


def _compare(requeued: Run, left_alone: Run) -> Finding:
    submission = requeued.tracker.history.submission
    count = submission.tasks
    unit = "GPU" if submission.gpus else "CPU task"
    where = f"{count} {unit}s" if count > 1 else f"{count} {unit}"
    how_it_resumed = next(
        (line for line in requeued.history if line.startswith("resumed")), "did not resume from a checkpoint"
    )
    first, second = requeued.result().state_dict(), left_alone.result().state_dict()
    difference = max(float((first[name] - second[name]).abs().max()) for name in first)
    subject = f"on {where}, a fit that {how_it_resumed}"
    if difference == 0 and any(attempt.resumes for attempt in requeued.tracker.history.attempts):
        return Finding(Result.OK, "training", f"{subject} has the weights of one left alone, bit for bit")
    nodes = ", ".join(each.nodes for run in (requeued, left_alone) for each in run.tracker.history.attempts)
    advice = f"If these nodes have different hardware ({nodes}), keep to one kind with --constraint."
    return Finding(Result.FAIL, "training", f"{subject} differs by {difference:.3g} from one left alone. {advice}")


def _completes(run: Run) -> bool:
    wait_for(run, lambda: not run.tracker.is_live, QUEUE_SECONDS)
    return run.state == State.COMPLETED


def _did_not_finish(run: Run) -> Finding:
    return Finding(Result.FAIL, "training", f"{run.id} did not finish; {describe_state(run)}.")


def _train_twice(call: Options, has_gpus: bool, runs: list[Run]) -> Finding:
    """Train and compare the two runs. They are added to `runs`, so that the caller can always end them."""
    runs.append(requeued := _submit(call, has_gpus, waits_for_requeue=True))
    with suppress(SlurmError):  # a debug QOS often allows one job at a time, so it is tried again below
        runs.append(_submit(call, has_gpus, waits_for_requeue=False))
    if wait_for(requeued, lambda: requeued.step >= _STEPS_BEFORE_REQUEUE, QUEUE_SECONDS) and requeued.tracker.is_live:
        requeued.requeue()
    if not _completes(requeued):
        return _did_not_finish(requeued)
    if len(runs) == 1:
        findings.await_end_of_job(requeued)
        runs.append(_submit(call, has_gpus, waits_for_requeue=False))
    left_alone = runs[1]
    if not _completes(left_alone):
        return _did_not_finish(left_alone)
    return _compare(requeued, left_alone)


def examine(call: Options, options: Options) -> Iterator[Finding]:
    runs: list[Run] = []
    try:
        finding = _train_twice(call, bool(plan(options, Kind.FIT).gpus), runs)
    except NotebookSlurmError as error:
        finding = Finding(Result.FAIL, "training", str(error))
    finally:
        for run in runs:
            run.cancel()
    yield finding
    for run in runs:
        if finding.result is Result.OK:
            findings.remove(run)
        else:
            yield findings.where_to_look(run)
