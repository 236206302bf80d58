"""A run that fails names the cause."""

import ctypes
import os
import sys
import time
from pathlib import Path

import pytest

import notebook_slurm as ns
from tests.support.cluster import until
from tests.training import Net, loaders, submit_fit


def faults():
    def raises():
        raise KeyError("missing")

    def segfault():
        ctypes.string_at(0)

    def exits():
        os._exit(3)

    def hog():
        kept = []
        while True:
            kept.append(b"x" * 20_000_000), time.sleep(0.05)

    return {
        "raises": (raises, "KeyError: 'missing'", 'raise KeyError("missing")'),
        "segfault": (segfault, "Segmentation fault", "ctypes.string_at(0)"),
        "exits": (exits, "exited with status 3", ""),
        "hog": (hog, "out of memory", 'kept.append(b"x" * 20_000_000)'),
    }


@pytest.mark.parametrize("fault", faults())
def test_a_failure_names_its_cause_and_line(cluster, fault):
    function, cause, line = faults()[fault]
    with pytest.raises(ns.RunFailed) as raised:
        ns.submit(function, mem="900M").result(timeout=60)
    assert cause in str(raised.value).splitlines()[0]
    assert line in str(raised.value)


def test_sys_exit_in_a_fit_is_a_failure(cluster):
    class Quits(Net):
        def on_train_epoch_end(self):
            sys.exit(0)

    with pytest.raises(ns.RunFailed, match=r"(?s)sys.exit\(0\) was called.*in on_train_epoch_end"):
        submit_fit(lambda: (Quits(), loaders(), {"max_epochs": 3})).result()


def test_one_rank_of_four_raises(cluster):
    class Fails(Net):
        def training_step(self, batch):
            if self.global_rank == 2 and self.global_step == 1:
                Path("raised").touch()
                raise ValueError("only here")
            return super().training_step(batch)

    run = submit_fit(lambda: (Fails(), loaders(), {"max_epochs": 3, "devices": 2}), nodes=2)
    until(Path("raised").exists)
    with pytest.raises(ns.RunFailed, match=r"(?s)failed: rank 2 on n2: ValueError: only here.*raise ValueError"):
        run.result(timeout=15)
    until(lambda: not cluster.jobs())
