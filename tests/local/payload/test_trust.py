"""A job runs no code from a checkpoint that someone else may have written."""

import os
from pathlib import Path

import lightning as L
import pytest
import torch

import notebook_slurm as ns
from notebook_slurm.payload.loading import untrusted
from tests.support.trust import RunsCode, Shape
from tests.training import QUIET, Net, loaders, submit_fit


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
