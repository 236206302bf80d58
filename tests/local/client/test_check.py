"""`check` finds the mistakes in work other than a fit."""

import os
from pathlib import Path

import pytest

import notebook_slurm as ns
from tests.training import Net, loaders


def test_check_loads_other_work_without_running_it_and_tries_one_trial_of_a_sweep(capsys):
    from ray import tune

    class Unsaveable(Net):
        def on_load_checkpoint(self, checkpoint):
            raise KeyError(f"width {self.hparams.width}")

    with pytest.raises(ns.RunFailed, match="The check failed: KeyError: 'width 5'"):
        ns.tune(Unsaveable, {"width": tune.grid_search([5, 6])}, data=loaders(), max_epochs=1, check=True)
    Path("train.py").write_text("'About.'\nimport os\nimport no_such_module\nos.mkdir('ran')")
    with pytest.raises(ns.RunFailed, match=r"(?s)No module named 'no_such_module'.*line 3"):
        ns.script("train.py", check=True)
    assert os.listdir() == ["train.py"]
    assert ns.submit(os.mkdir, "once", check=True).wait().state == "completed"
    assert "it was not called" in capsys.readouterr().out
