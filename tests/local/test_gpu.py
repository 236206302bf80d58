"""The tests for a real GPU. `make gpu-test` runs them on the local backend, with no Slurm and no network.

Without a GPU they run on the CPU, which keeps the tests themselves working, and proves nothing about GPUs.
"""

import os
import shutil
import subprocess
import sys
import time

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn

import notebook_slurm as ns
from notebook_slurm import job
from notebook_slurm.lifecycle.events import Request
from notebook_slurm.lifecycle.states import Action
from notebook_slurm.runtime.worker import link
from notebook_slurm.store import usage
from tests.support.cluster import until
from tests.training import Interrupt, Net, assert_same_weights, loaders, plain_fit, resumes, said, submit_fit

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
OPTIONS = {"gpus": 1} if HAS_GPU else {}
TRAINER = {"accelerator": DEVICE, "devices": 1, "max_epochs": 3}
PLACES = (("train", 0, 5), ("validation", 1, 1))
pytestmark = pytest.mark.slow
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


@pytest.fixture(autouse=True)
def gpu_if_demanded():
    assert HAS_GPU or "TEST_NEEDS_GPU" not in os.environ, "torch sees no GPU"


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"] if HAS_GPU else ["bf16-mixed"])
def test_a_fit_with_dropout_and_mixed_precision_resumes_exactly(precision):
    def build():
        return Net(), loaders(pin_memory=HAS_GPU, num_workers=1), TRAINER | {"precision": precision}

    run = submit_fit(build, Interrupt(*PLACES), **OPTIONS)
    assert_same_weights(run.result(), plain_fit(build))
    assert [line.startswith("resumed exactly") for line in resumes(run)] == [True, True]
    assert not said(run, "seen in use")


def test_a_compiled_model_resumes_and_the_history_claims_no_more_than_it_knows():
    def build():
        model = Net()
        model.layers.compile(backend="inductor" if HAS_GPU else "aot_eager")
        return model, loaders(), TRAINER

    left_alone = submit_fit(build, **OPTIONS).result().state_dict()
    run = submit_fit(build, Interrupt(PLACES[0]), **OPTIONS)
    torch.testing.assert_close(run.result().state_dict(), left_alone, atol=1e-3, rtol=1e-3)
    assert ("perhaps not exactly: torch.compile" if HAS_GPU else "resumed exactly") in resumes(run)[0]


def test_a_loop_resumes_exactly_with_a_model_that_was_on_the_kernels_gpu():
    def loop(model, is_interrupted):
        optimizer, kept = torch.optim.Adam(model.parameters()), {"total": torch.zeros((), device=DEVICE)}
        for step in job.steps(20, model=model, optimizer=optimizer, kept=kept):
            loss = model(torch.randn(4, 4, device=DEVICE)).pow(2).mean()
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            job.log(total=kept["total"].add_(loss.detach()))
            if step == 7 and is_interrupted:
                link.current.folder.add_request(Request("a", 1, Action.REQUEUE))
                until(lambda: link.current._gates._orders)
        return model.state_dict()

    def submit(is_interrupted):
        torch.manual_seed(0)
        return ns.submit(loop, nn.Sequential(nn.Linear(4, 4), nn.Dropout()).to(DEVICE), is_interrupted, **OPTIONS)

    interrupted, left_alone = submit(True), submit(False)
    assert_same_weights(interrupted.result(), left_alone.result())
    assert resumes(interrupted) == ["resumed exactly at step 8"]
    assert interrupted.metrics.equals(left_alone.metrics)


def test_each_fork_of_a_session_can_use_the_gpu():
    def build():
        return Net(), loaders(), TRAINER

    with ns.session(**OPTIONS):
        run = submit_fit(build, Interrupt(PLACES[0], pauses=True)).wait()
        run.resume()
        assert_same_weights(run.result(), plain_fit(build))
        assert ns.submit(lambda: torch.ones(3, device=DEVICE).sum().item()).result() == 3
        assert all(each.session for each in run.tracker.history.submissions.values())


def test_each_trial_of_a_sweep_can_use_the_gpu():
    pytest.importorskip("ray")
    table = torch.ones(3, device=DEVICE)

    def trial(config):
        return {"total": (table + torch.ones(3, device=DEVICE)).sum().item()}

    sweep = ns.tune(trial, samples=3, cpus_per_task=2, trial_gpus=0.5 * HAS_GPU, **OPTIONS).wait()
    assert list(sweep.trials["total"]) == [6, 6, 6]
    assert not said(sweep, "each trial starts a new Python")


def test_a_fit_with_a_process_group_of_one_rank_resumes_exactly():
    class NamesItsBackend(L.Callback):
        def on_train_start(self, *_):
            print("backend", dist.get_backend())

    def build():
        return Net(), loaders(), TRAINER | {"strategy": "ddp"}

    left_alone = submit_fit(build, **OPTIONS)
    run = submit_fit(build, Interrupt(PLACES[0]), NamesItsBackend(), **OPTIONS)
    assert_same_weights(run.result(), left_alone.result().state_dict())
    assert f"backend {'nccl' if HAS_GPU else 'gloo'}" in run.logs()


def test_results_load_where_there_is_no_gpu():
    fit = submit_fit(lambda: (Net().to(DEVICE), loaders(), TRAINER), **OPTIONS)
    function = ns.submit(lambda: torch.ones(3, device=DEVICE), **OPTIONS)
    code = "import sys, notebook_slurm as ns; a, b = (ns.attach(p).result() for p in sys.argv[1:]); print(a.device, b)"
    command = [sys.executable, "-c", code, fit.path, function.path]
    printed = subprocess.check_output(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, text=True)
    assert printed == "cpu tensor([1., 1., 1.])\n"


@needs_gpu
def test_the_meter_sees_the_gpus_memory():
    def hold():
        held = torch.ones(1 << 28, device="cuda")
        time.sleep(600)
        return held

    assert shutil.which("nvidia-smi"), "the meter reads nvidia-smi"
    run = ns.submit(hold, **OPTIONS)
    until(lambda: (used := usage.latest(run.tracker.folder)) and used.gpu_memory_used > 1 << 30)


@needs_gpu
def test_logging_does_not_wait_for_the_gpu():
    def log():
        torch.cuda.set_sync_debug_mode("error")
        for _ in job.steps(10):
            job.log(value=torch.ones((), device="cuda"))
        torch.cuda.set_sync_debug_mode("default")

    assert ns.submit(log, **OPTIONS).wait().state == "completed"
