"""`nbslurm demo`: a small classifier learns three interleaved spirals, and is requeued half-way."""

import time

import lightning as L
import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from notebook_slurm.client.api import fit
from notebook_slurm.client.run import Run
from notebook_slurm.config.options import Options
from notebook_slurm.lifecycle import states
from notebook_slurm.lifecycle.states import State

Batch = tuple[torch.Tensor, torch.Tensor]


def spirals(count: int) -> Batch:
    """Return random points on three spirals, and the number of the spiral that each is on."""
    arm, radius = torch.randint(3, (count,)), torch.rand(count)
    angle = arm * 2 * torch.pi / 3 + radius * 9 + torch.randn(count) * 0.3
    return torch.stack([angle.cos(), angle.sin()], dim=1) * radius[:, None] * 3, arm


def _classifier() -> L.LightningModule:
    # Defined in a function, so that it travels by value as a class from a cell does.
    class Spirals(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = nn.Sequential(
                nn.Linear(2, 128),
                nn.GELU(),
                nn.Dropout(0.05),
                nn.Linear(128, 128),
                nn.GELU(),
                nn.Linear(128, 3),
            )

        def forward(self, points: torch.Tensor) -> torch.Tensor:
            logits: torch.Tensor = self.net(points)
            return logits

        def training_step(self, batch: Batch) -> torch.Tensor:
            loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
            self.log("train_loss", loss)
            return loss

        def validation_step(self, batch: Batch) -> None:
            self.log("val_accuracy", (self(batch[0]).argmax(dim=1) == batch[1]).float().mean())

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters(), lr=1e-3)

    return Spirals()


def _watch(run: Run, console: Console) -> None:
    """Show the run's progress until it ends, and requeue it once on the way."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
    )
    lines_printed, requeued, tenths_printed = 0, False, 0
    with Progress(*columns, console=console) as progress:
        bar = progress.add_task("pending", total=1, detail="")
        while True:
            state, summary = run.state, run.summary()
            progress.update(
                bar,
                description=state,
                completed=summary.fraction or 0,
                detail=summary.progress or summary.reason,
            )
            for line in run.history[lines_printed:]:
                console.print(line)
                lines_printed += 1
            if not console.is_terminal and int((summary.fraction or 0) * 10) > tenths_printed:
                tenths_printed = int((summary.fraction or 0) * 10)
                console.print(summary.progress)
            if state not in states.LIVE:
                return
            if not requeued and state == State.RUNNING and (summary.fraction or 0) > 0.35:
                requeued = True
                run.requeue()
            time.sleep(0.1)


def main(options: Options) -> None:
    console = Console(markup=False, highlight=False)
    torch.manual_seed(0)
    torch.set_num_threads(1)  # more would only get in the way of so small a model
    model, (points, arms) = _classifier(), spirals(2000)
    train = DataLoader(TensorDataset(*spirals(6400)), batch_size=32, shuffle=True)
    validation = DataLoader(TensorDataset(points, arms), batch_size=500)

    def accuracy() -> float:
        return float((model(points).argmax(dim=1) == arms).float().mean())

    before = accuracy()
    trainer = {"max_epochs": 15, "logger": False, "enable_checkpointing": False}
    if not (run := fit(model, train, validation, trainer=trainer, **{"name": "demo", "time": "10m", **options})):
        return
    console.print(f"{run.id} · {run.summary().where}")
    _watch(run, console)
    run.result().eval()
    console.print(f"Accuracy went from {before:.0%} to {accuracy():.0%}. See also: nbslurm show {run.id}")
