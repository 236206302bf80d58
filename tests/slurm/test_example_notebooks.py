"""The notebooks in notebooks/ run to their end."""

import os
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

import notebook_slurm as ns
from tests.conftest import require
from tests.support.system import CHECKOUT

NOTEBOOKS = CHECKOUT / "notebooks"
HUGGING_FACE = Path(os.environ.get("HUGGING_FACE", f"{sys.prefix}/hugging-face"))


@pytest.mark.parametrize("name", sorted(path.name for path in NOTEBOOKS.glob("*.ipynb")))
def test_the_notebooks_run(cluster, name, monkeypatch):
    if name == "finetuning.ipynb":
        # Apart from the other packages, since torchmetrics would import transformers in every job.
        require(not (HUGGING_FACE / "downloaded").exists() and f"`make test` has yet to fill {HUGGING_FACE}")
        monkeypatch.setenv("PYTHONPATH", str(HUGGING_FACE / "site-packages"), prepend=os.pathsep)
        monkeypatch.setenv("HF_HOME", str(HUGGING_FACE / "home"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # the cluster has no route out
    notebook = nbformat.read(NOTEBOOKS / name, as_version=4)
    nbclient.NotebookClient(notebook, timeout=250).execute()
    runs = ns.runs()
    assert {run.state for run in runs} == {"completed"}
    assert not any(run.summary().local for run in runs)
    assert all(
        run.checkpoints for run in runs if run.summary().kind in ("fit", "tune", "cell") or name != "sessions.ipynb"
    )
