"""A fit's own callbacks, loggers and metrics work in the job."""

from pathlib import Path

import torch

import notebook_slurm as ns
from tests.training import loaders


def test_every_logged_metric_arrives_and_the_users_callbacks_and_loggers_work():
    import pytorch_lightning as pl

    class Old(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = None

        def setup(self, stage):
            self.layer = torch.nn.Linear(8, self.trainer.max_epochs)

        def training_step(self, batch, index):
            self.log("hidden", float(index), logger=False)
            if index == 3:
                self.log("rare", 7.0)
            return self.layer(batch[0]).mean()

        def validation_step(self, batch, index, dataloader_idx):
            self.log("which", float(dataloader_idx))

        def on_train_epoch_end(self):
            self.log("at_end", 9.0)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.25)

    train, validation = loaders()
    monitor = pl.callbacks.LearningRateMonitor()
    trainer = pl.Trainer(max_epochs=1, logger=pl.loggers.CSVLogger("mine"), callbacks=monitor, log_every_n_steps=6)
    trainer.callbacks.append(pl.callbacks.LambdaCallback(on_train_end=lambda *_: print("my callback")))
    run = ns.fit(Old(), train, [validation, validation], trainer=trainer).wait()
    metrics = {name: column.dropna().to_dict() for name, column in run.metrics.set_index("step").items()}
    assert metrics.pop("hidden") == {step + 1: step for step in range(12)}
    assert set(metrics.pop("lr-SGD").values()) == {0.25}
    assert metrics == {
        "rare": {4: 7},
        "which/dataloader_idx_0": {12: 0},
        "which/dataloader_idx_1": {12: 1},
        "at_end": {12: 9},
    }
    assert "my callback" in run.logs()
    assert torch.equal(run.result().layer.bias, torch.load(run.checkpoints[-1])["state_dict"]["layer.bias"])
    assert "at_end" in Path("mine/lightning_logs/version_0/metrics.csv").read_text()
