"""Whether work goes to Slurm or runs on this machine."""

import pytest

import notebook_slurm as ns
from notebook_slurm import UsageError
from notebook_slurm.backends import choosing


@pytest.mark.parametrize(
    ("given", "sign"),
    [({"partition": "gpu"}, "--partition is set"), ({"gpus": 4}, "this machine has none"), ({}, "belongs to a Slurm")],
)
def test_work_for_a_cluster_does_not_run_here_because_sbatch_is_missing(given, sign, monkeypatch, capsys):
    monkeypatch.delenv("NOTEBOOK_SLURM_LOCAL")
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setenv("SLURM_CONF", "/nowhere/slurm.conf")
    monkeypatch.setattr(choosing, "_GPU_DEVICE_FILES", ["/nowhere/gpu*"])
    with pytest.raises(UsageError, match=f"no working sbatch on PATH, but .*{sign}.*--local"):
        ns.submit(print, **given)
    ns.submit(print, **given, local=True, dry_run=True)
    assert "#SBATCH" not in capsys.readouterr().out
