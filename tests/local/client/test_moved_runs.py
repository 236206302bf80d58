"""A run's folder works after it is moved or copied, and its data files are neither purged early nor used if wrong."""

import os
import shutil
import time
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch

import notebook_slurm as ns
from notebook_slurm.lifecycle.events import Submission
from notebook_slurm.payload import packing, versions
from notebook_slurm.payload.data import files, stamps
from notebook_slurm.store.folder import RunFolder, Spec
from tests.support.cluster import until
from tests.training import QUIET, Net, assert_same_weights, loaders

LARGE = np.arange(300_000.0)
MANY_SMALL = [np.full(100_000, float(value)) for value in range(12)]
SIXTY_DAYS_AGO = time.time() - 60 * 86400


def packed(work, name="run"):
    folder = RunFolder(Path("root", name).absolute())
    folder.create()
    folder.write_spec(Spec(name, "function", os.getcwd(), "python", versions=versions.of([])))
    packing.dump(work, folder, files.DataFiles(folder.data))
    return folder


def unpacked(folder):
    return packing.load(folder, {}).work


def overwrite(folder):
    for path in folder.data.iterdir():
        path.chmod(0o600)
        path.write_bytes(bytes(path.stat().st_size))
        path.chmod(0o400)


@pytest.mark.parametrize("work", [LARGE, MANY_SMALL], ids=["large", "packed"])
class TestDataFiles:
    def test_a_copy_of_the_folder_has_its_data(self, work):
        shutil.copytree(packed(work).path, "kept/copy", copy_function=shutil.copy)
        shutil.rmtree("root")
        assert np.array_equal(unpacked(RunFolder(Path("kept/copy"))), work)

    def test_a_run_keeps_its_data_when_the_roots_is_deleted(self, work):
        folder = packed(work)
        shutil.rmtree(folder.data)
        assert np.array_equal(unpacked(folder), work)

    def test_an_old_file_is_reused_with_a_fresh_time(self, work):
        paths = list(packed(work).data.iterdir())
        inodes = [path.stat().st_ino for path in paths]
        for path in paths:
            os.utime(path, (SIXTY_DAYS_AGO, SIXTY_DAYS_AGO))
        packed(work, "second")
        assert [path.stat().st_ino for path in paths] == inodes
        assert all(time.time() - path.stat().st_mtime < 86400 for path in paths)

    def test_an_overwritten_file_is_refused(self, work):
        overwrite(folder := packed(work))
        with pytest.raises(ns.UsageError, match="has been overwritten"):
            unpacked(folder)

    def test_an_overwritten_file_is_written_again_for_all_runs(self, work):
        overwrite(first := packed(work))
        assert np.array_equal(unpacked(packed(work, "second")), work)
        assert np.array_equal(unpacked(first), work)


def test_a_file_is_stamped_where_times_are_whole_seconds(monkeypatch):
    (path,) = packed(LARGE).data.iterdir()
    set_times = os.utime
    monkeypatch.setattr(os, "utime", lambda path, ns: set_times(path, tuple(each // 10**9 for each in ns)))
    stamps.stamp(path, path.name)
    assert (path.stat().st_mtime_ns % 10**9, stamps.is_stamped(path, path.name)) == (0, True)


def test_a_run_without_links_finds_its_data_in_the_root_that_it_was_submitted_to():
    folder = packed(LARGE)
    shutil.rmtree(files.links_folder(folder))
    fields = {"host": "login", "nodes": 1, "tasks": 1, "gpus": 0, "continues": None}
    folder.add_request(Submission(number=1, options={"root": "root"}, **fields))
    assert np.array_equal(unpacked(RunFolder(folder.path.rename("moved").absolute())), LARGE)


@pytest.mark.slow
def test_a_run_that_is_moved_out_of_its_root_resumes():
    def add_up(table):
        if not os.path.exists("go"):
            raise RuntimeError("not yet")
        return table.sum()

    run = ns.submit(add_up, LARGE).wait()
    moved = run.path.rename(Path("my best run").absolute())
    shutil.rmtree("slurm_runs")
    Path("go").touch()
    (run := ns.attach(moved)).resume()
    assert run.result() == LARGE.sum()


@pytest.mark.slow
def test_a_finished_fit_gives_its_weights_from_another_place():
    model = Net()
    model.table = LARGE
    keeps_best = {"enable_checkpointing": True, "callbacks": [L.pytorch.callbacks.ModelCheckpoint(monitor="val_loss")]}
    run = ns.fit(model, *loaders(), trainer=QUIET | keeps_best | {"max_epochs": 2})
    last, best = run.result().state_dict(), run.load(Net(), "best").state_dict()
    shutil.copytree(run.path, "kept/my best run")
    copy = ns.attach("kept/my best run")
    assert copy.outputs.find("best").is_relative_to(copy.path)
    shutil.rmtree("slurm_runs")
    assert_same_weights(copy.result(), last)
    assert_same_weights(copy.load(checkpoint="best"), best)

    shutil.copytree(copy.path, "kept/purged", ignore=shutil.ignore_patterns("data"))
    with pytest.raises(ns.UsageError, match=r"call run\.load\(model\)"):
        ns.attach("kept/purged").result()
    assert_same_weights(ns.attach("kept/purged").load(Net()), last)


@pytest.mark.slow
def test_a_moved_fit_resumes_and_keeps_its_best_checkpoint_in_its_folder():
    class GetsWorse(Net):
        def validation_step(self, batch):
            self.log("val_loss", float(self.current_epoch))

        def on_train_epoch_start(self):
            if self.current_epoch == 1 and not os.path.exists("go"):
                Path("waiting").touch()

        def training_step(self, batch):
            time.sleep(0.5 if self.current_epoch == 1 and not os.path.exists("go") else 0)
            return super().training_step(batch)

    keeps_best = {"enable_checkpointing": True, "callbacks": [L.pytorch.callbacks.ModelCheckpoint(monitor="val_loss")]}
    run = ns.fit(GetsWorse(), *loaders(), trainer=QUIET | keeps_best | {"max_epochs": 3})
    until(Path("waiting").exists)
    run.pause()
    moved = run.path.rename(Path("my best run").absolute())
    shutil.rmtree("slurm_runs")
    Path("go").touch()
    (run := ns.attach(moved)).resume()
    run.result()
    best = run.outputs.find("best")
    assert (best.is_relative_to(moved), torch.load(best, weights_only=False)["epoch"]) == (True, 0)
    assert not Path("slurm_runs").exists()
