"""What a sweep keeps in its folder, and what it makes of a folder that was purged or moved."""

import shutil
import tempfile
import threading
from pathlib import Path

import lightning as L
import pandas as pd
import pytest
import torch
from ray import tune
from ray.tune.integration.pytorch_lightning import TuneReportCheckpointCallback

import notebook_slurm as ns
from tests.slurm.frameworks.test_sweeps import BEST, nothing_outside_is_contacted, states  # noqa: F401
from tests.support.cluster import until
from tests.training import QUIET, Brake, Net, loaders, said


def report(score):
    with tempfile.TemporaryDirectory() as folder:
        torch.save({"weight": torch.tensor([[float(score)]])}, Path(folder, "weights.pt"))
        tune.report({"val_loss": score}, checkpoint=tune.Checkpoint.from_directory(folder))


def score_in(checkpoint):
    return torch.load(Path(checkpoint, "weights.pt"))["weight"].item()


def scores_on_disk(sweep):
    return [score_in(path) for path in sorted(sweep.path.glob("tune/**/checkpoint_*/"))]


def loaded_weight(sweep):
    return sweep.load(torch.nn.Linear(1, 1, bias=False)).weight.item()


@pytest.fixture
def paused_after_two_of_three(cluster):
    def objective(config):
        until(lambda: config["score"] < 3 or go.exists())
        report(config["score"])

    go = Path("go").absolute()
    sweep = ns.tune(objective, {"score": tune.grid_search([1, 2, 3])}, **BEST)
    until(lambda: states(sweep) == ["completed", "completed", "running"])
    sweep.pause()
    go.touch()
    return sweep


def test_finished_trials_stay_finished_when_the_sweeps_checkpoints_are_purged(paused_after_two_of_three):
    sweep = paused_after_two_of_three
    ids = list(sweep.trials["trial_id"])
    written = {path: path.stat().st_mtime_ns for path in sweep.path.rglob("weights.pt")}
    shutil.rmtree(sweep.path / "checkpoints")
    sweep.resume()
    assert sorted(result.metrics["val_loss"] for result in sweep.result()) == [1, 2, 3]
    assert (list(sweep.trials["trial_id"]), states(sweep)) == (ids, ["completed"] * 3)
    assert len(written) == 2
    assert {path: path.stat().st_mtime_ns for path in written} == written
    assert said(sweep, "resumed from Tune's own files, with 2 trials finished")
    assert sweep.checkpoints[-1].exists()


def test_a_sweep_with_no_state_left_starts_again_beside_its_finished_trials(paused_after_two_of_three):
    sweep = paused_after_two_of_three
    old_ids, kept = set(sweep.trials["trial_id"]), list(sweep.path.rglob("weights.pt"))
    for path in [*sweep.checkpoints, *sweep.path.glob("tune/*.json")]:
        path.unlink()
    sweep.resume()
    assert {result.metrics["trial_id"] for result in sweep.result()} == set(sweep.trials["trial_id"]) - old_ids
    assert states(sweep) == ["completed"] * 3
    assert [path.exists() for path in kept] == [True, True]
    assert said(sweep, "The 2 that had ended are no longer listed")


def test_a_moved_sweep_gives_its_results_and_its_best_trial(cluster):
    sweep = ns.tune(lambda config: report(config["score"]), {"score": tune.grid_search([2, 1])}, **BEST).wait()
    until(lambda: not cluster.jobs())
    # A path that contains the old one, which Ray would correct twice.
    place = Path("backup").absolute() / sweep.path.relative_to("/")
    shutil.move(sweep.path, place)
    moved = ns.attach(place)
    assert (moved.best_config, loaded_weight(moved)) == ({"score": 1}, 1)
    assert score_in(moved.result().get_best_result().checkpoint.path) == 1


def test_a_trial_keeps_its_best_and_its_last_checkpoint(cluster):
    def objective(config):
        for score in [5, 4, 1, 3, 6, 7]:
            report(score)
        until(go.exists)
        for score in [9, 8]:
            report(score)

    go = Path("go").absolute()
    sweep = ns.tune(objective, **BEST)
    names = ["checkpoint_000002", "checkpoint_000005"]
    until(lambda: sorted(path.name for path in sweep.path.glob("tune/*/checkpoint_*")) == names)
    go.touch()
    [result] = sweep.result()
    assert scores_on_disk(sweep) == [1, 8]
    assert [score_in(checkpoint.path) for checkpoint, _ in result.best_checkpoints] == [1, 8]
    assert loaded_weight(sweep) == 8


def test_a_trial_resumes_from_the_checkpoint_that_an_older_snapshot_names(cluster):
    def objective(config):
        checkpoint = tune.get_checkpoint()
        start = int(score_in(checkpoint.path)) if checkpoint else 0
        for score in range(start + 1, 10):
            until((here / f"may-report-{score}").exists)
            report(score)
        return {"started_at": score_in(checkpoint.path)}  # it is still there, many checkpoints later

    def let_it_report(*scores):
        for score in scores:
            (here / f"may-report-{score}").touch()

    here = Path.cwd()
    sweep = ns.tune(objective, metric="val_loss", mode="max")
    let_it_report(1, 2)
    until(lambda: list(sweep.path.glob("tune/*/checkpoint_000001")) and not list(sweep.path.glob("tune/*/*_000000")))
    sweep.checkpoint()
    let_it_report(3, 4, 5)
    until(lambda: sweep.latest().get("val_loss") == 5)
    sweep.pause()
    assert scores_on_disk(sweep) == [2, 5]
    sweep.checkpoints[-1].unlink()
    let_it_report(6, 7, 8, 9)
    sweep.resume()
    [result] = sweep.result()
    assert result.metrics["started_at"] == 2
    assert list(result.metrics_dataframe["training_iteration"]) == list(range(1, 11))


def test_a_trial_whose_last_checkpoint_was_purged_goes_back_to_an_earlier_one(cluster):
    def objective(config):
        if not (checkpoint := tune.get_checkpoint()):
            report(1), report(2)
            threading.Event().wait()  # until the pause
        return {"started_at": score_in(checkpoint.path)}

    sweep = ns.tune(objective, **BEST)
    until(lambda: sweep.latest().get("val_loss") == 2)
    sweep.pause()
    shutil.rmtree(max(sweep.path.glob("tune/*/checkpoint_*")))
    sweep.resume()
    assert sweep.result()[0].metrics["started_at"] == 1
    assert said(sweep, "is gone, so it goes back to an earlier one")


def test_ray_train_keeps_a_trials_best_and_last_checkpoint(cluster):
    from ray import train
    from ray.train.torch import TorchTrainer

    def loop():
        for score in [3, 1, 4, 2]:
            with tempfile.TemporaryDirectory() as folder:
                torch.save({"weight": torch.tensor([[float(score)]])}, Path(folder, "weights.pt"))
                train.report({"val_loss": score}, train.Checkpoint.from_directory(folder))

    sweep = ns.tune(TorchTrainer(loop), **BEST, mem="4G").wait()
    assert scores_on_disk(sweep) == [1, 2]
    assert loaded_weight(sweep) == 2


def test_a_trial_that_resumes_on_another_node_keeps_its_earlier_rows(cluster):
    def objective(config):
        callbacks = [TuneReportCheckpointCallback(["val_loss"], save_checkpoints=False), brake]
        L.Trainer(**QUIET, max_epochs=6, callbacks=callbacks).fit(Net(), *loaders())

    brake = Brake(0.2)
    sweep = ns.tune(objective, **BEST, nodelist="n1")
    until(lambda: sweep.trials["iteration"].sum() >= 2)
    sweep.pause()
    brake.release()
    sweep.resume(nodelist="n2")
    [result] = sweep.result()
    for rows in (result.metrics_dataframe, pd.read_csv(Path(result.path, "progress.csv"))):
        assert list(rows["training_iteration"]) == [1, 2, 3, 4, 5, 6]
        assert list(rows["hostname"].unique()) == ["n1", "n2"]


def test_a_failed_trials_error_is_given_as_text_if_its_class_has_moved(cluster):
    sweep = ns.tune(lambda config: 1 / config["x"], {"x": tune.grid_search([0, 1])}).wait()
    [path] = sweep.path.glob("tune/*/error.pkl")
    as_in_format_2 = path.read_bytes().replace(b"frameworks.ray.relay", b"workloads.tune.relay")
    assert as_in_format_2 != path.read_bytes()
    path.write_bytes(as_in_format_2)
    [error] = sweep.result().errors
    assert "ZeroDivisionError" in str(error)
