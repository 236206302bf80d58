"""How a sweep's trials get their GPUs. No real GPU is needed."""

import os
import subprocess
import sys
from pathlib import Path

import torch

import notebook_slurm as ns


def test_trials_get_new_processes_once_an_import_has_started_the_driver(cluster, library_that_starts_the_driver):
    Path("trials.py").write_text(
        "import os, eager\ndef trial(config):\n    return {'is_own': int(eager.STARTED_IN == os.getpid())}"
    )
    code = "import trials, notebook_slurm as ns; ns.tune(trials.trial, name='eager').wait()"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert list(ns.attach("eager").trials["is_own"]) == [1]


def test_a_sweep_on_amd_gpus_with_a_tensor_from_the_kernels_gpu(cluster, on_gpu):
    table = on_gpu(torch.ones(3))
    # This notes which process would have moved the tensor to a GPU.
    Path("site-packages").mkdir()
    Path("site-packages/sitecustomize.py").write_text("""
import os
from notebook_slurm.payload.data import devices
def own_device(location, real=devices.own_device):
    os.environ["PLACED_BY"] = str(os.getpid())
    return real(location)
devices.own_device = own_device
""")

    def trial(config):
        names = ("HIP_VISIBLE_DEVICES", "PYTORCH_NVML_BASED_CUDA_CHECK", "SLURM_SCRATCH")
        print("sees", *map(os.environ.get, names), os.environ["PLACED_BY"] == str(os.getpid()), table.tolist())

    setup = [f"export SLURM_SCRATCH=/fast PYTHONPATH={Path('site-packages').absolute()}"]
    only_rocr = "env -u CUDA_VISIBLE_DEVICES -u PYTORCH_NVML_BASED_CUDA_CHECK ROCR_VISIBLE_DEVICES=3"
    sweep = ns.tune(trial, gpus=1, setup=setup, wrapper=only_rocr).wait()
    assert "sees 0 1 /fast True [1.0, 1.0, 1.0]" in sweep.logs()
