"""Forks of a fit."""

import math
from pathlib import Path

import pytest
import torch

import notebook_slurm as ns
from tests.support.cluster import until
from tests.training import QUIET, Net, assert_same_weights, loaders, said, seeded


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
