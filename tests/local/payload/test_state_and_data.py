"""Random streams, torch's flags and large data reach the job."""

import hashlib
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import notebook_slurm as ns


def test_the_same_work_five_times_draws_five_streams_and_seeded_work_repeats():
    def draw():
        return [torch.rand(50).tolist(), np.random.rand(50).tolist(), [random.random() for _ in range(50)]]

    torch.manual_seed(1), np.random.seed(1), random.seed(1)
    runs = [ns.submit(draw) for _ in range(5)]
    torch.manual_seed(1), np.random.seed(1), random.seed(1)
    drawn = [run.result() for run in runs]
    assert drawn[0] == draw()
    assert len({value for each in drawn for stream in each for value in stream}) == 5 * 3 * 50


def test_torchs_flags_and_large_data_travel():
    big, array = torch.arange(1_000_000.0), np.arange(500_000)
    view = big[10:]

    def look(big, view, array):
        big[10], array[0] = -1, -1
        mapped = Path("/proc/self/maps").read_text().count("/.data-")
        flags = torch.get_default_dtype(), torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark
        return float(view[0]), int(array.sum()), mapped, flags

    torch.set_default_dtype(torch.float64), torch.set_float32_matmul_precision("medium")
    torch.backends.cudnn.benchmark = True
    try:
        run = ns.submit(look, big, view, array)
    finally:
        torch.set_default_dtype(torch.float32), torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.benchmark = False
    assert run.result() == (-1, array.sum() - 1, 2, (torch.float64, "medium", True))
    assert (run.path / "payload.pkl").stat().st_size < 100_000

    def data_files():
        return {path: path.stat().st_mtime_ns for path in Path("slurm_runs").glob(".data-*/*")}

    written = data_files()
    assert len(written) == 2
    assert ns.submit(lambda big: float(big[10]), big).result() == 10
    assert data_files() == written


def test_data_of_any_shape_is_written_once_and_a_changed_element_is_never_missed():
    table = np.random.rand(300_000, 4)
    data = {
        "gaps": table[:, :-1],
        "columns": np.asfortranarray(table)[:-1],
        "times": np.arange(200_000).astype("datetime64[s]"),
        "tensors": [torch.rand(25_000) for _ in range(300)],
        "arrays": [np.random.rand(3_001) for _ in range(500)],
    }

    def files():
        return {path: path.stat().st_size for path in Path("slurm_runs").glob(".data-*/*")}

    def digest(data):
        parts = [part for each in data.values() for part in (each if isinstance(each, list) else [each])]
        return [(part.shape, hashlib.md5(np.asarray(part).tobytes()).hexdigest()) for part in parts]

    run = ns.submit(digest, data)
    assert run.result() == digest(data)
    assert (run.path / "payload.pkl").stat().st_size < 5_000_000
    before = files()
    ns.submit(len, data).cancel()
    assert files() == before
    table[123_456, 1] += 1
    data["tensors"][250].numpy()[7] += 1  # unseen by torch's count of writes
    assert ns.submit(digest, data).result() == digest(data)
    assert len(files()) <= len(before) + 3
    for path, size in files().items():
        path.chmod(0o600), os.truncate(path, size // 2)
    with pytest.raises(ns.UsageError, match="is cut short"):
        run.outputs.unpack()
    assert ns.submit(digest, data).result() == digest(data)
