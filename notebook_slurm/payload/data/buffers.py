"""Has tensors and arrays pickled as buffers, so that their bytes are never copied in the kernel."""

from __future__ import annotations

import ctypes
import mmap
import pickle
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from notebook_slurm.payload.data import devices
from notebook_slurm.payload.data.files import LARGE, BufferStore
from notebook_slurm.payload.import_hooks import if_imported
from notebook_slurm.private import torch as torch_private

if TYPE_CHECKING:
    import torch

# NumPy's letters for kinds of dtype.
_TIME_KINDS = "mM"
_NUMBER_AND_TEXT_KINDS = "biufcSU"


def storage_bytes(storage: torch.UntypedStorage) -> memoryview:
    """Return a CPU storage's memory, valid while the storage lives. `Tensor.numpy()` would freeze its size."""
    return memoryview((ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())).cast("B")


def restore_storage(memory: mmap.mmap | memoryview | bytes) -> torch.UntypedStorage:
    """Return a storage with these bytes. A payload names this function."""
    import torch

    if isinstance(memory, mmap.mmap):
        return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    # torch allocates it, because alignment decides which kernels run, and so the last bits of results.
    storage = torch.UntypedStorage(len(memory))
    if memory:
        storage_bytes(storage)[:] = memory
    return storage


class _Storage:
    """Stands for a storage. It is pickled once, so that views of one tensor still share memory in the job."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_storage, (pickle.PickleBuffer(storage_bytes(self._storage)) if self._storage.nbytes() else b"",)


class _OnDevice:
    """Stands for a storage that was on a GPU."""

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
        key = (location, storage.data_ptr() or id(storage), storage.nbytes())
        if key not in self._known:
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


def _would_be_copied(array: Any) -> bool:
    """Return whether it holds plain values that NumPy does not pickle as a buffer: times, or any with gaps."""
    if array.dtype.kind in _TIME_KINDS:
        return True
    return array.dtype.kind in _NUMBER_AND_TEXT_KINDS and not array.flags.forc


class Buffers:
    """Sends the bytes of a payload's tensors and arrays to its data files."""

    def __init__(self, files: BufferStore) -> None:
        self._files = files
        self._numpy = if_imported("numpy")
        self._storages = Storages(remembers_devices=True)

    def keep_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        """Return whether the buffer stays in the pickle. This is pickle's `buffer_callback`."""
        memory = buffer.raw()
        if isinstance(strided := memory.obj, _Strided):
            self._files.add_large(strided.chunks, strided.array.nbytes)
            return False
        return not self._files.add(memory)

    def reduce(self, value: Any) -> Any:
        """Return how to pickle a storage, a file-backed array or one with gaps, or NotImplemented for the rest."""
        if (reduction := self._storages.reduce(value)) is not NotImplemented:
            return reduction
        numpy = self._numpy
        if numpy and type(value) is numpy.memmap and value.mode == "r" and isinstance(value.base, mmap.mmap):
            order = "C" if value.flags.c_contiguous else "F"
            return numpy.memmap, (value.filename, value.dtype, "r", value.offset, value.shape, order)
        if numpy and type(value) is numpy.ndarray and value.nbytes >= LARGE and _would_be_copied(value):
            is_by_columns = value.ndim > 1 and abs(value.strides[0]) < abs(value.strides[-1])
            strided = _Strided()
            strided.array = value.T if is_by_columns else value
            order = "F" if is_by_columns else "C"
            return numpy.ndarray, (value.shape, value.dtype, pickle.PickleBuffer(strided), 0, None, order)
        return NotImplemented
