"""How the states of a fit's ranks are gathered and saved."""

import torch
from torch import nn

import notebook_slurm as ns
from notebook_slurm.resume import gpus, verify
from tests.training import Interrupt, Manual, assert_same_weights, loaders, plain_ddp_fit, submit_fit


def test_what_the_ranks_have_in_common_is_saved_once():
    class Wide(Manual):
        def __init__(self):
            super().__init__()
            self.layers[0] = nn.Sequential(nn.Linear(8, 20_000), nn.Linear(20_000, 16))

    def build():
        return Wide(), loaders(), {"max_epochs": 1}

    run = submit_fit(build, Interrupt(("train", 0, 0), pauses=True), ntasks=3).wait()
    saved = torch.load(run.checkpoints[0])
    run.resume()
    assert_same_weights(run.result(), plain_ddp_fit(build, ntasks=3).result())
    gradients = sum(each.nbytes for each in saved["state_dict"].values())
    assert gradients < sum(piece.nbytes for piece in saved["notebook_slurm"]["pieces"].values()) < 1.2 * gradients


def test_states_are_gathered_beside_the_training_process_group():
    def gather():
        import torch.distributed as dist

        from notebook_slurm.frameworks.lightning.saving import rank_states

        dist.init_process_group("cuda:gloo")  # as NCCL does, it refuses tensors on the CPU
        entry = rank_states.collect(verify.to_bytes(dist.get_rank()), dist.get_rank(), 2, every_rank_writes=False)
        ranks = range(2) if dist.get_rank() == 0 else []
        return [verify.load(rank_states.of_rank({rank_states.KEY: entry}, rank), gpus.CPU) for rank in ranks]

    assert ns.submit(gather, ntasks=2).result() == [0, 1]
