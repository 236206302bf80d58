"""What a notebook's cells define reaches the job, and the processes that the job starts."""

import re
from pathlib import Path

import notebook_slurm as ns
from tests.support.kernel import LOAD, MODEL_CELL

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
