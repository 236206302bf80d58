"""Which session the index remembers for a notebook."""

import os
import sys
from pathlib import Path

import pytest

from notebook_slurm.store import index

pytestmark = pytest.mark.both_sites


def test_notebooks_of_one_folder_have_their_own_sessions_in_vs_code(monkeypatch):
    root = Path("slurm_runs").absolute()
    for name in ("a", "b"):
        monkeypatch.setattr(sys.modules["__main__"], "__vsc_ipynb_file__", f"{os.getcwd()}/{name}.ipynb", raising=False)
        assert index.session(root) is None
        index.set_session(root / name, root)
        assert index.session(root) == root / name
