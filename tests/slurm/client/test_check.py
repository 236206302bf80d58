"""`check` finds the mistakes in a fit before it is queued."""

import os
from pathlib import Path

from tests.support.kernel import LOAD, MODEL_CELL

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
