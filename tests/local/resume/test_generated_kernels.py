"""What the history claims for a resume after `torch.compile` has generated kernels."""

import os
import signal

import torch

import notebook_slurm as ns
from notebook_slurm import job
from tests.support.cluster import until
from tests.training import resumes


def test_generated_kernels_are_never_called_exact():
    def loop():
        from notebook_slurm.runtime.worker import link

        # As inductor counts a graph that it has compiled, which takes a C++ compiler and half a minute.
        torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"] += 1
        for step in job.steps(2):
            if step == 0:
                os.kill(os.getpid(), signal.SIGUSR2)
                until(lambda: link.current._gates._orders)

    assert resumes(ns.submit(loop).wait()) == [
        "resumed at step 1, perhaps not exactly: torch.compile may choose other kernels than it had before"
    ]
