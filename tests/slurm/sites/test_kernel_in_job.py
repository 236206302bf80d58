"""The main job of each kind of work, with its interruptions, from a kernel that runs inside a job of its own.

On the second site that kernel has conda's Python, a read-only home, and a folder that caches and refuses flock.
"""

import shutil
from pathlib import Path

import pytest

from tests.support.folders import FORMATS

on_second_site = pytest.mark.second_site
WORK = """
%load_ext notebook_slurm
import os, time
os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)  # which came from the process that runs the tests
from dataclasses import dataclass
import lightning as L, torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
import notebook_slurm as ns
from notebook_slurm import job

torch.optim.SGD(nn.Linear(1, 1).parameters())  # which makes torch note this job's TMPDIR in the environment

def brake(attempts):
    '''Slow the first attempts down, so that they are still running when they are interrupted.'''
    if int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) < attempts:
        time.sleep(0.3)

@dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor

class Points(Dataset):
    def __init__(self):
        self.x = torch.randn(400, 4)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * torch.randn(4)

def collate(points):
    return Pair(x := torch.stack(points), x.sum(1, keepdim=True))

class Net(L.LightningModule):
    def __init__(self, slow_attempts=0, lr=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))

    def training_step(self, batch):
        brake(self.hparams.slow_attempts)
        loss = (self.layers(batch.x) - batch.y).pow(2).mean()
        self.log("loss", loss, batch_size=1)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)

def seeded(slow_attempts):
    L.seed_everything(0)
    return Net(slow_attempts), DataLoader(Points(), 2, shuffle=True, num_workers=1, collate_fn=collate)

def wait_until(condition):
    while not condition():
        assert run.tracker.is_live, run.history
        time.sleep(0.1)

def in_progress(attempt):
    wait_until(lambda: run.attempt == attempt and run.state == "running")
    first = run.tracker.history.attempts[-1].resumes_step
    wait_until(lambda: run.step > first + 1)

def same(first, second):
    return all(torch.equal(first[name], second[name]) for name in second)

def exact_resumes():
    return sum(line.startswith("resumed exactly") for line in run.history)
"""
SCRIPT = """
import os, time, torch, torch.distributed as dist
from notebook_slurm import job

dist.init_process_group("gloo")
total = torch.zeros(())
for step in job.steps(100, total=total):
    dist.all_reduce(ones := torch.ones(()))
    total += ones * step
    time.sleep(0.3 * (os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"))
    job.log(total=total)
"""


@pytest.fixture
def notebook(kernel_in_job):
    kernel_in_job.run(WORK)
    return kernel_in_job


@pytest.mark.both_sites
def test_the_quick_start_runs_unchanged(kernel_in_job):
    shutil.copy(FORMATS.parents[1] / "notebooks/quickstart.ipynb", ".")
    kernel_in_job.execute_notebook(Path("quickstart.ipynb"), timeout=200)
    assert kernel_in_job.value("(run.state, run.summary().local, again is run)") == ("completed", False, True)


@on_second_site
def test_a_fit_on_two_nodes_is_exact_after_a_requeue_and_preemption(notebook, cluster):
    notebook.run("model, loader = seeded(0)\nleft_alone = %slurm_fit model loader -N 2 --max-epochs 2 --wait")
    notebook.run("model, loader = seeded(2)\nrun = %slurm_fit model loader -N 2 --max-epochs 2 -p scavenger")
    notebook.run("in_progress(1); run.requeue(); in_progress(2)")
    cluster.preempt(nodes=1)  # the kernel's own job is on the other
    assert notebook.value("same(run.result().state_dict(), left_alone.result().state_dict())")
    assert notebook.value("exact_resumes(), 'preempted at step' in str(run.history)") == (2, True)


@on_second_site
def test_nothing_of_the_kernels_job_reaches_a_run(notebook):
    seen = notebook.value("ns.submit(lambda: dict(os.environ)).result()")
    assert notebook.job_id in notebook.value("os.environ['TORCHINDUCTOR_CACHE_DIR']")
    assert [name for name, value in seen.items() if notebook.job_id in value] == []
    assert seen["SLURM_JOB_ID"] in seen["TMPDIR"]


@on_second_site
def test_a_loop_and_a_script_go_on_after_the_time_limit_and_a_pause(notebook):
    Path("train.py").write_text(SCRIPT)
    notebook.run("""
def count():
    seen = []
    for step in job.steps(100, seen=seen):
        seen.append(step), brake(1), display({"text/html": "<b>shown</b>"}, raw=True, display_id="one")
    return seen
run = ns.submit(count); in_progress(1)
!scancel --signal=USR2 {run.job_id}
""")
    assert notebook.value("run.result(), exact_resumes()") == (list(range(100)), 1)
    notebook.run("from notebook_slurm.store.displays import Displays")
    assert notebook.value("len(Displays(run.tracker.folder).names())") == 1
    notebook.run("run = ns.script('train.py', nodes=2); in_progress(1); run.pause(); run.resume()")
    assert notebook.value("run.wait().latest()['total'], exact_resumes()") == (2 * sum(range(100)), 1)


@on_second_site
def test_a_session_serves_a_cell_and_a_fork_and_outlives_its_kernel(notebook):
    cell = "%%slurm --run run --out model\nL.Trainer(max_epochs=1).fit(model, loader)"
    notebook.run("session = %slurm_session start --wait")
    notebook.run("model, loader = seeded(0); whole = ns.fit(model, loader, max_epochs=1); expected = whole.result()")
    notebook.run("model, loader = seeded(1)"), notebook.run(cell)
    notebook.run("in_progress(1); run.pause(); run.resume(); run.result()")
    assert notebook.value("same(model.state_dict(), expected.state_dict()), exact_resumes()") == (True, 1)
    assert notebook.value("whole.fork(lr=0.001, max_epochs=2).wait().step") == 400
    session = notebook.value("session.id")
    notebook.kill_and_restart()
    notebook.run("import notebook_slurm as ns; run = ns.submit(abs, -1).wait()")
    assert "Traceback" not in notebook.value("run.logs()")
    assert session in notebook.value("run.summary().where")
    notebook.run("%load_ext notebook_slurm\n%slurm_session stop")
    assert "no session" in notebook.run("%slurm_session status").text


@on_second_site
def test_a_map_and_a_run_that_follows_it(notebook):
    notebook.run("runs = ns.map(lambda x: x * x, range(12), mem='400M')")
    notebook.run("total = ns.submit(lambda runs: sum(each.result() for each in runs), runs, after=runs)")
    assert notebook.value("total.result()") == sum(x * x for x in range(12))


@on_second_site
def test_a_sweep_on_two_nodes_goes_on_after_a_requeue(notebook):
    notebook.run("""
from ray import tune
def trial(config):
    assert os.path.isdir(os.environ["SLURM_TMPDIR"])
    model, loader = seeded(0)
    class Slow(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 3:
                print("training")
            time.sleep(0.3 * (trainer.ckpt_path is None and config["is_slow"]))
    L.Trainer(max_epochs=1, callbacks=Slow(), enable_progress_bar=False).fit(model, loader)
    tune.report({"sum": float(sum(each.sum() for each in model.parameters()))})
run = ns.tune(trial, {"is_slow": tune.grid_search([True, True, False])}, nodes=2, cpus_per_task=1, mem="3G")
wait_until(lambda: run.logs().count("training\\n") >= 2)
run.requeue()
""")
    trials = notebook.value("run.wait().trials.to_dict('list')")
    assert (trials["state"], set(trials["host"])) == (["completed"] * 3, {"n1", "n2"})
    assert len(set(trials["sum"])) == 1
    assert notebook.value("len(run.result())") == 3
    assert notebook.value("str(run.history).count('resumed exactly')") == 2
