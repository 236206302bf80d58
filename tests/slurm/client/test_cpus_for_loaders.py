"""The CPUs that a fit asks for, compared with its loaders' workers."""

import lightning as L
import pytest

import notebook_slurm as ns
from tests.training import QUIET, Net, loaders, said, submit_fit


@pytest.mark.parametrize(
    ("workers", "options", "cpus"), [(1, {}, 2), (8, {}, 2), (0, {}, None), (8, {"cpus_per_task": 1}, 1)]
)
def test_a_gpu_fit_asks_for_its_loaders_cpus_up_to_a_gpus_share_of_the_node(cluster, workers, options, cpus):
    class Data(L.LightningDataModule):
        def __init__(self, num_workers):
            super().__init__()
            self.save_hyperparameters()

    for data in (loaders(num_workers=workers), [Data(workers)]):
        run = ns.fit(Net(), *data, trainer=QUIET | {"max_epochs": 1}, gpus=2, hold=True, **options)
        assert run.tracker.history.submission.options.get("cpus_per_task") == cpus


def test_the_history_says_when_workers_outnumber_cpus(cluster):
    run = submit_fit(lambda: (Net(), loaders(num_workers=2), {"max_epochs": 1})).wait()
    assert said(run, "each task has 1 CPU for training and 2 loader workers")
