"""What is said and refused before a sweep is queued."""

import sys

import pytest
from ray import tune

import notebook_slurm as ns
from notebook_slurm.config.trial_slots import Slots
from tests.training import Net, loaders


@pytest.mark.parametrize(
    ("slots", "text"),
    [
        (
            (1, 32, 1, 4, None),
            "32 CPUs and 1 GPU, trials of 4 CPUs and 1 GPU: 1 at a time, 28 CPUs idle; `--trial-gpus 0.125` gives 8",
        ),
        ((2, 8, 4, None, None), "16 CPUs and 8 GPUs, trials of 2 CPUs and 1 GPU: 8 at a time"),
        ((1, 8, 4, 4, None), "8 CPUs and 4 GPUs, trials of 4 CPUs and 2 GPUs: 2 at a time"),
        ((1, 2, 4, 1, 1), "2 CPUs and 4 GPUs, trials of 1 CPU and 1 GPU: 2 at a time, 2 GPUs idle; `-c 4` gives 4"),
        ((2, 5, 0, 2, None), "10 CPUs, trials of 2 CPUs: 4 at a time, 2 CPUs idle"),
    ],
)
def test_it_says_what_will_run_at_once(slots, text):
    assert Slots.of(*slots).describe() == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"trial_cpus": 8, "cpus_per_task": 4}, "A trial needs 8 CPUs, but a node has 4 CPUs. Ask for -c 8"),
        ({"trial_gpus": 1, "cpus_per_task": 4}, "needs 4 CPUs and 1 GPU, but a node has 4 CPUs. Ask for --gpus 1"),
        ({"scheduler": "asha"}, "--metric val_loss --mode min"),
        ({"scheduler": "optuna", "metric": "val_loss", "mode": "min"}, "--search optuna"),
        ({"metric": "a", "mode": "up"}, "min or max"),
        ({"stop": 5}, "stop is a dict"),
        ({"scheduler": tune.schedulers.ASHAScheduler(metric="a", mode="max"), "mode": "min"}, "say it once"),
        ({"samples": 0}, "samples takes a whole number"),
        ({"max_epochs": 3}, "go with a LightningModule class"),
    ],
)
def test_mistakes_are_refused_before_queueing(arguments, message):
    with pytest.raises(ns.UsageError, match=message):
        ns.tune(lambda config: 1, {"x": tune.uniform(0, 1)}, dry_run=True, **arguments)


def test_a_key_that_the_constructor_lacks_and_a_missing_ray_are_named(monkeypatch):
    with pytest.raises(ns.UsageError, match=r"Net has no argument widht\. Did you mean width\?"):
        ns.tune(Net, {"widht": 3}, data=loaders(), dry_run=True)
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ns.UsageError, match=r'pip install ".\[tune\]"'):
        ns.tune(print, dry_run=True)
