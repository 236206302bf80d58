"""The copy of the user's own modules that a run keeps."""

import importlib
import os
from pathlib import Path

import notebook_slurm as ns
from tests.support.cluster import sh, until


def test_every_attempt_runs_the_code_as_submitted(cluster, monkeypatch, tmp_path):
    Path("helper.py").write_text("import pathlib\nVALUE = 1\nDATA = pathlib.Path(__file__).with_name('d').read_text()")
    Path("lazy.py").write_text("VALUE = 1")
    Path("d").write_text("data")
    (editable := tmp_path / "checkout/package").mkdir(parents=True)
    (editable / "__init__.py").write_text("")
    (editable / "inner.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(os.getcwd())
    monkeypatch.syspath_prepend(editable.parent)
    helper, _ = importlib.import_module("helper"), importlib.import_module("package")

    def read():
        import lazy
        from package import inner

        print("values", helper.VALUE, lazy.VALUE, inner.VALUE, helper.DATA)
        raise ValueError

    def edit(value):
        for path in (Path("helper.py"), Path("lazy.py"), editable / "inner.py"):
            path.write_text(f"VALUE = {value}")

    run = ns.submit(read, hold=True)
    edit(22)
    until(lambda: "held" in run.summary().reason)
    sh("scontrol", "release", run.job_id)
    assert run.wait().state == "failed"
    edit(333)
    run.resume(hold=False)
    assert run.wait().logs().count("values 1 1 1 data") == 2
