"""Fixtures that stand in for a GPU. tests/local/test_gpu.py has the tests for a real one."""

import os
import subprocess
from pathlib import Path

import pytest

# A library that answers as CUDA's driver does.
DRIVER = """
static int started;
int cuInit(unsigned flags) { started = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return started ? 0 : 3; }
"""


@pytest.fixture
def on_gpu(monkeypatch):
    """Return a function that marks a tensor's storage as being on a GPU."""
    import torch  # not at the top, since conftest.py imports this module before the second site changes user

    marked, real = {}, torch.serialization.location_tag
    monkeypatch.setattr(torch.serialization, "location_tag", lambda each: marked.get(each.data_ptr()) or real(each))

    def mark(tensor, index=0):
        marked[tensor.untyped_storage().data_ptr()] = f"cuda:{index}"
        return tensor

    return mark


@pytest.fixture
def library_that_starts_the_driver(monkeypatch):
    """Install two libraries: `eager` calls cuInit as it is imported, and `patient` only loads the driver."""
    (packages := Path("site-packages").absolute()).mkdir()
    driver = packages / "libcuda.so.1"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", driver],
        input=DRIVER,
        text=True,
        check=True,
    )
    (packages / "eager.py").write_text(
        f"import ctypes, os\nctypes.CDLL({str(driver)!r}).cuInit(0)\nSTARTED_IN = os.getpid()"
    )
    (packages / "patient.py").write_text(f"import ctypes, os\nctypes.CDLL({str(driver)!r})\nLOADED_IN = os.getpid()")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")])))
    monkeypatch.syspath_prepend(packages)
