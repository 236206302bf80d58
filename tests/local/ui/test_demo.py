"""`nbslurm demo`."""

import re
import shutil
from pathlib import Path

from tests.support.cluster import sh


def test_the_demo_trains_locally_where_there_is_no_slurm(monkeypatch):
    monkeypatch.delenv("NOTEBOOK_SLURM_LOCAL")
    Path("bin").mkdir()
    Path("bin/bash").symlink_to(shutil.which("bash"))
    output = sh("env", "-u", "SLURM_CONF", f"PATH={Path('bin').absolute()}", shutil.which("nbslurm"), "demo")
    assert "local: on this machine" in output
    assert "resumed exactly at step" in output
    assert int(re.search(r"Accuracy went from \d+% to (\d+)%", output)[1]) > 90
