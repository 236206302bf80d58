"""Data and checkpoints that someone else may have written run no code."""

import argparse
import collections
import os
import subprocess
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch

import notebook_slurm as ns
from notebook_slurm.payload.loading import untrusted
from tests.support.cluster import as_admin
from tests.support.folders import released_copy
from tests.support.trust import STRANGER, RunsCode, Shape
from tests.training import Net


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
