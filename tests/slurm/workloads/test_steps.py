"""Work that does not use Lightning: `job.steps`, scripts written for torchrun, and the user's signals."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

import notebook_slurm as ns
from notebook_slurm import job
from tests.support.cluster import sh, until
from tests.training import assert_same_weights, resumes, said


def loop():
    def train(steps):
        model = torch.nn.Sequential(torch.nn.Linear(4, 300), torch.nn.Dropout(0.3), torch.nn.Linear(300, 1))
        wrapped = model
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            torch.distributed.init_process_group("gloo")
            torch.manual_seed(torch.distributed.get_rank())
            wrapped = torch.nn.parallel.DistributedDataParallel(model)
        optimizer, losses = torch.optim.Adam(model.parameters()), []
        for _ in job.steps(steps, model=wrapped, optimizer=optimizer, losses=losses):
            loss = wrapped(torch.randn(8, 4)).pow(2).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            job.log(loss=loss)
            time.sleep(0.1 * os.path.exists("brake"))
        return model.state_dict(), losses

    return train


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_loop_resumes_exactly(ranks):
    torch.manual_seed(0)
    weights, losses = ns.submit(loop(), 500, ntasks=ranks).result()
    Path("brake").touch()
    torch.manual_seed(0)
    run = ns.submit(loop(), 500, ntasks=ranks)
    until(lambda: run.step > 2)
    assert "model" in torch.load(run.checkpoint(), weights_only=False)["objects"]
    run.requeue()
    until(lambda: resumes(run))
    run.stop()
    assert run.result()[1] == losses[: run.step]
    Path("brake").unlink()
    run.resume()
    assert_same_weights(run.result()[0], weights)
    assert run.result()[1] == losses == list(run.metrics["loss"])
    assert [line.startswith("resumed exactly") for line in resumes(run)] == [True, True]


SEARCH = """
import json, os, signal, sys, time
import torch, torch.distributed as dist
from notebook_slurm import job

signal.signal(signal.SIGUSR1, lambda *_: print("my handler ran"))
dist.init_process_group("gloo")
reached = []
for rate in map(float, sys.argv[1:]):
    weight = torch.zeros(1)
    for step in job.steps(10_000, weight=weight):
        dist.all_reduce(update := torch.full((1,), rate))
        weight += update
        job.log(rate=rate)
        time.sleep(0.02)
        if job.received("USR1"):
            break
    reached.append(float(weight))
print("reached", json.dumps(reached))
"""


def test_a_search_on_two_ranks_skips_to_its_next_configuration_on_usr1(tracked_cluster):
    Path("search.py").write_text(SEARCH)
    run = ns.script("search.py", 1, 2, 4, nodes=2)

    def trying(rate):
        until(lambda: run.latest().get("rate") == rate)

    trying(1)
    assert run.signal("usr1") == "USR1 sent to its handler on rank 0, 1"
    trying(2)
    run.requeue()
    until(lambda: resumes(run))
    assert run.signal(signal.SIGUSR1, rank=1) == "USR1 sent to its handler on rank 1"
    trying(4)
    sh("scancel", "--signal=USR1", run.job_id)
    assert run.wait().state == "completed"
    first, second = (json.loads(run.logs(rank).partition("reached")[2].splitlines()[0]) for rank in (0, 1))
    assert first == second == [2 * rate * count for rate, count in run.metrics.groupby("rate").size().items()]
    assert [run.logs(rank).count("my handler ran") for rank in (0, 1)] == [2, 3]


def test_a_script_gets_what_torchrun_would_give_it(cluster):
    Path("code").mkdir()
    Path("code/beside.py").write_text("VALUE = 5")
    Path("code/look.py").write_text("""
import json, os, sys, beside
names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE ROLE_RANK ROLE_WORLD_SIZE ROLE_NAME"
seen = {name: os.environ[name] for name in names.split() + ["OMP_NUM_THREADS", "TORCHELASTIC_RESTART_COUNT"]}
with open(f"{os.environ['OUT']}-{os.environ['RANK']}", "w") as file:
    json.dump([seen, sys.argv, __name__, __file__, beside.VALUE], file)
sys.exit(0)
""")
    arguments = ["code/look.py", "--time", "a b"]
    sh("env", "OUT=theirs", sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *arguments)
    sh("env", "OUT=ours", "nbslurm", "run", "--wait", "--ntasks-per-node", 2, *arguments)
    for rank in (0, 1):
        assert Path(f"ours-{rank}").read_text() == Path(f"theirs-{rank}").read_text()


@pytest.mark.slow
def test_a_signal_with_no_handler_is_recorded_and_harmless():
    Path("idle.py").write_text("import os, time\nprint('begun')\nwhile not os.path.exists('go'): time.sleep(0.05)")
    run = ns.script("idle.py")
    until(lambda: "begun" in run.logs())
    for name in ("USR1", "HUP", "INT"):
        run.signal(name)
        assert said(run, f"{name} sent; the work has no handler")
    for name in ("TERM", "USR2", "KILL", "nonsense"):
        with pytest.raises(ns.UsageError, match="Name a signal"):
            run.signal(name)
    Path("go").touch()
    assert run.wait().state == "completed"


SAVES_ITSELF = """
import os, pathlib, signal, sys, time

saved = pathlib.Path("count")
count = int(saved.read_text()) if saved.exists() else 0
print("begun at", count)

def save(*_):
    time.sleep(1.5)
    saved.write_text(str(count))
    print("saved", count)
    if os.path.exists("exit"):
        sys.exit(0)

signal.signal(signal.SIGUSR1, save)
print("ready")
while not os.path.exists("go"):
    count += 1
    time.sleep(0.05)
"""


def test_a_script_that_saves_in_its_own_handler(tracked_cluster):
    Path("saves.py").write_text(SAVES_ITSELF)
    run = ns.script("saves.py", save_signal="USR1", save_grace="1s")

    def ready(attempts):
        until(lambda: run.logs().count("ready") == attempts)
        if attempts > 1:
            assert f"begun at {Path('count').read_text()}\n" in run.logs()

    ready(1)
    assert run.checkpoint() is None
    assert Path("count").exists()
    run.requeue()
    ready(2)
    sh("scancel", "--signal=USR2", run.job_id)
    ready(3)
    Path("exit").touch()
    sh("scontrol", "requeue", run.job_id)
    tracked_cluster.lift_hold(run.job_id)
    ready(4)
    run.checkpoint()
    ready(5)
    assert run.logs().count("\nsaved") == 5
    Path("go").touch()
    assert run.wait().state == "completed"


@pytest.mark.slow
def test_work_that_cannot_save_is_not_requeued_at_the_limit():
    run = ns.submit(time.sleep, 600, time="3s").wait()
    assert (run.state, run.attempt) == ("failed", 1)
    assert run.summary().reason == "time limit, with no way to save"
