"""Files that someone else may have written run no code."""

import argparse
import collections
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch

import notebook_slurm as ns
from notebook_slurm.config import settings
from notebook_slurm.payload.loading import untrusted
from tests.support.cluster import as_admin
from tests.support.folders import released_copy
from tests.training import QUIET, Net, loaders, submit_fit

STRANGER = 12345


@dataclass
class Shape:
    width: int


class RunsCode:
    def __init__(self, call, *arguments):
        self.reduction = call, arguments

    def __reduce__(self):
        return self.reduction


@pytest.mark.parametrize("how", ["owned by another", "writable by all"])
def test_a_strangers_settings_choose_resources_and_run_no_code(how, hosts, capsys):
    (path := Path(settings.FILE_NAME)).write_text(
        'partition = "gpu"\nsetup = "touch made"\nprofile = "a"\n[profiles.a]\nwrapper = "box"\nqos = "long"'
    )
    assert settings.resolve({}).keys() >= {"setup", "wrapper"}
    as_admin(os.chown)(path, STRANGER, STRANGER) if how == "owned by another" else path.chmod(0o666)
    found = settings.resolve({})
    assert (found["partition"], found["qos"], found.keys() & {"setup", "wrapper"}) == ("gpu", "long", set())
    assert (
        f"are ignored: setup, wrapper. If you trust them, copy them to {settings.files()[-2]}"
        in capsys.readouterr().err
    )


def test_a_strangers_data_folder_is_not_used(hosts):
    (data := Path(f"slurm_runs/.data-{os.getuid()}")).mkdir(parents=True)
    data.chmod(0o777)
    as_admin(os.chown)(data, STRANGER, STRANGER)
    with pytest.raises(ns.UsageError, match=r"\.data-\d+ belongs to another user"):
        ns.submit(len, np.zeros(500_000))
    assert list(data.iterdir()) == []


def test_usual_hyperparameters_load_from_any_file():
    usual = {
        "own": Shape(3),
        "functions": [torch.nn.functional.relu, torch.nn.functional.gelu, torch.nn.functional.cross_entropy],
        "args": argparse.Namespace(data=Path("/data"), sizes={1, 2}),
        "counts": collections.defaultdict(list, a=[np.float32(2)]),
        "bundle": L.fabric.utilities.data.AttributeDict(optimizer=torch.optim.Adam),
    }
    torch.save(usual | {"layer": torch.nn.Linear(2, 3), "weights": np.arange(3.0)}, "file.ckpt")
    loaded = untrusted.load("file.ckpt", dict)
    assert (loaded.pop("layer").weight.shape, loaded.pop("weights").tolist()) == ((3, 2), [0, 1, 2])
    assert loaded == usual


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    "call", [(os.system, "touch made"), (subprocess.Popen, ["touch", "made"]), (exec, "open('made', 'w')")]
)
def test_code_in_a_file_is_refused(call, legacy):
    torch.save(
        {"first": Shape(1), "state_dict": RunsCode(*call)}, "file.ckpt", _use_new_zipfile_serialization=not legacy
    )
    released_copy()
    with pytest.raises(ns.UsageError, match="lies outside your runs' folders"):
        ns.attach("net").load(Net(), "file.ckpt")
    assert not Path("made").exists()


@pytest.mark.slow
@pytest.mark.both_ends
def test_a_fit_starts_from_a_file_with_code_only_once_it_is_trusted(monkeypatch):
    trainer = L.Trainer(**QUIET, max_epochs=1)
    trainer.fit(Net(), *loaders())
    trainer.save_checkpoint("plain.ckpt")
    checkpoint = torch.load("plain.ckpt")
    torch.save(checkpoint | {"more": Shape(1)}, "own class.ckpt")
    torch.save(checkpoint | {"more": RunsCode(os.system, "touch made")}, "download.ckpt")

    def start_from(path):
        return submit_fit(lambda: (Net(), loaders(), {"max_epochs": 2}), ckpt_path=path)

    assert list(start_from("own class.ckpt").wait().metrics["step"]) == list(range(13, 25))
    with pytest.raises(ns.UsageError, match=untrusted.TRUST_EVERY_FILE):
        start_from("download.ckpt")
    in_a_cell = "L.Trainer(max_epochs=2).fit(model, *data, ckpt_path='download.ckpt')"
    with pytest.raises(ns.RunFailed, match=untrusted.TRUST_EVERY_FILE):
        ns.cell(in_a_cell, {"L": L, "model": Net(), "data": loaders()}).result()
    assert not Path("made").exists()
    monkeypatch.setenv(untrusted.TRUST_EVERY_FILE, "1")
    assert start_from("download.ckpt").wait().state == "completed"
