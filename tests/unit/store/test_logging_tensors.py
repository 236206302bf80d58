"""Logging tensors that are on a GPU or are distributed. No real GPU is needed."""

import types
from pathlib import Path

import torch

from notebook_slurm import job
from notebook_slurm.store import metrics


def test_a_distributed_tensor_is_read_at_once_by_the_rank_that_logs_it(monkeypatch):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

    monkeypatch.setattr(metrics.tensors, "_is_on_a_gpu", lambda value: isinstance(value, torch.Tensor))
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        norm = DTensor.from_local(torch.tensor(2.0), DeviceMesh("cpu", [0]))
        assert type(metrics.frozen_number(norm)) is float
        assert metrics.tensors.as_floats([torch.tensor(1.0), norm]) == [1, 2]
    finally:
        torch.distributed.destroy_process_group()


class OnAGpu(torch.Tensor):
    """Counts the calls that would wait for the GPU."""

    is_cpu = False
    waits = 0

    @classmethod
    def __torch_function__(cls, function, kinds, args=(), kwargs=None):
        cls.waits += function.__name__ in ("__float__", "item", "tolist", "cpu")
        return super().__torch_function__(function, kinds, args, kwargs)


def test_logging_never_waits_for_the_gpu_and_a_flush_waits_once(monkeypatch):
    monkeypatch.setattr(metrics.writer, "FLUSH_SECONDS", 3600)
    monkeypatch.setattr(OnAGpu, "waits", 0)
    writer, total = metrics.MetricsWriter(Path("metrics").absolute()), torch.zeros(1).as_subclass(OnAGpu)
    monkeypatch.setattr(
        job.link,
        "current",
        types.SimpleNamespace(rank=0, counts_steps=False, shows_later_state=False, step=0, metrics=writer),
    )
    for _ in range(50):
        job.log(total=total.add_(1), plain=0.5)
    assert OnAGpu.waits == 0
    writer.flush()
    assert OnAGpu.waits == 1
    (reader := metrics.Metrics(Path("metrics"), metrics.Series)).refresh()
    assert list(reader.series["total"].values) == list(range(1, 51))
