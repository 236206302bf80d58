"""The kernel frees what the user has dropped, and results come back all the same."""

import copy
import gc
import sys
import time
import weakref
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

import notebook_slurm as ns
from notebook_slurm import job
from notebook_slurm.payload import trainers
from tests.support.cluster import until
from tests.training import QUIET


def local_net():
    """Return a class that travels by value, as one from a cell does."""

    class Net(L.LightningModule):
        def __init__(self, backbone=None):
            super().__init__()
            self.backbone, self.head = backbone or torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
            self.activation = lambda x: x.tanh()

        def training_step(self, batch):
            return self.head(self.activation(self.backbone(batch))).pow(2).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    return Net


def fit(model):
    return ns.fit(model, DataLoader(torch.ones(4, 2)), trainer=QUIET | {"max_epochs": 1})


def is_freed(reference):
    gc.collect()
    return reference() is None


def test_a_trainer_is_freed():
    trainers.watch_trainers()
    trainer = L.Trainer(logger=False, callbacks=[bar := L.pytorch.callbacks.TQDMProgressBar()])
    bar.setup(trainer, L.LightningModule(), "fit")  # from here on its argument leads back to it
    assert trainers.arguments_of(trainer)["callbacks"] == [bar]
    reference = weakref.ref(trainer)
    del trainer, bar
    assert is_freed(reference)


def test_a_deep_copy_of_a_trainer_does_not_take_its_recorded_arguments():
    trainers.watch_trainers()
    with pytest.raises(ns.UsageError, match="pass its arguments as a dict"):
        trainers.arguments_of(copy.deepcopy(L.Trainer(**QUIET)))


@pytest.mark.slow
def test_a_dropped_model_is_freed_and_made_again_from_the_notebooks_class():
    Net = local_net()
    methods = dict(vars(Net))
    run = fit(model := Net())
    assert run.result() is model
    trained, reference = model.head.weight.detach().clone(), weakref.ref(model)
    del model
    assert is_freed(reference)

    again = run.result()
    assert (type(again), dict(vars(Net))) == (Net, methods)
    assert torch.equal(again.head.weight, trained)
    assert run.result() is again
    assert again.training_step(torch.ones(2)).isfinite()
    reference = weakref.ref(again)
    del again
    assert is_freed(reference)


@pytest.mark.slow
def test_a_layer_that_outlives_its_model_gets_its_weights_unless_the_user_changed_it(capsys):
    backbone = torch.nn.Linear(2, 2)
    before = backbone.weight.detach().clone()
    run = fit(local_net()(backbone))
    gc.collect()
    assert torch.equal(run.result().backbone.weight, backbone.weight)
    assert not torch.equal(backbone.weight, before)
    assert "have changed" not in capsys.readouterr().out

    backbone.weight.data.zero_()
    gc.collect()
    assert run.result().backbone.weight.any() and not backbone.weight.any()
    assert "have changed" in capsys.readouterr().out


@pytest.mark.slow
def test_what_a_submitted_function_holds_is_freed_and_its_result_still_loads():
    @dataclass
    class Answer:
        function: object

    def submit(weight):
        def doubled():
            return 2 * int(weight)

        return ns.submit(lambda: Answer(doubled)), weakref.ref(weight)

    run, reference = submit(torch.ones(1))
    assert is_freed(reference)
    assert (type(run.result()), run.result().function()) == (Answer, 2)


@pytest.mark.slow
def test_a_cells_namespace_is_filled_while_the_user_has_it_and_then_freed():
    namespace = {"weight": torch.ones(1)}
    run = ns.cell("doubled_weight = 2 * weight\n3", namespace, out="doubled_weight")
    gc.collect()
    assert (run.result(), namespace["doubled_weight"].item()) == (3, 2)
    reference = weakref.ref(namespace["weight"])
    del namespace
    assert is_freed(reference)
    assert run.result() == 3
    assert not hasattr(sys.modules["__main__"], "doubled_weight")


@pytest.mark.slow
def test_a_function_that_was_stopped_before_its_result_says_so_and_resumes():
    def count():
        for _ in job.steps(10**6):
            job.log(steps=1)
            if Path("go").exists():
                break
            time.sleep(0.05)
        return 3

    run = ns.submit(count)
    until(lambda: run.step > 0)
    run.pause()
    run.stop()
    with pytest.raises(ns.RunFailed, match=r"stopped before it had a result\. run\.resume\(\)"):
        run.result()
    Path("go").touch()
    run.resume()
    assert run.result() == 3


@pytest.mark.slow
def test_a_function_that_completed_with_no_result_on_record_says_so():
    run = ns.submit(int).wait()
    run.tracker.history.result = None
    with pytest.raises(ns.RunFailed, match="ended without recording a result"):
        run.result()


def test_a_kernel_frees_the_model_and_the_trainer_of_a_magic(kernel):
    kernel.run("""
%load_ext notebook_slurm
import gc, weakref, lightning as L
from tests.training import QUIET, Net, loaders
model, trainer, train = Net(), L.Trainer(max_epochs=1, **QUIET), loaders()[0]
references = weakref.ref(model), weakref.ref(trainer)
""")
    kernel.run("run = %slurm_fit model train trainer --wait")
    kernel.run("del model, trainer\ngc.collect()")
    assert kernel.value("[reference() for reference in references], type(run.result()) is Net") == ([None, None], True)
