"""`nbslurm doctor`, with no cluster."""

import os
import re

from notebook_slurm.client.doctor import examination
from tests.support.programs import examine


def test_the_doctor_finds_training_that_is_not_exact(capsys, monkeypatch):
    from notebook_slurm.client.doctor import training

    class DrawsFromTheSystem(training.TinyModel):
        def training_step(self, batch):
            return super().training_step(batch) * (1 + os.urandom(1)[0])

    monkeypatch.setattr(training, "TinyModel", DrawsFromTheSystem)
    monkeypatch.setattr(examination, "_LAB_FILES", ["no/such/file"])
    status, found, lines = examine(capsys)
    assert status == 1, lines
    assert re.match(r"FAIL: .* differs by [\d.]+ from one left alone", found["training"])
    # Without Slurm, and without the Lab extension, the rest still passes.
    assert [found[subject][:2] for subject in ("Slurm", "Lab extension", "requeue")] == ["no", "no", "ok"]
