"""Pausing, stopping, resuming, moving and resizing a run."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lightning as L
import pytest
import torch

import notebook_slurm as ns
from tests.support.cluster import sh, until
from tests.support.fits import assert_exact, simple, training
from tests.training import Brake, Net, plain_fit, resumes, submit_fit


def test_pause_stop_and_resume_keep_one_history(backend):
    brake = Brake()
    run = training(submit_fit(simple, brake))
    run.pause()
    with pytest.raises(ns.RunFailed, match="is paused"):
        run.result()
    run.resume()
    training(run, 2).requeue()
    training(run, 3).stop()
    assert run.state == "stopped"
    assert run.result().layers[1].num_batches_tracked == run.step
    run.resume()
    training(run, 4).cancel()
    assert run.state == "cancelled"
    brake.release()
    run.resume()
    assert_exact(run, plain_fit(simple), 4)


def test_a_waiting_run_can_be_paused_and_moved(cluster):
    run = ns.submit(lambda: os.environ["SLURM_JOB_PARTITION"], hold=True)
    run.pause()
    assert (run.state, cluster.jobs()) == ("paused", [])
    run.resume()
    with pytest.raises(ns.SlurmError, match="invalid partition"):
        run.requeue(partition="nope")
    assert run.state == "pending"
    run.requeue(partition="debug", hold=False)
    assert run.result() == "debug"


def test_resizing_continues_correctly_and_says_so(cluster):
    class Records(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            with Path(f"epoch-{trainer.current_epoch}").open("a") as file:
                file.write("".join(f"{float(value)}\n" for value in batch[0][:, 0]))

    def build():
        data = torch.utils.data.TensorDataset(torch.randn(1600, 8), torch.zeros(1600).long())
        return Net(), [torch.utils.data.DataLoader(data, batch_size=8, shuffle=True)], {"max_epochs": 1}

    brake = Brake()
    run = training(submit_fit(build, brake, Records(), nodes=2))
    first_job = run.job_id
    run.requeue(nodes=1, partition="debug")
    brake.release()
    assert run.wait().state == "completed"
    assert run.job_id != first_job
    assert "not exactly: the number of processes changed from 2 to 1" in resumes(run)[0]
    seen = Path("epoch-0").read_text().split()
    assert len(seen) == 1600


def test_two_requeues_at_once_both_take_effect(cluster):
    run = ns.submit(print, hold=True)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda options: run.requeue(**options), [{"time": "30m"}, {"mem": "300M"}]))
    until(lambda: cluster.jobs() == [run.job_id])
    assert sh("squeue", "-h", "-j", run.job_id, "-o", "%l %m") == "30:00 300M"
