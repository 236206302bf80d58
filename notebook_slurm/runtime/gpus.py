"""Tells whether a job's GPUs are in use, and how busy they are, without starting their driver."""

import ctypes
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_DRIVER_FILES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/render", "/dev/dxg")
_CUDA_SUCCESS = 0
_QUERY = ["nvidia-smi", "--query-gpu=utilization.gpu,memory.used,memory.total", "--format=csv,noheader,nounits"]
_IDLE_BYTES = 64 << 20  # a process that computes on a GPU holds hundreds of MB there


def keep_forks_usable() -> None:
    """Have torch ask NVML whether there is a GPU. Asking CUDA starts its driver, which no fork can use afterwards."""
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")


def _open_files(pid: int) -> list[str]:
    files = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # it has been closed meanwhile
            files.append(os.readlink(link))
    return files


def has_driver_open(pid: int) -> bool:
    """Return whether the process has a GPU driver's file open. If not, it has used no GPU of any maker."""
    return any(file.startswith(_DRIVER_FILES) for file in _open_files(pid))


def torch_has_started_one() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and (torch.cuda.is_initialized() or torch.xpu.is_initialized()))


def may_have_been_used() -> bool:
    """Return False only if this process has certainly not computed on a GPU."""
    return torch_has_started_one() or has_driver_open(os.getpid())


def forks_cannot_use_them() -> bool:
    """Return whether this process has started a GPU's driver. torch knows only if it did so itself."""
    if torch_has_started_one() or "/dev/kfd" in _open_files(os.getpid()):
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:  # nothing has loaded it
        return False
    # Before cuInit every call fails, and changes nothing.
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _CUDA_SUCCESS)


@dataclass(frozen=True)
class Reading:
    """How busy and how full one GPU is at one moment."""

    busy: float  # from 0 to 1
    memory_used: float  # in bytes
    memory: float

    @property
    def is_in_use(self) -> bool:
        return self.busy > 0 or self.memory_used > _IDLE_BYTES


def read() -> list[Reading]:
    """Return a reading of each of the job's GPUs on this node. There are none without nvidia-smi, or under MIG."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    command = [*_QUERY, f"--id={visible}"] if visible is not None else _QUERY
    try:
        table = subprocess.check_output(command, text=True, timeout=20, stderr=subprocess.STDOUT)
        rows = [map(float, row.split(",")) for row in table.splitlines()]
        return [Reading(percent / 100, used * 2**20, total * 2**20) for percent, used, total in rows]
    except (OSError, subprocess.SubprocessError, ValueError):
        # nvidia-smi is missing, has failed, or prints "[N/A]". The panel then says that the GPUs' use is unknown.
        return []
