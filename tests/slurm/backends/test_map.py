"""`ns.map`, which submits a job array."""

import os
import random
import time

import numpy as np
import pytest

import notebook_slurm as ns
from tests.support.cluster import until


def test_map_is_one_array_with_a_cap_a_shared_payload_and_a_run_for_each(backend):
    table = np.arange(1_000_000)

    def plain(index, scale):
        began = time.time()
        print("begun")
        while index == 3 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            time.sleep(0.05)
        time.sleep(0.5)
        return int(table[index]) * scale, began, time.time(), random.random()

    runs = ns.map(plain, range(4), [10] * 4, max_concurrent=2, save_signal="USR1", save_grace="1s")
    assert len({(run.path / "payload.pkl").stat().st_ino for run in runs}) == 1
    if backend == "slurm":
        assert [run.job_id for run in runs] == [f"{runs[0].job_id[:-2]}_{index}" for index in range(4)]
    first_three = [run.result() for run in runs[:3]]
    until(lambda: "begun" in runs[3].logs())
    runs[3].requeue()  # the last element has the array's own id
    values, began, ended, drawn = zip(*first_three, runs[3].result(), strict=True)
    assert (values, [run.attempt for run in runs]) == ((0, 10, 20, 30), [1, 1, 1, 2])
    assert max(sum(start <= moment < end for start, end in zip(began, ended, strict=True)) for moment in began) <= 2
    assert len(set(drawn)) == 4
    with pytest.raises(ns.UsageError, match="equally long"):
        ns.map(plain, [1, 2], [1])
