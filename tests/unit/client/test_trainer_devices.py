"""How a Trainer's devices and the job's options are reconciled."""

from pathlib import Path

import pytest

from notebook_slurm import UsageError
from notebook_slurm.client.submit.checks.trainer_devices import reconcile
from notebook_slurm.config import options
from notebook_slurm.config import settings as files
from notebook_slurm.config.layout import plan


@pytest.mark.parametrize(
    ("trainer", "call", "nodes_tasks_gpus"),
    [
        ({}, {}, (1, 1, 0)),
        ({}, {"gpus": 4, "nodes": 2}, (2, 2, 2)),
        ({}, {"gres": "gpu:a100:2"}, (1, 2, 2)),
        ({}, {"ntasks": 4, "nodes": 2}, (2, 2, 0)),
        ({"devices": 2, "num_nodes": 2}, {}, (2, 2, 0)),
        ({"devices": [0, 1], "accelerator": "gpu"}, {"nodes": 2}, (2, 2, 2)),
        ({"accelerator": "gpu"}, {}, (1, 1, 1)),
        ({"devices": 2, "num_nodes": 2}, {"gpus": 4}, (2, 2, 2)),
        ({"devices": "auto"}, {"gpus_per_task": 1, "ntasks_per_node": 2}, (1, 2, 2)),
    ],
)
def test_the_trainer_and_the_options_fill_each_other_in(trainer, call, nodes_tasks_gpus):
    layout = plan(reconcile(trainer, options.parse(call | {"local": False})), "fit")
    assert (layout.nodes, layout.tasks_per_node, layout.gpus_per_node) == nodes_tasks_gpus


@pytest.mark.parametrize(
    ("trainer", "call"),
    [
        ({"devices": 1}, {"gpus": 4}),
        ({"devices": 1}, {"ntasks_per_node": 4}),
        ({"num_nodes": 2}, {"nodes": 1}),
        ({"accelerator": "cpu"}, {"gpus": 1}),
    ],
)
def test_a_conflict_with_the_trainer_is_refused(trainer, call):
    with pytest.raises(UsageError, match="The Trainer has"):
        reconcile(trainer, options.parse(call))


def test_the_trainer_wins_over_defaults():
    Path(files.FILE_NAME).write_text('gpus = "a100:4"')
    assert plan(reconcile({"devices": 2}, {}), "fit").gpus == 2
    assert plan(reconcile({"accelerator": "cpu"}, {}), "fit").gpus == 0
