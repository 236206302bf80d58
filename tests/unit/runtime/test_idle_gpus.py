"""When the history says that a job's GPUs are idle."""

import types

import pytest

from notebook_slurm.lifecycle.kinds import TRAITS, Kind
from notebook_slurm.runtime.leader import usage_totals


@pytest.mark.parametrize(
    ("samples", "note"),
    [
        ([(4, True), (0, True)], None),
        ([(1, True), (0, True)], "only 1 of the job's 4 GPUs"),
        ([(0, True)], "the job holds GPUs, and none"),
        ([(None, False)], "the job holds GPUs, and none"),
        ([(None, True)], None),  # the driver is open, and there is no nvidia-smi to say more
    ],
)
def test_idle_gpus_are_named_only_on_evidence(samples, note):
    notes, submission = [], types.SimpleNamespace(gpus=4, nodes=1)
    history = types.SimpleNamespace(submission=submission, traits=TRAITS[Kind.FIT])
    idle = usage_totals.IdleGpus(types.SimpleNamespace(history=history, note=notes.append))
    for in_use, has_driver_open in samples:
        idle.hear(0, in_use, has_driver_open)
    idle.report("so far"), idle.report("so far")
    assert [each[: len(note)] for each in notes] == ([note] if note else [])
