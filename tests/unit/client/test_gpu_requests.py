"""How a request for GPUs is adjusted to the script that will use them."""

from pathlib import Path

import pytest

import notebook_slurm as ns
from notebook_slurm.backends.slurm_tools import commands


@pytest.mark.parametrize(
    ("source", "options", "tasks_and_cpus", "words"),
    [
        ("os.environ['LOCAL_RANK']", {"ntasks_per_node": 1, "gpus_per_node": 4}, (4, 8), "written for torchrun"),
        ("mp.spawn(f); init_process_group()", {"ntasks_per_node": 1, "gpus_per_node": 4}, (1, 32), "stay idle"),
        ("nn.DataParallel(model)", {"ntasks_per_node": 1, "gpus_per_node": 4}, (1, 32), "stay idle"),
        ("os.environ['LOCAL_RANK']", {"ntasks_per_node": 1, "gpus_per_task": "4"}, (1, 32), ""),
    ],
)
def test_a_torchrun_header_gives_a_process_per_gpu(source, options, tasks_and_cpus, words, capsys, monkeypatch):
    monkeypatch.setattr(commands, "is_present", lambda: True)
    Path("train.py").write_text(source)
    ns.script("train.py", nodes=2, cpus_per_task=32, **options, local=False, dry_run=True)
    script, warning = capsys.readouterr()
    assert "--ntasks-per-node={} --cpus-per-task={} ".format(*tasks_and_cpus) in script
    assert words in warning and bool(words) == bool(warning)
