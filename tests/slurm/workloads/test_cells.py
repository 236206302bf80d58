"""A `%%slurm` cell that trains several times resumes the right fit."""

import os
import time
from pathlib import Path

import lightning as L
import torch

import notebook_slurm as ns
from tests.support.cluster import until
from tests.support.kernel import MODEL_CELL
from tests.support.system import CHECKOUT
from tests.training import Interrupt, Net, assert_same_weights, loaders, resumes

TWO_FITS = """
torch.manual_seed(1)
first = Net(Config(), Twice())
trainer = L.Trainer(max_epochs=2, strategy="ddp", devices=2, accelerator="cpu", callbacks=stops(0))
trainer.fit(first, dm)
second = Net(Config(4), Twice())
second.layers[2].bias.data += first.layers[2].bias.data + trainer.callback_metrics["val_loss"]
L.Trainer(max_epochs=2, strategy="ddp", devices=2, accelerator="cpu", callbacks=stops(1)).fit(second, dm)
"""


def test_each_trainer_of_a_cell_resumes_its_own_checkpoint_exactly(cluster, kernel):
    kernel.run(f"%load_ext notebook_slurm\nimport sys; sys.path.append({str(CHECKOUT)!r})")
    kernel.run("%slurm_session start --ntasks 2")
    kernel.run(MODEL_CELL + "from tests.training import Interrupt\nstops = lambda fit: []")
    kernel.run("%%slurm --out first,second --name whole" + TWO_FITS)
    kernel.run(
        "expected = [*first.parameters(), *second.parameters()]\nstops = lambda fit: [Interrupt(('train', fit, 3))]"
    )
    kernel.run("%%slurm --out first,second --name broken" + TWO_FITS)
    assert kernel.value("all(map(torch.equal, expected, [*first.parameters(), *second.parameters()]))")
    whole, broken = ns.attach("whole"), ns.attach("broken")
    assert resumes(broken) == ["resumed exactly at step 4", "resumed exactly at step 14"]
    assert list(broken.metrics["step"]) == list(range(1, 41))
    assert broken.metrics.equals(whole.metrics)


FOLDS = """
for fold in range(3):
    if not os.path.exists(f"{name}-{fold}"):
        L.seed_everything(fold)
        model = Net()
        stop = {("stopped", 1): Stopper(), ("broken", 1): Interrupt(("train", 0, 4))}.get((name, fold))
        L.Trainer(max_epochs=1, callbacks=stop, default_root_dir=name).fit(model, *loaders(size=96 + 8 * fold))
        torch.save(model.state_dict(), f"{name}-{fold}")
"""


def test_a_cell_that_skips_finished_folds_resumes_the_right_one_and_stop_ends_it(cluster):
    class Stopper(L.Callback):
        def on_train_batch_end(self, *_):
            Path("training").touch()
            time.sleep(0.5)

    names = {"os": os, "L": L, "torch": torch, "Net": Net, "loaders": loaders}
    names |= {"Stopper": Stopper, "Interrupt": Interrupt}

    def submit(name):
        return ns.cell(FOLDS, names | {"name": name})

    with ns.session():
        whole, broken, stopped = submit("whole"), submit("broken"), submit("stopped")
        until(Path("training").exists)
        stopped.stop()
    assert (broken.wait().state, broken.attempt, broken.step) == ("completed", 2, whole.step)
    for fold in range(3):
        assert_same_weights(torch.load(f"broken-{fold}"), torch.load(f"whole-{fold}"))
    assert (stopped.state, Path("stopped-1").exists(), Path("stopped-2").exists()) == ("stopped", True, False)
    assert len(os.listdir("whole/lightning_logs")) == 3
