"""A sweep's stored files, with no job and no Ray cluster."""

import errno
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from ray import tune

import notebook_slurm as ns
from notebook_slurm.frameworks.ray import private
from notebook_slurm.frameworks.ray.saving import result_files, snapshots
from notebook_slurm.store import trials
from notebook_slurm.store.files import lines, patience
from tests.support.folders import FORMATS


def fail_at_first(monkeypatch, method, path, times=2):
    """Have a method of Path fail for one file, as on a file server that is away for a moment."""
    real, errors = getattr(Path, method), [OSError(errno.ESTALE, "Stale file handle")] * times

    def failing(self, *args, **kwargs):
        if self == path and errors:
            raise errors.pop()
        return real(self, *args, **kwargs)

    monkeypatch.setattr(Path, method, failing)


def test_a_file_that_cannot_be_reached_for_a_moment_is_not_missing(monkeypatch):
    (path := Path("fit.ckpt")).touch()
    fail_at_first(monkeypatch, "stat", path)
    assert not patience.is_missing(path)
    assert patience.is_missing(Path("other.ckpt"))


def test_a_lasting_fault_is_raised_and_not_taken_for_a_missing_file(monkeypatch):
    monkeypatch.setattr(patience, "PATIENCE_SECONDS", 0)
    fail_at_first(monkeypatch, "stat", path := Path("fit.ckpt"))
    with pytest.raises(OSError, match="Stale"):
        patience.is_missing(path)


def test_a_snapshot_that_cannot_be_read_for_a_moment_is_read_again(monkeypatch):
    saved = snapshots.SavedTrial([snapshots.SavedFit("fit.ckpt", False)], 3, {}, {"loss": math.inf}, None)
    snapshot = snapshots.Snapshot(snapshots.Ledger(saved={"a": saved}), b"s", b"r", {"search.pkl": b"x"})
    snapshot.write(path := Path("trials.zip"))
    fail_at_first(monkeypatch, "read_bytes", path)
    assert snapshots.read(path) == snapshot


def test_a_folder_that_cannot_be_listed_is_not_taken_for_one_without_state(monkeypatch):
    fail_at_first(monkeypatch, "iterdir", Path.cwd())
    with pytest.raises(OSError, match="Stale"):
        private.has_saved_trials(Path.cwd())


@pytest.mark.parametrize(
    ("text", "can_resume"), [('{"trial_data": [1]}', True), ('{"trial_data": []}', False), ('{"trial_da', False)]
)
def test_tunes_own_state_is_used_only_if_it_is_whole_and_has_trials(text, can_resume):
    Path("experiment_state-2030.json").write_text(text)
    assert private.has_saved_trials(Path.cwd()) == can_resume


def test_the_checkpoint_that_pbt_may_hand_to_another_trial_is_known():
    scheduler = tune.schedulers.PopulationBasedTraining(hyperparam_mutations={"lr": [1, 2]})
    scheduler._trial_state["a"] = SimpleNamespace(last_checkpoint=tune.Checkpoint("/run/tune/a/checkpoint_000003"))
    controller = private.Controller(SimpleNamespace(_scheduler_alg=scheduler))
    assert controller.checkpoints_held_by_scheduler() == ["/run/tune/a/checkpoint_000003"]


def test_rows_that_will_be_reported_again_and_half_a_row_are_not_carried_over():
    (shared := Path("shared")).mkdir()
    rows = "".join(json.dumps({"training_iteration": number}) + "\n" for number in (1, 2, 3))
    (shared / "result.json").write_text(rows + '{"training_it')
    (shared / "progress.csv").write_text("loss,training_iteration\n0.5,1\n0.4,2\n0.3,3\n0.")
    result_files.fetch(shared, node := Path("node"))
    result_files.drop_rows_from(2, node)
    assert (node / "result.json").read_text() == '{"training_iteration": 1}\n'
    assert (node / "progress.csv").read_text() == "loss,training_iteration\n0.5,1\n"


def test_records_are_read_back_as_written_and_an_unknown_one_is_passed_over():
    path = Path("trials.jsonl")
    lines.append(path, {"id": "b", "something new": 1})
    trials.append(
        path,
        [
            trials.ResultReported("a", 1, "n1", {"loss": math.nan}),
            trials.StateChanged("a", trials.TrialState.FAILED, {"lr": 0.1}, "ValueError"),
        ],
    )
    (read := trials.Trials(path)).refresh()
    [trial] = read.each.values()
    assert (trial.state, trial.config, trial.cause) == (trials.TrialState.FAILED, {"lr": 0.1}, "ValueError")
    assert math.isnan(trial.latest("loss"))


def test_a_checkpoint_outside_the_runs_folder_is_found_where_it_is():
    (outside := Path("scratch/tune/a/checkpoint").absolute()).mkdir(parents=True)
    experiment = Path("run/tune").absolute()
    assert trials.locate(trials.path_to_store(str(outside), experiment), experiment, {"a"}) == outside


@pytest.fixture
def moved_sweep_of_format_2():
    subprocess.run(["tar", "xf", FORMATS / "2-kernel" / "sweep.tar.xz", "--no-same-owner"], check=True)
    return ns.attach(shutil.move(next(Path("slurm_runs").glob("finished-*")), Path("renamed").absolute()))


def test_a_moved_sweep_of_format_2_gives_its_best_trial(moved_sweep_of_format_2):
    assert moved_sweep_of_format_2.best_config["lr"] == 0.01
    assert moved_sweep_of_format_2.load().layers[0].weight.shape == (4, 4)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="Tune's state holds code that Python 3.11 pickled")
def test_a_moved_sweep_of_format_2_gives_its_result(moved_sweep_of_format_2):
    best = moved_sweep_of_format_2.result().get_best_result()
    assert Path(best.checkpoint.path) == moved_sweep_of_format_2.path / "tune/c2168_00000/checkpoint_000003"
    assert len(best.metrics_dataframe) == 4
