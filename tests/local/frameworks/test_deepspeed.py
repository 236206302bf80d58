"""Checkpoints that DeepSpeed wrote."""

import os
import sys
from pathlib import Path

import pytest

from tests.conftest import require
from tests.support.cluster import IS_SECOND_SITE

DEEPSPEED_CELL = """
import lightning as L, torch, notebook_slurm as ns
from dataclasses import dataclass

@dataclass
class Shape:
    width: int

class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6)

    def forward(self, x):
        return self.norm(self.layer(x)).pow(3).mean()

    def on_load_checkpoint(self, checkpoint):
        self.shape = checkpoint["shape"]

def train(model):
    '''Write what Lightning's DeepSpeedStrategy writes. That strategy itself refuses to run on a CPU.'''
    import deepspeed
    from notebook_slurm.runtime.worker import link
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which it would compile first
    config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 2}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
    engine.backward(engine(torch.randn(8, 4)))
    engine.step()
    engine.save_checkpoint(link.current.folder.checkpoints / "last.ckpt", "checkpoint", {"shape": Shape(6)})
    return model.state_dict()

run = ns.submit(train, Net(), ntasks=2)
trained = run.result()
del Shape
"""


def test_deepspeeds_checkpoint_loads_in_the_kernel(monkeypatch, request):
    packages = Path(sys.prefix, "deepspeed/site-packages")
    if IS_SECOND_SITE:
        pytest.skip("DeepSpeed is installed for the first site only")
    require(not packages.exists() and f"`make test` has yet to fill {packages}")
    monkeypatch.setenv("PYTHONPATH", str(packages), prepend=os.pathsep)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    kernel = request.getfixturevalue("kernel")
    kernel.run(DEEPSPEED_CELL)
    kernel.run("loaded = run.load(Net(), run.path / 'checkpoints/last.ckpt')")
    assert kernel.value("all(torch.equal(each, trained[name]) for name, each in loaded.state_dict().items())")
    assert kernel.value("loaded.shape.width, 'Shape' in globals()") == (6, False)
