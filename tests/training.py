"""Models, data and interruptions for the tests. Everything here is random in as many ways as it can be.

This module must stay where it is, because the stored payloads of formats 1 and 2 (tests/formats/) name it.
"""

import os
import random
import signal
import time
from pathlib import Path

import lightning as L
import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

QUIET = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False, "enable_progress_bar": False}


class Noisy(Dataset):
    def __init__(self, size=96, noise=0.1):
        self.x = torch.randn(size, 8)
        self.y = (self.x.sum(dim=1) > 0).long()
        self.noise = noise
        self.rng = np.random.default_rng(1)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if not self.noise:
            return self.x[index], self.y[index]
        noise = torch.randn(8) + random.random() + np.random.rand() + self.rng.random()
        return self.x[index] + self.noise * noise, self.y[index]


class Stream(IterableDataset):
    """Of unknown length, through a shuffle buffer."""

    def __init__(self):
        self.items = Noisy()

    def __iter__(self):
        worker, buffer = get_worker_info(), []
        for index in range(worker.id if worker else 0, len(self.items), worker.num_workers if worker else 1):
            buffer.append(self.items[index])
            if len(buffer) > 10:
                yield buffer.pop(int(torch.randint(len(buffer), ())))
        yield from buffer


class Resumable(IterableDataset):
    """A stream that knows its own place."""

    def __init__(self):
        self.items, self._place = Noisy(), 0

    def __iter__(self):
        while self._place < len(self.items):
            self._place += 1
            yield self.items[self._place - 1]
        self._place = 0

    def state_dict(self):
        return {"place": self._place}

    def load_state_dict(self, state):
        self._place = state["place"]


class Net(L.LightningModule):
    def __init__(self, schedule="step", pause=0.0, width=16):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(
            nn.Linear(8, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, 2)
        )
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.losses, self.scale = [], 1.0

    def loss(self, batch):
        x, y = map(torch.cat, zip(*batch.values(), strict=True)) if isinstance(batch, dict) else batch
        logits = self.layers(x)
        loss = nn.functional.cross_entropy(logits, y) * self.scale
        self.accuracy(logits, y)
        self.log("train_loss", loss, on_step=True, on_epoch=True, batch_size=len(x), sync_dist=True)
        self.log("train_accuracy", self.accuracy, on_step=False, on_epoch=True)
        self.losses.append(loss.detach())
        time.sleep(self.hparams.pause)
        return loss

    def training_step(self, batch):
        return self.loss(batch)

    def on_train_epoch_end(self):
        self.scale = 1 + float(torch.stack(self.losses).mean()) / 10
        self.losses.clear()

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.cross_entropy(self.layers(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.02)
        schedulers = torch.optim.lr_scheduler
        if self.hparams.schedule == "plateau":
            plateau = schedulers.ReduceLROnPlateau(optimizer, patience=0, threshold=0.3, factor=0.5)
            return [optimizer], [{"scheduler": plateau, "monitor": "train_loss_epoch"}]
        return [optimizer], [{"scheduler": schedulers.StepLR(optimizer, 1, 0.99), "interval": self.hparams.schedule}]


class Manual(Net):
    """Accumulates over three batches by hand."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 3 == 2:
            self.optimizers().step()
            self.optimizers().zero_grad()
            self.lr_schedulers().step()


def loaders(kind=DataLoader, size=96, **arguments):
    return kind(Noisy(size), batch_size=8, shuffle=True, **arguments), DataLoader(Noisy(32), batch_size=8)


class Interrupt(L.Callback):
    """Signals one rank, or pauses the run, at each of these places, once, and waits until the ranks agree to save.

    A place is ("train" or "validation", epoch, batch).
    """

    def __init__(self, *places, rank=0, number=signal.SIGUSR2, pauses=False):
        self.places, self.rank, self.number, self.pauses = places, rank, number, pauses

    def _at(self, trainer, *place):
        from notebook_slurm.lifecycle.events import Request
        from notebook_slurm.lifecycle.states import Action
        from notebook_slurm.runtime.worker import link

        if link.current and place in self.places and trainer.global_rank == self.rank and not trainer.sanity_checking:
            marker = link.current.folder.path / "-".join(map(str, place))
            if not marker.exists():
                marker.touch()
                if self.pauses:
                    attempt = link.current.attempt.number
                    link.current.folder.add_request(Request(marker.name, attempt, Action.PAUSE))
                else:
                    os.kill(os.getpid(), self.number)
                while not link.current._gates._orders:
                    time.sleep(0.005)

    def on_train_batch_start(self, trainer, module, batch, index):
        self._at(trainer, "train", trainer.current_epoch, index)

    def on_validation_batch_start(self, trainer, module, batch, index):
        self._at(trainer, "validation", trainer.current_epoch, index)


class Shows(L.Callback):
    def on_train_end(self, *_):
        from IPython.display import Markdown, display

        display(Markdown("done"))


class Brake(L.Callback):
    """Slows every step for as long as a file exists, so that a test can act while the run is in progress."""

    def __init__(self, seconds=0.2):
        self.file, self.seconds = Path("brake").absolute(), seconds
        self.file.touch()

    def release(self):
        self.file.unlink()

    def on_train_batch_end(self, *_):
        give_up = time.monotonic() + self.seconds
        while self.file.exists() and time.monotonic() < give_up:
            time.sleep(0.01)


def seeded(build):
    torch.set_num_threads(1)
    torch.manual_seed(3)
    random.seed(3)
    np.random.seed(3)
    return build()


def plain_fit(build):
    """The weights that Lightning gives by itself. `build` returns the model, its loaders and Trainer arguments."""
    model, data, arguments = seeded(build)
    trainer = L.Trainer(**QUIET | {"accelerator": "cpu"} | arguments)
    trainer.fit(model, *data)
    return model.state_dict()


def submit_fit(build, *callbacks, **options):
    import notebook_slurm as ns

    model, data, arguments = seeded(build)
    arguments = QUIET | {"accelerator": "cpu"} | arguments
    arguments["callbacks"] = [*arguments.get("callbacks", []), *callbacks]
    return ns.fit(model, *data, trainer=arguments, **options)


def plain_ddp_fit(build, **options):
    """A run whose result is the weights that Lightning's own DDP gives."""
    import notebook_slurm as ns

    def fit():
        model, data, arguments = seeded(build)
        devices, nodes = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["GROUP_WORLD_SIZE"])
        L.Trainer(**QUIET | arguments, accelerator="cpu", devices=devices, num_nodes=nodes).fit(model, *data)
        return model.state_dict()

    return ns.submit(fit, **options)


def assert_same_weights(found, expected):
    found = found.state_dict() if isinstance(found, nn.Module) else found
    assert found.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []


def resumes(run):
    return [line for line in run.history if line.startswith("resumed")]


def said(run, words):
    return [line for line in run.history if words in line]
