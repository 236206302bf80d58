"""`%%slurm`, and forks of a fit."""

import ast
import math
import os
import time
from pathlib import Path

import lightning as L
import pytest
import torch

import notebook_slurm as ns
from notebook_slurm.payload.inspection import variables_read
from notebook_slurm.store.displays import Displays
from tests.support.cluster import until
from tests.support.kernel import MODEL_CELL
from tests.training import QUIET, Interrupt, Net, assert_same_weights, loaders, resumes, said, seeded


@pytest.mark.parametrize(
    ("source", "read"),
    [
        ("a = 1\nb = a + c", "c"),
        ("a += 1\nb = b\ndel c", "a b c"),
        ("import os.path as p, sys\nfrom x import y\np, sys, y", ""),
        ("[i * k for i in items if (last := i)]\nlambda z: z + w", "items k w"),
        ("if c:\n    a = b = 1\nelse:\n    a = 2\na, b", "c b"),
        ("for i, d.x in items:\n    t = i\n    if t: break\nt", "items d t"),
        ("with open(p) as f:\n    s = f.read()\ns", "open p"),
        ("try:\n    a = f()\nexcept E as e:\n    a = e\na", "f E"),
        ("class N(Base):\n    k = size\n    def f(self, x): return cfg, x, N\ncfg = 1\nN()", "Base size"),
        ("def f(): return g()\ndef g(): return cfg\nf()\ncfg = 1", "cfg"),
        ("def f(a=default): return late", "default late"),
        ("get_ipython().system('ls data $folder {x.y}')", "get_ipython folder x"),
        ("t.query('a > @limit'), eval('big'), f('text')", "t limit eval big f"),
        ("match v:\n    case K(a) if limit: out", "v K limit out"),
    ],
)
def test_a_cell_ships_what_it_reads_before_assigning(source, read):
    assert set(variables_read.before_assigning(ast.parse(source))) - {"__name__"} == set(read.split())


CELL = """%%slurm --out total,Made made
import matplotlib.pyplot as plt
lock = None
class Made:
    def size(self): return len(values)
total, made = sum(values) * scale(), Made()
!echo from the shell $name
%time total += 1
plt.plot(values)
Config(total)
"""
MISTAKES = {
    "%%slurm --out totl\ntotal = 1": "Did you mean total?",
    "%%slurm --out\nx = 1": "--out needs",
    "%%slurm model\nx = 1": "leave out model",
    "%%slurm --run 3x\nx = 1": "names of variables",
    "%%slurm\nx = 1\ny = (": "Line 3 of the cell",
    "%%slurm\nprint(lock)": "lock cannot be sent",
    "%%slurm --max-epochs 1\nx = 1": "of a Lightning fit only",
    "%%slurm --check --mem 2 GB --session false\nif values: total = 1\ntotl": "name 'totl' is not defined",
    "%slurm_session start --preload numpy,helper": "helper is your own code",
    "%slurm_session strat": "Did you mean start?",
}


def test_a_cell_reads_the_notebook_and_brings_back_what_is_asked(kernel):
    kernel.run("%load_ext notebook_slurm")
    kernel.run(
        "import dataclasses, threading\nlock, values, name, total = threading.Lock(), [1, 2, 3], 'here', None\n"
        "@dataclasses.dataclass\nclass Config: total: int\ndef scale(): return len(name)"
    )
    Path("helper.py").touch()
    for cell, expected in MISTAKES.items():
        assert expected in kernel.attempt(cell).error, cell
    assert not Path("slurm_runs").exists()
    assert kernel.run(CELL).text.endswith("Config(total=25)")
    assert kernel.value("(total, made.size(), type(made) is Made, lock is not None, 'plt' in dir())") == (
        25,
        3,
        True,
        True,
        False,
    )
    run = ns.attach("cell")
    assert "from the shell here" in run.logs()
    assert len(Displays(run.tracker.folder).names()) == 1

    kernel.run("%%slurm --out kept,lost --run handle\nkept, lost = total, threading.Lock()\nkept")
    assert kernel.value("(handle.wait().state, 'kept' in dir())") == ("completed", False)
    assert "lost did not come back: it cannot be pickled" in kernel.attempt("handle.result()").error
    assert kernel.value("kept") == 25
    count = kernel.value("len(In)")
    error = kernel.attempt("%%slurm --wait\nx = 1\n\nx / 0").error
    assert f'File "Cell In[{count}]", line 4, in <module>\n    x / 0' in error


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
    kernel.run(f"%load_ext notebook_slurm\nimport sys; sys.path.append({str(Path(__file__).parents[2])!r})")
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

    def submit(name):
        return ns.cell(FOLDS, globals() | {"name": name, "Stopper": Stopper, "Interrupt": Interrupt})

    with ns.session():
        whole, broken, stopped = submit("whole"), submit("broken"), submit("stopped")
        until(Path("training").exists)
        stopped.stop()
    assert (broken.wait().state, broken.attempt, broken.step) == ("completed", 2, whole.step)
    for fold in range(3):
        assert_same_weights(torch.load(f"broken-{fold}"), torch.load(f"whole-{fold}"))
    assert (stopped.state, Path("stopped-1").exists(), Path("stopped-2").exists()) == ("stopped", True, False)
    assert len(os.listdir("whole/lightning_logs")) == 3


@pytest.mark.slow
def test_a_fork_takes_what_was_changed_and_continues_the_rest():
    class Tunable(Net):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=self.rate, weight_decay=self.decay)
            schedulers, epochs = torch.optim.lr_scheduler, self.trainer.max_epochs
            if self.hparams.schedule == "cosine":
                return [optimizer], [schedulers.CosineAnnealingLR(optimizer, epochs)]
            if self.hparams.schedule == "cycle":
                return [optimizer], [
                    {"scheduler": schedulers.OneCycleLR(optimizer, self.rate, 12 * epochs), "interval": "step"}
                ]
            return [optimizer], [schedulers.ExponentialLR(optimizer, 0.5)]

        def on_train_batch_start(self, *_):
            group = self.optimizers().param_groups[0]
            self.log_dict({"lr": group["lr"], "decay": group["weight_decay"]})
            if self.global_step == 15 and Path("brake").exists():
                from notebook_slurm.runtime.worker import link

                Path("braked").touch()
                until(lambda: link.current._gates._orders)

    def make(rate=0.08, decay=0.0, **arguments):
        model = Tunable(**arguments)
        model.rate, model.decay = rate, decay
        return model

    def logged(run, name):
        return run.wait().metrics.set_index("step")[name].dropna().round(6)

    Path("brake").touch()
    with ns.session():
        model, data = seeded(lambda: (make(), loaders()))
        parent = ns.fit(model, *data, trainer=QUIET, max_epochs=3)
        until(Path("braked").exists)
        start = parent.checkpoint()
        trained = {name: each.clone() for name, each in parent.result().state_dict().items()}
        with pytest.raises(ns.UsageError, match="say how far"):
            parent.fork()
        with pytest.raises(ns.UsageError, match="is behind its step 36"):
            parent.fork(max_epochs=2)

        same = parent.fork(make(), start)
        assert_same_weights(same.result(), trained)
        changed = parent.fork(make(rate=0.008, decay=0.1), start)
        assert logged(changed, "lr").loc[[17, 24, 25]].tolist() == [0.004, 0.004, 0.002]
        assert set(logged(changed, "decay")) == {0.1}
        further = parent.fork(lr=0.8, max_epochs=4)
        assert logged(further, "lr").to_dict() == dict.fromkeys(range(37, 49), 0.1)
        assert set(logged(further.fork(max_epochs=5), "lr")) == {0.05}
        Path("brake").unlink()
        annealed = ns.fit(make(schedule="cosine"), *data, trainer=QUIET, max_epochs=2).wait()
        halfway = (1 + math.cos(math.pi * 2 / 4)) / 2
        assert logged(annealed.fork(lr=0.02, max_epochs=4), "lr")[25] == pytest.approx(0.02 * halfway)
        cycled = ns.fit(make(schedule="cycle"), *data, trainer=QUIET, max_epochs=1).wait()
        assert logged(cycled.fork(lr=0.002, max_epochs=5), "lr").max() == pytest.approx(0.002, rel=0.01)
        wider = parent.fork(make(width=24), start)
        assert wider.result().layers[0].out_features == 24
        assert said(wider, "layers.0.bias, layers.0.weight")

    loss = changed.charts()[0]
    assert (loss.forks, loss.lines[0].points[0][0], loss.lines[-1].label) == ([16], 17, f"parent {parent.id}")
