"""Has tensors and arrays pickled as buffers, so that their bytes are never copied in the kernel."""

from __future__ import annotations

import ctypes
import mmap
import pickle
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from notebook_slurm.payload.data import devices
from notebook_slurm.payload.data.files import LARGE, DataFiles
from notebook_slurm.payload.import_hooks import if_imported
from notebook_slurm.private import torch as torch_private

if TYPE_CHECKING:
    import torch


def storage_bytes(storage: torch.UntypedStorage) -> memoryview:
    """A CPU storage's memory, valid while the storage lives. `Tensor.numpy()` would freeze its size."""
    return memoryview((ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())).cast("B")


def restore_storage(memory: mmap.mmap | memoryview | bytes) -> torch.UntypedStorage:
    import torch

    if isinstance(memory, mmap.mmap):
        return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    # torch's own allocation: its alignment decides which kernels run, and so the last bits.
    storage = torch.UntypedStorage(len(memory))
    if memory:
        storage_bytes(storage)[:] = memory
    return storage


class _Storage:
    """Pickled once per storage, so that views of one tensor still share memory in the job."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_storage, (pickle.PickleBuffer(storage_bytes(self._storage)) if self._storage.nbytes() else b"",)


class _OnDevice:
    def __init__(self, storage: _Storage, location: str) -> None:
        self._arguments = (storage, location)

    def __reduce__(self) -> tuple[Any, ...]:
        return devices.on_own_device, self._arguments


class Storages:
    """Pickles tensors' storages of every dtype and device. torch's own way fails for uint16 and float8."""

    def __init__(self, remembers_devices: bool) -> None:
        self._remembers_devices = remembers_devices
        self._torch = if_imported("torch")
        # Each original is kept with its stand-in, so that its address is not given to another meanwhile.
        self._known: dict[tuple[str, int, int], tuple[torch.UntypedStorage, _Storage | _OnDevice]] = {}

    def reduce(self, value: Any) -> Any:
        """Return how to pickle a storage, or NotImplemented for anything else."""
        torch = self._torch
        if torch is None or type(value) not in (torch.TypedStorage, torch.UntypedStorage):
            return NotImplemented
        is_typed = type(value) is torch.TypedStorage
        storage = torch_private.untyped(value) if is_typed else value
        location = torch.serialization.location_tag(storage)
        if location == "meta":
            return NotImplemented
        if (key := (location, storage.data_ptr() or id(storage), storage.nbytes())) not in self._known:
            on_cpu = _Storage(storage.cpu())
            is_placed = self._remembers_devices and location != "cpu"
            self._known[key] = (storage, _OnDevice(on_cpu, location) if is_placed else on_cpu)
        return torch_private.typed, (self._known[key][1], value.dtype if is_typed else torch.uint8)


class _Strided(bytearray):
    """An empty buffer that stands for an array with gaps, such as `table[:, :-1]`, which NumPy would copy whole."""

    array: Any

    def chunks(self) -> Iterator[bytes]:
        rows = max(LARGE * len(self.array) // self.array.nbytes, 1)
        return (self.array[start : start + rows].tobytes() for start in range(0, len(self.array), rows))


class Buffers:
    def __init__(self, files: DataFiles) -> None:
        self._files = files
        self._numpy = if_imported("numpy")
        self._storages = Storages(remembers_devices=True)

    def keep_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        memory = buffer.raw()
        if isinstance(strided := memory.obj, _Strided):
            self._files.add_large(strided.chunks, strided.array.nbytes)
            return False
        return not self._files.add(memory)

    def reduce(self, value: Any) -> Any:
        """How to pickle a storage, a file-backed array or one with gaps; NotImplemented for anything else."""
        if (reduction := self._storages.reduce(value)) is not NotImplemented:
            return reduction
        numpy = self._numpy
        if numpy and type(value) is numpy.memmap and value.mode == "r" and isinstance(value.base, mmap.mmap):
            order = "C" if value.flags.c_contiguous else "F"
            return numpy.memmap, (value.filename, value.dtype, "r", value.offset, value.shape, order)
        is_large = numpy and type(value) is numpy.ndarray and value.nbytes >= LARGE
        # NumPy has no buffers of times either.
        if numpy and is_large and value.dtype.kind in ("mM" if value.flags.forc else "biufcmMSU"):
            is_by_columns = value.ndim > 1 and abs(value.strides[0]) < abs(value.strides[-1])
            (strided := _Strided()).array = value.T if is_by_columns else value
            return numpy.ndarray, (value.shape, value.dtype, pickle.PickleBuffer(strided), 0, None, "CF"[is_by_columns])
        return NotImplemented
