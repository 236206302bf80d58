"""The time that being interruptible adds to a step on a GPU, beside plain Lightning. It needs no Slurm.

python -m benchmarks.gpu_step
"""

import contextlib
import os
import tempfile
import time

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import notebook_slurm as ns
from benchmarks.common import report
from tests.training import QUIET

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WARM_UP, STEPS = 50, 500


class Timed(L.LightningModule):
    """Keeps the mean time of its steps, in milliseconds, among its weights."""

    def __init__(self):
        super().__init__()
        width = 2048 if DEVICE == "cuda" else 128
        self.layers = nn.Sequential(nn.Linear(32, width), *(nn.Linear(width, width) for _ in range(4)))
        self.register_buffer("milliseconds", torch.zeros(()))

    def now(self):
        getattr(torch, DEVICE).synchronize()
        return time.perf_counter()

    def training_step(self, batch):
        if self.global_step == WARM_UP:
            self.began = self.now()
        loss = self.layers(batch[0]).pow(2).mean()
        self.log("loss", loss)
        return loss

    def on_train_end(self):
        self.milliseconds.fill_((self.now() - self.began) * 1000 / STEPS)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)


def main():
    loader = DataLoader(TensorDataset(torch.randn(50_000, 32)), batch_size=256, shuffle=True)
    arguments = QUIET | {"max_steps": WARM_UP + STEPS, "accelerator": DEVICE, "devices": 1}
    ours, theirs = [], []
    for _ in range(3):
        ours.append(float(ns.fit(Timed(), loader, trainer=arguments, local=True).result().milliseconds))
        L.Trainer(**arguments).fit(plain := Timed(), loader)
        theirs.append(float(plain.milliseconds))
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else "the CPU, since there is no GPU"
    report(f"a step on {name}", ours, theirs, "ms", "ratio at most 1.02")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["XDG_STATE_HOME"] = folder
        main()
