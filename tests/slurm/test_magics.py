"""The magics, in a real kernel."""

import os
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

import notebook_slurm as ns
from tests.conftest import require
from tests.support.cluster import until
from tests.support.kernel import MODEL_CELL
from tests.training import resumes

LOAD = "%load_ext notebook_slurm"
NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
HUGGING_FACE = Path(os.environ.get("HUGGING_FACE", f"{sys.prefix}/hugging-face"))


def test_loading_imports_nothing_heavy(kernel):
    kernel.run(LOAD)
    kernel.run("import sys")
    assert kernel.value("sys.modules.keys() & {'torch', 'ray', 'lightning', 'numpy', 'pandas', 'submitit'}") == set()


def test_cell_defined_hyperparameters_survive_a_requeue_and_a_new_kernel(cluster, kernel):
    kernel.run(LOAD)
    kernel.run(MODEL_CELL)
    kernel.run("trainer = L.Trainer(max_epochs=30)")
    Path("brake").touch()
    output = kernel.run("%slurm_fit model --name first --time 1h  # a comment")
    assert "dm = Data() and trainer = Trainer(max_epochs=30)" in output.text
    assert len(output.widgets) == 1
    run = ns.attach("first")
    assert f"%slurm_attach {run.id}" in output.text
    until(lambda: run.step > 2)
    run.requeue()
    kernel.kill_and_restart()
    Path("brake").unlink()

    kernel.run(LOAD)
    kernel.run("Net = 'mine'; SCALE = 100")
    assert len(kernel.run(f"run = %slurm_attach {run.job_id}").widgets) == 1
    kernel.run("trained = run.result(); import torch")
    assert kernel.value("(Net, SCALE, 'Config' in globals())") == ("mine", 100, False)
    assert kernel.value("(trained.hparams.config.kind.name, trained.hparams.head(1))") == ("RELU", 2)
    assert kernel.value("float(trained.layers(torch.ones(1, 4) / 2))") == pytest.approx(2, abs=0.5)
    assert kernel.value("(run.attempt, len(run.metrics), len(run.plot().axes))") == (2, 600, 1)
    assert resumes(run)[0].startswith("resumed exactly")

    kernel.run(MODEL_CELL)
    kernel.run("again = Net.load_from_checkpoint(run.checkpoints[0], weights_only=False)")
    assert kernel.value("again.hparams.config == Config() and type(again.hparams.head) is Twice")


def test_result_trains_the_notebooks_model_and_leaves_the_rest_alone(kernel):
    kernel.run(LOAD)
    kernel.run(MODEL_CELL)
    kernel.run("import copy, notebook_slurm as ns; twin = copy.deepcopy(model); step = Net.training_step")
    kernel.run("torch.manual_seed(7)\nrun = %slurm_fit model, dm {'max_epochs': 9} --max-epochs 2")
    kernel.run("torch.manual_seed(7); L.Trainer(max_epochs=2).fit(twin, dm)")
    kernel.run("SCALE = 5\ndef configs(): return [Config(3), Kind.RELU, SCALE]\nother = ns.submit(configs)\nSCALE = 6")
    assert kernel.value("run.result() is model")
    assert kernel.value("all(map(torch.equal, model.parameters(), twin.parameters()))")
    assert kernel.value("other.result() == [Config(3), Kind.RELU, 5]")
    assert kernel.value("(Net.training_step is step, Twice()(1), SCALE)") == (True, 6, 6)

    kernel.run("with torch.no_grad(): model.layers[0].bias.zero_()")
    assert "run.load()" in kernel.run("copied = run.result()").text
    assert kernel.value("(bool(model.layers[0].bias.any()), bool(copied.layers[0].bias.any()))") == (False, True)
    assert kernel.value("bool(run.load().layers[0].bias.any()) and run.result() is model")


def test_a_failure_shows_the_cells_line(kernel):
    kernel.run(LOAD)
    kernel.run(MODEL_CELL + "\nos.environ['HF_TOKEN'] = 'typed-in-a-cell'")
    Path("break").touch()
    error = kernel.attempt("%slurm_fit model --max-epochs 1 --wait").error
    assert error.splitlines()[0].endswith("failed: ValueError: a bad batch")
    assert 'File "Cell In[2]"' in error
    assert 'raise ValueError("a bad batch")' in error
    assert not [path for path in Path("slurm_runs").rglob("*") if path.is_file() and b"typed-in" in path.read_bytes()]


MISTAKES = {
    "%slurm_fit": "Name the model",
    "%slurm_fit modle": "modle is not defined. Did you mean model?",
    "%slurm_fit Net": "Net is a class",
    "%slurm_fit x": "must be a LightningModule, not Tensor",
    "%slurm_fit model x": "x is of type Tensor",
    "%slurm_fit model TensorDataset(x, y)": "wrap it in a loader",
    "%slurm_fit model dm dict(max_epoch=3)": "Did you mean max_epochs?",
    "%slurm_fit model dm early": "dict(max_epochs=10)",
    "%slurm_fit model dm": "several Trainers: early, late",
    "%slurm_fit model dm late --partiton main": "Did you mean --partition?",
    "%slurm_fit model dm late --part main": "Unknown option --part",
    "%slurm_fit model dm late gpus=2": "--gpus 2",
    "%slurm_fit model dm late --time soon": "--time takes a time such as",
    "%slurm_fit model dm late --time": "--time needs a value",
    "%slurm_fit model dm late --time $hours": "hours is not defined",
    "%slurm_fit model dm late --output x": "--output cannot be set",
    "%slurm_fit model dm late --name 'open": "not closed",
    "%slurm_fit model dm late -p nope": "invalid partition specified: nope",
    "%slurm_fit model dm late --mem 1T": "Partitions: main (2 nodes of 4 CPUs, 8000 MB, gpu:2",
    "%slurm_fit model dm late --gpus 3 --nodes 2": "does not divide",
    "%slurm_fit model dm dict(num_nodes=2) --nodes 1": "num_nodes=2, but the options ask for --nodes 1",
    "%slurm_fit model dm late --ckpt-path gone.ckpt": "no such file",
    "%slurm_fit model dm late --profile big": "Unknown profile big",
    "%slurm_attach nothing": "No run has the id, name or job id nothing",
    "%slurm_config acount=lab": "Did you mean --account?",
}


def test_mistakes_get_one_line_and_leave_nothing(cluster, kernel):
    kernel.run(MODEL_CELL + "\nearly = L.Trainer(); model.big = torch.zeros(500_000)")
    kernel.run(LOAD)
    kernel.run("late = L.Trainer(max_epochs=1); state = torch.get_rng_state()")
    for line, expected in MISTAKES.items():
        output = kernel.attempt(line)
        assert expected in output.error, line
        assert "\n" not in output.error + output.text, line
    assert os.listdir() == []
    assert cluster.jobs() == []
    assert kernel.value("torch.equal(state, torch.get_rng_state())")

    assert "--max-epochs" in kernel.run("%slurm_fit --help").text
    kernel.run("%slurm_config partition=debug time=5min\nn = 2")
    assert "partition = debug" in kernel.run("%slurm_config").text
    script = kernel.run("%slurm_fit model dm late --dry-run -N $n --gpus={n * 2} --comment 'a $b' --mem=2gb").text
    for option in ("partition=debug", "time=00:05:00", "nodes=2", "gpus-per-node=2", "comment='a $b'", "mem=2G"):
        assert f"#SBATCH --{option}\n" in script
    kernel.run("%slurm_config partition=")
    assert "1,000 epochs" in (script := kernel.run("%slurm_fit model dm {} --dry-run").text)
    assert "partition" not in script
    assert os.listdir() == []


def test_a_local_run_outlives_an_interrupt_and_a_restart(kernel):
    kernel.run(LOAD)
    kernel.run("import os, time, notebook_slurm as ns")
    kernel.run("def wait():\n    print('begun')\n    while not os.path.exists('go'): time.sleep(0.05)\n    return 42")
    kernel.run("run = ns.submit(wait)")
    run = ns.attach("wait")
    until(lambda: "begun" in run.logs())
    kernel.client.execute("open('waiting', 'w').close(); run.wait()", stop_on_error=False)
    until(Path("waiting").exists)
    kernel.manager.interrupt_kernel()
    assert kernel.value("run.state") == "running"
    kernel.manager.restart_kernel()
    Path("go").touch()
    assert run.result() == 42


def test_spawned_workers_and_pools_find_what_cells_define(kernel):
    kernel.run("""
import multiprocessing, notebook_slurm as ns, torch
from torch.utils.data import DataLoader, Dataset
double = lambda value: value * 2
class Doubled(Dataset):
    def __len__(self): return 3
    def __getitem__(self, index): return double(index)
def square(value): return value ** 2
def work():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        squares = pool.map(square, range(3))
    return squares, [int(each) for each in DataLoader(Doubled(), num_workers=1, multiprocessing_context="spawn")]
""")
    assert kernel.value("ns.submit(work).result()") == ([0, 1, 4], [0, 2, 4])


@pytest.mark.parametrize("name", sorted(path.name for path in NOTEBOOKS.glob("*.ipynb")))
def test_the_notebooks_run(cluster, name, monkeypatch):
    if name == "finetuning.ipynb":
        # Apart from the other packages, since torchmetrics would import transformers in every job.
        require(not (HUGGING_FACE / "downloaded").exists() and f"`make test` has yet to fill {HUGGING_FACE}")
        monkeypatch.setenv("PYTHONPATH", str(HUGGING_FACE / "site-packages"), prepend=os.pathsep)
        monkeypatch.setenv("HF_HOME", str(HUGGING_FACE / "home"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # the cluster has no route out
    notebook = nbformat.read(NOTEBOOKS / name, as_version=4)
    nbclient.NotebookClient(notebook, timeout=250).execute()
    runs = ns.runs()
    assert {run.state for run in runs} == {"completed"}
    assert not any(run.summary().local for run in runs)
    assert all(
        run.checkpoints for run in runs if run.summary().kind in ("fit", "tune", "cell") or name != "sessions.ipynb"
    )


HABITS = """
import copy, types
import lightning as L, notebook_slurm as ns, torch
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler
from tests.training import Interrupt

seen = []

class Average(L.Callback):
    def on_fit_start(self, trainer, model):
        self.average = copy.deepcopy(model.head)
    def on_train_batch_end(self, trainer, model, *_):
        for ours, theirs in zip(self.average.parameters(), model.head.parameters()):
            ours.data.lerp_(theirs.data, 0.1)
    def on_train_end(self, trainer, model):
        model.head.load_state_dict(self.average.state_dict())

class Habits(L.LightningModule):
    def __init__(self, rate=1.0):
        super().__init__()
        self.save_hyperparameters()
        self.head, self.count, self.outputs = torch.nn.Linear(4, 1), 0, []
        self.config, self.mean, self.hidden = types.SimpleNamespace(heat=1.0), torch.zeros(()), []
        self.sampler = WeightedRandomSampler(torch.ones(40), 40)
    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.randn(40, 4)), batch_size=4, sampler=self.sampler)
    def on_train_start(self):
        self.first = self.head.weight.detach().clone()
    def training_step(self, batch):
        if self.count == 3:
            self.hidden.append(copy.deepcopy(self.head))
        self.count += 1
        self.config.heat *= 0.99
        self.hparams.rate *= 0.99
        loss = (self.head(batch[0]) - 1).pow(2).mean() + (self.head.weight - self.first).pow(2).sum()
        self.outputs.append(loss.detach()), seen.append(1), self.mean.data.lerp_(loss.detach(), 0.1)
        scale = self.config.heat * self.hparams.rate * (1 + self.mean) / (self.count + len(seen) + sum(self.outputs))
        return loss * scale * (1 + sum(each.bias.item() for each in self.hidden))
    def on_train_epoch_end(self):
        self.sampler.weights[:20] *= 3
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)

torch.manual_seed(0)
model = Habits()
run = ns.fit(model, trainer={"max_epochs": 4, "callbacks": [Average(), Interrupt(("train", 1, 4), ("train", 2, 4))]})
torch.manual_seed(0)
L.Trainer(max_epochs=4, callbacks=Average(), accelerator="cpu", enable_progress_bar=False).fit(twin := Habits())
"""


def test_the_state_that_notebook_code_keeps_survives_a_requeue(kernel):
    kernel.run(f"import sys; sys.path.append({str(NOTEBOOKS.parent)!r})")
    kernel.run(HABITS)
    assert kernel.value("all(map(torch.equal, run.result().parameters(), twin.parameters()))")
    assert resumes(ns.attach("habits")) == ["resumed exactly at step 15", "resumed exactly at step 25"]
