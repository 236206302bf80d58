"""The parts of a payload that cannot be pickled, or are large, are named."""

import functools
import multiprocessing
import os
import socket

import pytest
import torch

import notebook_slurm as ns
from tests.training import QUIET, Net, loaders


def test_what_cannot_be_pickled_is_named_by_its_path():
    database = socket.socket()

    def lookup():
        return database.fileno()

    class Uses(Net):
        def training_step(self, batch):
            return lookup()

    with database, pytest.raises(ns.UsageError, match=r"^Uses.training_step -> lookup -> database cannot be sent"):
        ns.fit(Uses(), *loaders(), trainer=QUIET)
    with pytest.raises(ns.UsageError, match=r"^argument 1.lock"):
        ns.submit(functools.partial(print, end=""), {"lock": multiprocessing.Lock()})
    assert os.listdir() == []


def test_what_is_large_is_named_largest_first(capsys):
    table, images = torch.zeros(5_000_000), torch.ones(5_000, 2_000)

    class Looks(Net):
        def training_step(self, batch):
            return table

    model = Looks()
    model.blocks = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(40)))
    views = (torch.utils.data.DataLoader(torch.utils.data.TensorDataset(each)) for each in images.split(4_000))
    ns.fit(model, *views, max_epochs=1, setup="false")
    assert capsys.readouterr().out == (
        "Shipping 70.6 MB: train_dataloaders.dataset.tensors[0] (40.0 MB), Looks.training_step -> table (20.0 MB),"
        " Looks.blocks (10.5 MB).\n"
    )
