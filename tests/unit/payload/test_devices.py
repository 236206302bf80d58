"""Where a notebook's GPU tensors are placed in the job. No real GPU is needed."""

import io
import pickle
import sys
from pathlib import Path

import pytest
import torch

from notebook_slurm.payload import packing, results
from notebook_slurm.payload.data import devices
from notebook_slurm.payload.data.files import DataFiles
from notebook_slurm.payload.loading.unpickling import Unpickler
from notebook_slurm.resume import gpus
from notebook_slurm.store.folder import RunFolder, Spec

# This device stands in for a GPU that tensors can be moved to.
META = torch.device("meta", 0)


def shipped(work, placement):
    (folder := RunFolder(Path("run").absolute())).create()
    folder.write_spec(Spec("run", "function", "/", "python", versions={"Python": sys.version.split()[0]}))
    packing.dump(work, folder, DataFiles(folder.data))
    return packing.load(folder, {}, placement).work


def test_the_kernels_gpu_tensors_are_placed_once_each_and_keep_their_views(on_gpu):
    whole, asked = on_gpu(torch.arange(6.0), index=1), []
    loaded = shipped([whole, whole[2:], torch.ones(2)], lambda storage, where: asked.append(where) or storage)
    loaded[0][2] = -1
    assert (asked, loaded[1].tolist()) == (["cuda:1"], [-1, 3, 4, 5])


def test_a_gpu_tensor_that_an_earlier_release_pickled_is_placed_too(on_gpu):
    pickled = pickle.dumps(on_gpu(torch.arange(3.0), index=2))
    assert Unpickler(io.BytesIO(pickled)).load().tolist() == [0, 1, 2]
    assert Unpickler(io.BytesIO(pickled), placement=lambda each, _: devices.copy_to(each, META)).load().is_meta


@pytest.mark.parametrize(
    ("count", "tasks", "rank", "saved", "expected"),
    [(4, 4, 3, 0, 3), (4, 4, 1, 2, 1), (4, 1, 0, 2, 2), (4, 2, 1, 1, 3), (1, 1, 0, 7, 0), (1, 2, 1, 0, 0)],
)
def test_each_rank_gets_the_kernels_tensors_on_its_own_gpu(count, tasks, rank, saved, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(tasks))
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    assert devices.own_device(f"cuda:{saved}") == torch.device("cuda", expected)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.float8_e4m3fn, torch.bfloat16, torch.complex64])
def test_every_dtype_travels_to_the_job_and_back(dtype, on_gpu):
    sent = {"small": torch.arange(4.0).to(dtype), "large": on_gpu(torch.ones(2_000_000).to(dtype))}
    results.dump(shipped(sent, devices.on_cpu), Path("result").absolute(), [])
    for name, back in results.load(Path("result"), list, None).items():
        assert (back.dtype, back.device) == (dtype, gpus.CPU)
        assert torch.equal(back.view(torch.uint8), sent[name].view(torch.uint8))
