"""Run folders that a released version made from a real kernel. tests/formats/from_kernel.py made them."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

import notebook_slurm as ns
from tests.formats.from_kernel import SUBMISSIONS, place_of
from tests.support.folders import FORMATS
from tests.training import resumes

IS_THEIR_PYTHON = sys.version_info[:2] == (3, 11)
LAST_STEP = {"fit": 40, "function": 1, "cell": 40, "script": 40, "steps": 40, "fork": 50, "sweep": 2}
pytestmark = pytest.mark.both_sites


@contextmanager
def unpacked(kind, monkeypatch):
    """Yield the finished run and the paused one, as if this Python had submitted them."""
    from notebook_slurm.store.files import locks

    place = place_of(kind)
    with locks.held(place.with_suffix(".lock")):  # other workers and sites use the same place
        shutil.rmtree(place, ignore_errors=True)
        place.mkdir()
        try:
            subprocess.run(["tar", "xf", FORMATS / "2-kernel" / f"{kind}.tar.xz", "-C", place], check=True)
            for path in place.glob("slurm_runs/*/run.json"):
                path.write_text(json.dumps(json.loads(path.read_text()) | {"python": sys.executable}))
            for data in place.glob("slurm_runs/.data-*"):
                data.rename(data.with_name(f".data-{place.stat().st_uid}"))
            monkeypatch.chdir(place)
            yield ns.attach("finished"), ns.attach("paused")
        finally:
            shutil.rmtree(place)


def outcome(run, kind):
    """Return the tensors and numbers that the run ended with."""
    if kind in ("fit", "fork"):
        return run.result().state_dict()
    if kind == "sweep":
        return run.load().state_dict()
    if kind == "cell":
        run.outputs.namespace = namespace = {}
        return {"value": run.result(), "width": namespace["config"].width, **namespace["weights"]}
    if kind == "script":
        return run.load(torch.nn.Linear(4, 1)).state_dict()
    return {name: value for name, value in run.result().items() if name != "config"}


@pytest.mark.parametrize("kind", SUBMISSIONS)
def test_weights_metrics_and_results_open_under_any_python(kind, monkeypatch):
    with unpacked(kind, monkeypatch) as (finished, paused):
        assert (finished.state, finished.step) == ("completed", LAST_STEP[kind])
        assert paused.state == ("cancelled" if kind == "function" else "paused")
        assert len(finished.metrics) == {"function": 1, "sweep": 8}.get(kind, 40)
        found = outcome(finished, kind)
        if kind == "function":
            assert (found["total"], found["corner"].tolist()) == (360_000, [[1, 1], [1, 1]])
        elif kind == "cell":
            assert (found["value"], found["width"], found["layers.0.weight"].shape) == (3, 2, (8, 4))
        elif kind == "steps":
            assert found["best"]["loss"] == finished.metrics["loss"].min()
        elif kind == "sweep":
            assert (finished.best_config["lr"], found["layers.0.weight"].shape) == (0.01, (4, 4))
        else:
            assert found and all(tensor.abs().sum() > 0 for tensor in found.values())


def test_a_cells_classes_work_under_any_python(monkeypatch):
    with unpacked("fit", monkeypatch) as (finished, paused):
        model, points = finished.result().eval(), torch.ones(3, 4)
        assert torch.equal(model(points), torch.tanh(model.layers(points)) * 2)
        settings = model.hparams.settings
        assert repr(settings) == "Config(width=8, kind=<Kind.SCALED: 2>, tags=())"
        assert type(settings)(width=8) == settings != type(settings)(width=9)
        assert not torch.equal(paused.load(type(model)()).layers[0].weight, model.layers[0].weight)


@pytest.mark.slow
@pytest.mark.skipif(not IS_THEIR_PYTHON, reason="a run resumes under the minor version of Python that submitted it")
@pytest.mark.parametrize("kind", SUBMISSIONS)
def test_a_paused_run_resumes_and_ends_as_its_twin_did(kind, monkeypatch):
    with unpacked(kind, monkeypatch) as (finished, paused):
        paused.resume()
        assert paused.wait().state == "completed", paused.summary().traceback
        # Close, and not equal: the first steps were computed on another machine.
        torch.testing.assert_close(outcome(paused, kind), outcome(finished, kind))
        assert sorted(paused.metrics["step"]) == sorted(finished.metrics["step"])
        assert kind == "function" or resumes(paused)


@pytest.mark.slow
@pytest.mark.skipif(IS_THEIR_PYTHON, reason="needs another minor version of Python than the one that submitted it")
def test_resuming_under_another_python_says_what_to_do_and_loses_nothing(monkeypatch):
    with unpacked("fit", monkeypatch) as (_, paused):
        saved = paused.checkpoints
        paused.resume()
        with pytest.raises(ns.RunFailed, match=r"submitted from Python 3\.11.*Resume it with the python option"):
            paused.result()
        assert paused.checkpoints == saved
