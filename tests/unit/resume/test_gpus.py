"""Saving and restoring state that lives on a GPU. No real GPU is needed."""

import types

import pytest
import torch
from torch import nn

from notebook_slurm.resume import gpus, verify
from notebook_slurm.workloads.steps.named_objects import NamedObjects

# This device stands in for a GPU that tensors can be moved to.
META = torch.device("meta", 0)


def test_a_resume_puts_what_was_on_a_gpu_on_this_ranks_and_leaves_the_rest(on_gpu):
    frozen = verify.to_bytes({"was on a GPU": on_gpu(torch.ones(3), index=5), "was not": torch.ones(3)})
    assert {name: each.device.type for name, each in verify.load(frozen, META).items()} == {
        "was on a GPU": "meta",
        "was not": "cpu",
    }
    for device in (gpus.CPU, torch.device("cpu", 0)):  # the second is copied to as a GPU is, and keeps the values
        assert verify.load(frozen, device)["was on a GPU"].tolist() == [1, 1, 1]


def test_a_loop_saves_the_generator_of_its_objects_device(monkeypatch):
    state = {"now": torch.tensor([1], dtype=torch.uint8)}
    backend = types.SimpleNamespace(
        get_rng_state=lambda device: state["now"], set_rng_state=lambda saved, device: state.update(now=saved)
    )
    monkeypatch.setattr(torch, "meta", backend, raising=False)
    monkeypatch.setattr(gpus, "is_gpu", lambda device: device.type == "meta")
    objects = NamedObjects({"model": nn.Linear(2, 2, device="meta")})
    saved = objects.capture()
    state["now"] = torch.tensor([2], dtype=torch.uint8)
    objects.restore(saved)
    assert state["now"].tolist() == [1]


def test_a_loop_saves_a_model_that_is_partly_offloaded():
    objects = NamedObjects({"model": nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, device="meta"))})
    assert objects.devices() == [gpus.CPU]
    assert objects.restore(verify.load(verify.to_bytes(objects.capture()), gpus.CPU)) == []


@pytest.mark.parametrize(("layers", "dropout", "is_doubted"), [(2, 0.1, True), (2, 0, False)])
def test_cudnns_dropout_is_never_called_exact(layers, dropout, is_doubted, monkeypatch):
    monkeypatch.setattr(gpus, "devices_of", lambda objects: [torch.device("cuda", 0)])
    monkeypatch.setattr(gpus.torch_private, "has_generated_kernels", lambda: False)
    said = verify.describe_resume(7, [], gpus.unsaveable_state([nn.Sequential(nn.LSTM(2, 2, layers, dropout=dropout))]))
    assert said.startswith("resumed at step 7, perhaps not exactly: cuDNN" if is_doubted else "resumed exactly")
