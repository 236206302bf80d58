"""Large tensors and arrays as files named by their content, which jobs map copy-on-write."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from notebook_slurm.private import torch as torch_private
from notebook_slurm.store.folder import whole_file

if TYPE_CHECKING:
    import torch

LARGE = 1 << 20


def storage_bytes(storage: torch.UntypedStorage) -> memoryview:
    """A CPU storage's memory, valid while the storage lives. `Tensor.numpy()` would freeze its size."""
    return memoryview((ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())).cast("B")


def map_file(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    # Random reads of a map are slow on NFS and Lustre, so it is read ahead when it fits.
    if len(mapped) < os.sysconf("SC_AVPHYS_PAGES") * mmap.PAGESIZE // 2:
        mapped.madvise(mmap.MADV_WILLNEED)
    return mapped


def restore_storage(memory: mmap.mmap | bytes) -> torch.UntypedStorage:
    import torch

    if isinstance(memory, mmap.mmap):
        return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    # torch's own allocation: its alignment decides which kernels run, and so the last bits.
    storage = torch.UntypedStorage(len(memory))
    if memory:
        storage_bytes(storage)[:] = memory
    return storage


class DataFile:
    """Stands in the payload for a mapped file."""

    def __init__(self, name: str) -> None:
        self.name = name


class _Storage:
    """Pickled once per storage, so that views of one tensor still share memory in the job."""

    def __init__(self, keep_alive: torch.UntypedStorage, content: DataFile | bytes) -> None:
        self._keep_alive, self._content = keep_alive, content

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_storage, (self._content,)


class Buffers:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._storages: dict[tuple[int, int], _Storage] = {}
        self.written: list[Path] = []
        self.sizes: dict[str, int] = {}

    def put(self, memory: memoryview) -> str:
        path = self._directory / xxhash.xxh3_128_hexdigest(memory)
        if not path.exists() or path.stat().st_size != memory.nbytes:
            self._directory.mkdir(mode=0o700, exist_ok=True)
            with whole_file(path) as part:
                part.write_bytes(memory)
            self.written.append(path)
        self.sizes[path.name] = memory.nbytes
        return path.name

    def reduce(self, value: Any) -> Any:
        """How to pickle a storage or a file-backed array; NotImplemented for anything else."""
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        if torch and type(value) is torch.TypedStorage:
            storage = torch_private.untyped(value)
            if storage.device.type == "cpu":
                return torch_private.typed, (self._shared(storage), value.dtype)
        if numpy and type(value) is numpy.memmap and value.mode == "r" and isinstance(value.base, mmap.mmap):
            order = "C" if value.flags.c_contiguous else "F"
            return numpy.memmap, (value.filename, value.dtype, "r", value.offset, value.shape, order)
        return NotImplemented

    def _shared(self, storage: torch.UntypedStorage) -> _Storage:
        key = (storage.data_ptr(), storage.nbytes())
        if key not in self._storages or not storage.nbytes():
            memory = storage_bytes(storage)
            content = DataFile(self.put(memory)) if memory.nbytes >= LARGE else bytes(memory)
            self._storages[key] = _Storage(storage, content)
        return self._storages[key]
