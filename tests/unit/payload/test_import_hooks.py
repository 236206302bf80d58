"""Using a library only if it has been imported."""

import os
import sys
import threading
from pathlib import Path

import pytest

from notebook_slurm.payload.import_hooks import if_imported
from tests.support.cluster import until

pytestmark = pytest.mark.both_sites


def test_a_library_that_another_thread_is_importing_is_waited_for(monkeypatch):
    Path("slow_library.py").write_text("import time; time.sleep(0.5); IS_WHOLE = True")
    monkeypatch.syspath_prepend(os.getcwd())
    assert if_imported("slow_library") is None
    threading.Thread(target=__import__, args=["slow_library"]).start()
    until(lambda: "slow_library" in sys.modules, every=0.001)
    assert if_imported("slow_library").IS_WHOLE
    del sys.modules["slow_library"]
