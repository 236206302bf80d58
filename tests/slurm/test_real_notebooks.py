"""What other people's notebooks do, and `check`, which finds their mistakes before the queue does."""

import json
import os
import pickle
import re
from pathlib import Path

import pytest
import torch

import notebook_slurm as ns
from tests.support.kernel import MODEL_CELL
from tests.training import QUIET, Net, loaders, resumes, said

LOAD = "%load_ext notebook_slurm"
CANNOT_TRAVEL = {
    "threading.Lock()": "_thread.lock",
    "open(os.devnull)": "the open file",
    "open(os.devnull, 'rb')": "BufferedReader",
    "sqlite3.connect(':memory:')": "sqlite3.Connection",
    "ipywidgets.IntProgress()": "the widget IntProgress",
}
USES = """
import ipywidgets, sqlite3, threading
def lookup(): return DB
class Uses(Net):
    def training_step(self, batch): return lookup()
uses = Uses(Config(), Twice())
"""
HELPER = """
import torch
class Shift(torch.nn.Module):
    def forward(self, x):
        print("shift", {0})
        return x + {0}
"""


def test_a_notebook_that_has_been_lived_in(kernel):
    kernel.run(LOAD)
    kernel.run(MODEL_CELL)
    kernel.run(USES)
    for making, cause in CANNOT_TRAVEL.items():
        error = kernel.attempt(f"DB = {making}\n%slurm_fit uses dm --max-epochs 1").error
        assert "Uses.training_step -> lookup -> DB cannot be sent to the job" in error
        assert cause in error
        assert "\n" not in error

    Path("helper.py").write_text(HELPER.format(1))
    kernel.run("import helper, notebook_slurm as ns; model = Net(Config(), helper.Shift())")
    assert kernel.run("assert ns.submit(model.layers[3], 0).result() == 1").text == ""
    Path("helper.py").write_text(HELPER.format(22))
    edited = "The job runs helper.py as saved now"
    assert edited in kernel.run("edited = ns.submit(model.layers[3], 0)").text
    kernel.run("%load_ext autoreload\n%autoreload 2")
    kernel.run("trainer = L.Trainer(max_epochs=1, logger=False); trainer.fit(model, dm); dm.trainer.lock = DB")
    Path("helper.py").write_text(HELPER.format(0.125))
    kernel.run("fitted, Earlier = model.layers[0].bias.clone(), Config")
    kernel.run("@dataclass\nclass Config:\n    width: int = 3\nclass Net(L.LightningModule): pass")
    kernel.run("def uses_new(*_): Config()\nhook = L.pytorch.callbacks.LambdaCallback(on_train_end=uses_new)")
    lines = kernel.run("trainer.callbacks.append(hook)\nrun = %slurm_fit model dm trainer").printed.splitlines()
    # From Python 3.14 a class's annotations have code, which tells its cell.
    assert re.match(
        r"The job runs the earlier definition of Net \(Cell In\[2\]\), Config( \(Cell In\[2\]\))?,", lines[0]
    )
    assert lines[1].startswith(edited)
    assert kernel.value("(run.result() is model, run.step, torch.equal(fitted, model.layers[0].bias))") == (
        True,
        20,
        False,
    )
    assert "shift 0.125" in ns.attach("net").logs()
    assert kernel.value("edited.result()") == 22


@pytest.mark.slow
def test_compiled_models_are_compiled_in_the_job_and_what_it_saves_on_a_gpu_opens_here():
    from tests.training import Interrupt

    def backend(graph, inputs):
        print("compiled by my backend")
        return graph

    def as_if_on_a_gpu():
        """There is no GPU to test on, so torch is made to tag what it saves as it would there."""
        torch.serialization.register_package(0, lambda storage: "cuda:0", lambda storage, location: None)

    class Compiled(Net):
        def training_step(self, batch):
            return self.layers(batch[0]).pow(2).mean()

        def on_train_epoch_end(self):
            as_if_on_a_gpu()

    compiled = torch.compile(model := Compiled(), backend=backend)
    before = model.layers[0].weight.clone()
    fit = ns.fit(compiled, loaders()[0], trainer=QUIET | {"max_epochs": 1, "callbacks": Interrupt(("train", 0, 4))})

    class Whole(Net):
        def forward(self, x):
            return x + torch.compiler.is_compiling()

    class Plain(torch.nn.Module):
        forward = Whole.forward

    whole, plain, has_run = Whole(), Plain(), torch.compile(Whole(), backend="eager")
    whole.compile(backend="eager", fullgraph=True), plain.compile(backend="eager")
    parts = [whole, plain, has_run, torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")]
    assert [int(part(torch.zeros(()))) for part in parts] == [1] * 4

    def call(parts, tuned):
        outputs = torch.stack([part(torch.zeros(())) for part in parts])
        as_if_on_a_gpu()
        return outputs, tuned.get_compiler_config()["max_autotune"]

    function = ns.submit(call, parts, torch.compile(lambda x: x, mode="max-autotune"))
    outputs, is_tuned = function.result()
    assert (outputs.tolist(), is_tuned) == ([1] * 4, True)
    assert pickle.loads((function.path / "result-1.pkl").read_bytes())[0].is_cpu

    assert fit.result() is model
    assert fit.load(compiled) is compiled
    assert not torch.equal(before, model.layers[0].weight)
    assert resumes(fit) == ["resumed exactly at step 5"]
    assert "compiled by my backend" in fit.logs()
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(fit.checkpoints[-1], weights_only=False)


@pytest.mark.slow
def test_another_python_or_library_is_named_before_anything_is_unpickled(monkeypatch, tmp_path):
    for site, version in (("kernel", "1.0"), ("job", "2.0")):
        (tmp_path / site / "site-packages").mkdir(parents=True)
        (tmp_path / site / "site-packages/shelf.py").write_text(f"__version__ = '{version}'\nclass Book: pass")
    monkeypatch.syspath_prepend(tmp_path / "kernel/site-packages")
    import shelf

    class Loud:
        def __reduce__(self):
            return print, ("unpickled",)

    run = ns.submit(lambda *_: 1, Loud(), shelf.Book())
    with pytest.raises(ns.RunFailed, match=r"needs shelf 1\.0 .*which the kernel has and .*python\S* lacks"):
        run.result()
    spec = json.loads(recorded := (run.path / "run.json").read_text())
    spec["versions"]["Python"] = "3.9.1"
    (run.path / "run.json").write_text(json.dumps(spec))
    run.resume(setup=f"export PYTHONPATH={tmp_path}/job/site-packages:$PYTHONPATH")
    with pytest.raises(ns.RunFailed, match=r"submitted from Python 3\.9\.1, and .* is 3\.1\d"):
        run.result()
    assert "unpickled" not in run.logs()
    (run.path / "run.json").write_text(recorded)
    run.resume()
    assert run.result() == 1
    assert said(run, "the job has shelf 2.0 (the kernel has 1.0)")


def test_what_is_large_is_named_largest_first(capsys):
    table, images = torch.zeros(5_000_000), torch.ones(5_000, 2_000)

    class Looks(Net):
        def training_step(self, batch):
            return table

    model = Looks()
    model.blocks = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(40)))
    views = (torch.utils.data.DataLoader(torch.utils.data.TensorDataset(each)) for each in images.split(4_000))
    ns.fit(model, *views, max_epochs=1, setup="false")
    assert capsys.readouterr().out == (
        "Shipping 70.6 MB: train_dataloaders.dataset.tensors[0] (40.0 MB), Looks.training_step -> table (20.0 MB),"
        " Looks.blocks (10.5 MB).\n"
    )


CHECKED = """
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
class Typo(Net):
    def validation_step(self, batch):
        self.logger.experiment.add_text("a", "b")
        return self.layres(batch[0])
class Scheduled(Net):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches == 60
        return super().configure_optimizers()
arguments = dict(
    accelerator="gpu", strategy="ddp", max_epochs=3, logger=L.pytorch.loggers.CSVLogger("logs"),
    callbacks=[LearningRateMonitor(), ModelCheckpoint("best", monitor="val_loss")],
)
"""


def test_check_tries_a_fit_here_and_queues_it_only_if_that_works(cluster, kernel):
    kernel.run(LOAD)
    kernel.run(MODEL_CELL)
    kernel.run(CHECKED)
    error = kernel.attempt("%slurm_fit Typo(Config(), Twice()) dm arguments --check").error
    assert "The check failed: AttributeError: 'Typo' object has no attribute 'layres'" in error.splitlines()[0]
    assert 'File "Cell In[3]", line 5' in error
    assert "return self.layres(batch[0])" in error
    assert (os.listdir(), cluster.jobs()) == ([], [])

    text = kernel.run("run = %slurm_fit Scheduled(Config(), Twice()) dm arguments --check --gpus 2 --hold").text
    assert "one batch, one validation batch and a checkpoint, on the CPU" in text
    assert (os.listdir(), cluster.jobs()) == (["slurm_runs"], [kernel.value("run.job_id")])
    assert not list(Path().rglob("*.ckpt"))


@pytest.mark.slow
def test_check_loads_other_work_without_running_it_and_tries_one_trial_of_a_sweep(capsys):
    from ray import tune

    class Unsaveable(Net):
        def on_load_checkpoint(self, checkpoint):
            raise KeyError(f"width {self.hparams.width}")

    with pytest.raises(ns.RunFailed, match="The check failed: KeyError: 'width 5'"):
        ns.tune(Unsaveable, {"width": tune.grid_search([5, 6])}, data=loaders(), max_epochs=1, check=True)
    Path("train.py").write_text("'About.'\nimport os\nimport no_such_module\nos.mkdir('ran')")
    with pytest.raises(ns.RunFailed, match=r"(?s)No module named 'no_such_module'.*line 3"):
        ns.script("train.py", check=True)
    assert os.listdir() == ["train.py"]
    assert ns.submit(os.mkdir, "once", check=True).wait().state == "completed"
    assert "it was not called" in capsys.readouterr().out
