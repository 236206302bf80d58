"""Which checkpoint a run resumes from, also after a save has failed."""

import os
import signal

import lightning as L
import pytest
import torch

import notebook_slurm as ns
from tests.support.cluster import sh, until
from tests.support.fits import assert_exact, simple, training
from tests.training import Brake, Interrupt, Net, assert_same_weights, loaders, plain_fit, resumes, said, submit_fit


def test_sigkill_during_a_save_and_a_damaged_checkpoint(tracked_cluster, tmp_path):
    die = tmp_path / "die"  # where no host caches that it is missing

    class Dies:
        def __reduce__(self):
            os.kill(os.getpid(), signal.SIGKILL)

    class DiesInSave(L.Callback):
        def on_save_checkpoint(self, trainer, module, checkpoint):
            if die.exists():
                die.unlink()
                checkpoint["last"] = Dies()

    brake = Brake()
    run = training(submit_fit(simple, brake, DiesInSave()))
    good, newest = run.checkpoint(), run.checkpoint()
    die.touch()
    with pytest.raises(ns.UsageError, match="the run is failed"):
        run.checkpoint()
    assert sorted((run.path / "checkpoints").iterdir()) == sorted([good, newest])
    content = bytearray(newest.read_bytes())
    content[content.index(torch.load(newest)["state_dict"]["layers.0.weight"].numpy().tobytes())] ^= 1
    newest.write_bytes(content)
    brake.release()
    run.resume()
    assert_exact(run, plain_fit(simple), 1)
    assert said(run, "is damaged (its checksum is wrong)")
    assert resumes(run)[0].endswith(f" {good.name.split('-')[1]}")


def test_a_full_disk(tracked_cluster):
    def build():
        return Net(width=20_000), loaders(), {"max_epochs": 20}

    brake, filler = Brake(), tracked_cluster.small / "filler"
    run = training(submit_fit(build, brake, root=tracked_cluster.small))
    run.checkpoint()
    space = os.statvfs(tracked_cluster.small)
    filler.write_bytes(bytes(space.f_bavail * space.f_bsize - 500_000))
    with pytest.raises(ns.UsageError, match="No space left"):
        run.checkpoint()
    with pytest.raises(ns.UsageError, match=r"No space left.*training goes on"):
        run.pause()
    sh("scontrol", "requeue", run.job_id)
    until(lambda: len(said(run, "the previous checkpoint stands")) == 3)
    filler.unlink()
    brake.release()
    tracked_cluster.lift_hold(run.job_id)
    assert_exact(run, plain_fit(build), 1)
    assert resumes(run)[0].endswith(f" {run.checkpoints[0].name.split('-')[1]}")


def test_only_the_runs_own_newest_checkpoint_is_resumed(tracked_cluster):
    trainer = L.Trainer(max_epochs=1, logger=False)
    trainer.fit(Net(), *loaders())
    trainer.save_checkpoint("hpc_ckpt_1.ckpt")

    def build():
        return Net(), loaders(), {"max_epochs": 2, "default_root_dir": os.getcwd()}

    stray = submit_fit(build)
    given = submit_fit(build, Interrupt(("train", 1, 3)), ckpt_path="hpc_ckpt_1.ckpt")
    assert_same_weights(stray.result(), plain_fit(build))
    assert resumes(given.wait()) == ["resumed exactly at step 16"]
    assert list(given.metrics["step"]) == list(range(13, 25))
