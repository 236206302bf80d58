"""Models and functions that were given to `torch.compile`."""

import pickle

import pytest
import torch

import notebook_slurm as ns
from tests.training import QUIET, Net, loaders, resumes


def test_compiled_models_are_compiled_in_the_job_and_what_it_saves_on_a_gpu_opens_here():
    from tests.training import Interrupt

    def backend(graph, inputs):
        print("compiled by my backend")
        return graph

    def as_if_on_a_gpu():
        """There is no GPU to test on, so torch is made to tag what it saves as it would there."""
        torch.serialization.register_package(0, lambda storage: "cuda:0", lambda storage, location: None)

    class Compiled(Net):
        def training_step(self, batch):
            return self.layers(batch[0]).pow(2).mean()

        def on_train_epoch_end(self):
            as_if_on_a_gpu()

    compiled = torch.compile(model := Compiled(), backend=backend)
    before = model.layers[0].weight.clone()
    fit = ns.fit(compiled, loaders()[0], trainer=QUIET | {"max_epochs": 1, "callbacks": Interrupt(("train", 0, 4))})

    class Whole(Net):
        def forward(self, x):
            return x + torch.compiler.is_compiling()

    class Plain(torch.nn.Module):
        forward = Whole.forward

    whole, plain, has_run = Whole(), Plain(), torch.compile(Whole(), backend="eager")
    whole.compile(backend="eager", fullgraph=True), plain.compile(backend="eager")
    parts = [whole, plain, has_run, torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")]
    assert [int(part(torch.zeros(()))) for part in parts] == [1] * 4

    def call(parts, tuned):
        outputs = torch.stack([part(torch.zeros(())) for part in parts])
        as_if_on_a_gpu()
        return outputs, tuned.get_compiler_config()["max_autotune"]

    function = ns.submit(call, parts, torch.compile(lambda x: x, mode="max-autotune"))
    outputs, is_tuned = function.result()
    assert (outputs.tolist(), is_tuned) == ([1] * 4, True)
    assert pickle.loads((function.path / "result-1.pkl").read_bytes())[0].is_cpu

    assert fit.result() is model
    assert fit.load(compiled) is compiled
    assert not torch.equal(before, model.layers[0].weight)
    assert resumes(fit) == ["resumed exactly at step 5"]
    assert "compiled by my backend" in fit.logs()
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(fit.checkpoints[-1], weights_only=False)
