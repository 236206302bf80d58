import pytest

from notebook_slurm.client.submit.checks.gpu_requests import with_a_task_per_gpu
from notebook_slurm.config import flags
from notebook_slurm.config.layout import Layout, plan


@pytest.mark.parametrize(
    ("request_", "named", "replacement", "gpu_type"),
    [
        ("--gpus-per-node 4", "--gpus-per-node", "--gpus-per-task 4", ""),
        ("--gpus a100:8", "--gpus", "--gpus-per-task a100:4", "a100"),
        ("--gres gpu:4", "the GPUs in --gres", "--gpus-per-task 4", ""),
    ],
)
def test_the_advice_for_one_process_with_all_gpus_works(request_, named, replacement, gpu_type, capsys):
    def layout_for(gpus):
        options = flags.parse(f"-N 2 --ntasks-per-node 1 {gpus}".split())[1]
        return plan(with_a_task_per_gpu("os.environ['LOCAL_RANK']", options), "script")

    layout_for(request_)
    assert f"replace {named} with {replacement}." in capsys.readouterr().err
    assert layout_for(replacement) == Layout(2, 1, 4, gpu_type)
    assert not capsys.readouterr().err
