"""Makes run folders of each kind of work from a real kernel, for tests/formats/test_format_2.py.

    python -m tests.formats.from_kernel tests/formats/2-kernel

Run it once for each release, with that release installed. Each archive holds one notebook's folder with two runs of the
same work: `finished`, which was left alone, and `paused`. Ray writes absolute paths, so an archive is unpacked where it
was made. Use an empty environment and a Python with a neutral path, since both are recorded.
"""

import contextlib
import shutil
import sys
import tarfile
from pathlib import Path

from tests.support.kernel import Kernel

DEFINITIONS = """
%load_ext notebook_slurm
import os, time
from dataclasses import dataclass, field
from enum import Enum
import lightning as L, torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
import notebook_slurm as ns
from notebook_slurm import job
from helper import squash

SCALE = 2

def brake():
    if os.path.exists(BRAKE):
        time.sleep(0.2)

BRAKE = os.path.abspath("brake")

class Kind(Enum):
    PLAIN = 1
    SCALED = 2

@dataclass(frozen=True)
class Config:
    width: int = 8
    kind: Kind = Kind.SCALED
    tags: tuple = field(default_factory=tuple)

class Points(Dataset):
    def __init__(self, count):
        self.x = torch.randn(count, 4)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * torch.randn(4), self.x[index].sum(0, keepdim=True)

class Net(L.LightningModule):
    def __init__(self, settings=Config(), lr=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(4, settings.width), nn.Dropout(0.1), nn.Linear(settings.width, 1))
        self.finish = lambda y: squash(y) * SCALE if settings.kind is Kind.SCALED else y
        self.seen = 0

    def forward(self, x):
        return self.finish(self.layers(x))

    def training_step(self, batch):
        brake()
        self.seen += 1
        loss = (self(batch[0]) - batch[1]).pow(2).mean() * (1 + 1 / self.seen)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", (self(batch[0]) - batch[1]).pow(2).mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)

class Data(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.train, self.validation = Points(80), Points(16)

    def train_dataloader(self):
        return DataLoader(self.train, batch_size=8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.validation, batch_size=16)

def seeded():
    L.seed_everything(0)
    torch.set_num_threads(1)
    return Net(), Data()

def summarise(config, table):
    while os.path.exists(BRAKE):
        print("waiting")
        time.sleep(0.2)
    job.log(total=table.sum())
    return {"total": float(table.sum()), "config": config, "corner": table[:2, :2].clone()}

def loop(model, data):
    optimizer, best = torch.optim.Adam(model.parameters(), lr=0.01), {"loss": 100.0}
    for step in job.steps(40, model=model, optimizer=optimizer, best=best):
        brake()
        x, y = data.train[step]
        loss = (model(x) - y).pow(2).mean()
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        best["loss"] = min(best["loss"], loss.item())
        job.log(loss=loss)
    return {"weights": model.state_dict(), "best": best}
"""
SCRIPT = """
import os, time
import torch
from helper import squash
from notebook_slurm import job

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for step in job.steps(40, model=model, optimizer=optimizer):
    if os.path.exists("brake"):
        time.sleep(0.2)
    x = torch.randn(8, 4)
    loss = (squash(model(x)) - x.sum(1, keepdim=True)).pow(2).mean()
    optimizer.zero_grad(), loss.backward(), optimizer.step()
    job.log(loss=loss)
"""
SUBMISSIONS = {
    "fit": "run = %slurm_fit model dm --max-epochs 4 --name $name",
    "function": "run = ns.submit(summarise, Config(), torch.ones(600, 600), name=name)",
    "cell": (
        "%%slurm --run run --out weights,config --name $name\n"
        "L.Trainer(max_epochs=4).fit(model, dm)\nweights, config = model.state_dict(), Config(width=SCALE)\nSCALE + 1"
    ),
    "script": "run = ns.script('train.py', name=name)",
    "steps": "run = ns.submit(loop, model, dm, name=name)",
    "fork": "run = parent.fork(Net(), lr=0.003, max_epochs=5, name=name)",
    "sweep": "run = %slurm_tune Net space dm --max-epochs 4 --metric val_loss --mode min -c 1 --name $name",
}
PREPARATIONS = {
    "fork": "model, dm = seeded(); parent = ns.fit(model, dm, max_epochs=1, name='parent').wait()",
    "sweep": "from ray import tune; space = {'lr': tune.grid_search([0.01, 0.001]), 'settings': Config(width=4)}",
}
# A function cannot save, so it is cancelled, and starts again when it is resumed.
WHEN_TO_PAUSE = {"function": "'waiting' in run.logs()", "sweep": "len(run.metrics)"}


def place_of(kind):
    return Path(f"/tmp/notebook-slurm-released-{kind}")


def submit_twice(kernel, kind):
    kernel.run(DEFINITIONS)
    kernel.run(PREPARATIONS.get(kind, "pass"))
    kernel.run("model, dm = seeded(); name = 'finished'")
    kernel.run(SUBMISSIONS[kind])
    kernel.run("run.wait(); assert run.state == 'completed', run.history")
    Path("brake").touch()
    kernel.run("model, dm = seeded(); name = 'paused'")
    kernel.run(SUBMISSIONS[kind])
    kernel.run(f"while not ({WHEN_TO_PAUSE.get(kind, 'run.step > 12')}): time.sleep(0.1)")
    kernel.run("run.cancel()" if kind == "function" else "run.pause()")
    kernel.run("while os.path.exists(f'/proc/{run.job_id}/cwd'): time.sleep(0.1)")
    Path("brake").unlink()


def without_owner(entry):
    entry.uname = entry.gname = ""
    return None if "__pycache__" in entry.name else entry


def make(kind, archive):
    (place := place_of(kind)).mkdir()
    (place / "helper.py").write_text("import torch\n\n\ndef squash(y):\n    return torch.tanh(y)\n")
    (place / "train.py").write_text(SCRIPT)
    with contextlib.chdir(place), contextlib.closing(Kernel()) as kernel:
        submit_twice(kernel, kind)
    with tarfile.open(archive, "w:xz") as file:
        file.add(place / "slurm_runs", "slurm_runs", filter=without_owner)
    shutil.rmtree(place)


if __name__ == "__main__":
    for kind in SUBMISSIONS:
        make(kind, Path(sys.argv[1], f"{kind}.tar.xz").absolute())
