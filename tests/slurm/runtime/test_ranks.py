"""How a job's ranks are laid out and find each other."""

import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import notebook_slurm as ns
from tests.support.work import environment
from tests.training import Net, assert_same_weights, loaders, plain_ddp_fit, said, submit_fit


def test_ranks_meet_though_the_usual_ports_are_taken_and_the_job_is_named_bash(cluster):
    def build():
        return Net(), loaders(), {"max_epochs": 1}

    squat = "import socket, sys; s = [socket.create_server(('', p)) for p in (29500, 29400, 12910)]; sys.stdin.read()"
    squatter = subprocess.Popen([*cluster.on("n1"), sys.executable, "-c", squat], stdin=subprocess.PIPE)
    try:
        expected = plain_ddp_fit(build, nodes=2).result()
        run = submit_fit(lambda: (*build()[:2], {"max_epochs": 1, "num_nodes": 2}), job_name="bash")
        assert_same_weights(run.result(), expected)
    finally:
        squatter.communicate()
    assert said(run, "attempt 1 on n[1-2]")
    assert run.step == 6


def test_a_fit_gets_one_task_per_gpu_and_every_task_sees_its_nodes_gpus(cluster):
    Path("look.py").write_text("import os; print('sees', os.environ['CUDA_VISIBLE_DEVICES'], os.environ['WORLD_SIZE'])")
    assert ns.script("look.py", gpus=4, nodes=2).wait().logs().count("sees 0,1 4") == 4
    assert ns.submit(environment(), gpus=2).result()["WORLD_SIZE"] == "1"


def test_back_to_back_distributed_runs_never_clash(cluster):
    def add():
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        return int(total), os.environ["MASTER_PORT"]

    runs = [ns.submit(add, nodes=2) for _ in range(2)]
    totals, ports = zip(*(run.result() for run in runs), strict=True)
    assert totals == (2, 2)
    assert len(set(ports)) == 2
