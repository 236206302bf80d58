"""What training pays for being interruptible.

python -m benchmarks.overhead [steps] [stall]
"""

import os
import statistics
import sys
import time
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset

import notebook_slurm as ns
from benchmarks.common import by_hand, on_cluster, report
from tests.support.cluster import until
from tests.training import QUIET

STEP_SECONDS = 0.01


class Timed(L.LightningModule):
    """Waits out most of its step, as a process that feeds a GPU does, and writes down how long the steps took."""

    def __init__(self, ballast=0):
        super().__init__()
        self.layer = torch.nn.Linear(32, 1)
        self.ballast = torch.nn.Parameter(torch.rand(ballast), requires_grad=False)
        self.register_buffer("stamps", torch.zeros(5000, dtype=torch.float64), persistent=False)

    def training_step(self, batch):
        self.stamps[self.global_step] = time.perf_counter()
        time.sleep(STEP_SECONDS - 0.0015)
        loss = self.layer(batch[0]).pow(2).mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.layer.parameters(), lr=0.01)

    def on_train_end(self):
        if self.trainer.is_global_zero:
            torch.save(self.stamps[20 : self.global_step].diff() * 1000, "gaps.pt")


def loader(workers=0):
    return DataLoader(TensorDataset(torch.randn(20_000, 32)), batch_size=16, shuffle=True, num_workers=workers)


def gaps(cluster):
    until(lambda: not cluster.jobs(), timeout=300, every=1)
    found = torch.load("gaps.pt")
    os.remove("gaps.pt")
    return found


def steps(cluster):
    for name, nodes, workers, target in (("one process", 1, 0, 2), ("loader workers", 1, 2, 5), ("DDP", 2, 0, 5)):
        arguments = QUIET | {"max_steps": 600, "num_nodes": nodes, "devices": 1}
        ours, theirs = [], []
        for _ in range(4):
            ns.fit(Timed(), loader(workers), trainer=arguments)
            ours.append(float(gaps(cluster).mean()))
            by_hand(lambda: L.Trainer(**arguments).fit(Timed(), loader(workers)), nodes)  # noqa: B023
            theirs.append(float(gaps(cluster).mean()))
        report(f"a step, {name}", ours, theirs, "ms", f"ratio at most {1 + target / 100}")


class SavesAndSyncs(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step % 300 == 0:
            trainer.save_checkpoint(path := Path(f"{trainer.global_step}.ckpt"))
            with path.open("rb") as file:
                os.fsync(file.fileno())


def stall(cluster):
    def longest(found):
        return [float(gap - statistics.median(found.tolist())) / 1000 for gap in found.topk(5).values]

    arguments, ballast = QUIET | {"max_steps": 1700}, 100_000_000
    run = ns.fit(Timed(ballast), loader(), trainer=arguments, mem="4G")
    for step in range(200, 1500, 280):
        until(lambda step=step: run.step > step)
        run.checkpoint()
    ours = longest(gaps(cluster))
    by_hand(lambda: L.Trainer(**arguments, callbacks=SavesAndSyncs()).fit(Timed(ballast), loader()), mem_gb=4)
    report("stall for a 400 MB checkpoint", ours, longest(gaps(cluster)), target="ratio at most 1")


if __name__ == "__main__":
    with on_cluster() as cluster:
        for name in sys.argv[1:] or ["steps", "stall"]:
            globals()[name](cluster)
