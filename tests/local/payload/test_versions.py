"""A job whose Python or libraries are not the kernel's."""

import json

import pytest

import notebook_slurm as ns
from tests.training import said


def test_another_python_or_library_is_named_before_anything_is_unpickled(monkeypatch, tmp_path):
    for site, version in (("kernel", "1.0"), ("job", "2.0")):
        (tmp_path / site / "site-packages").mkdir(parents=True)
        (tmp_path / site / "site-packages/shelf.py").write_text(f"__version__ = '{version}'\nclass Book: pass")
    monkeypatch.syspath_prepend(tmp_path / "kernel/site-packages")
    import shelf

    class Loud:
        def __reduce__(self):
            return print, ("unpickled",)

    run = ns.submit(lambda *_: 1, Loud(), shelf.Book())
    with pytest.raises(ns.RunFailed, match=r"needs shelf 1\.0 .*which the kernel has and .*python\S* lacks"):
        run.result()
    spec = json.loads(recorded := (run.path / "run.json").read_text())
    spec["versions"]["Python"] = "3.9.1"
    (run.path / "run.json").write_text(json.dumps(spec))
    run.resume(setup=f"export PYTHONPATH={tmp_path}/job/site-packages:$PYTHONPATH")
    with pytest.raises(ns.RunFailed, match=r"submitted from Python 3\.9\.1, and .* is 3\.1\d"):
        run.result()
    assert "unpickled" not in run.logs()
    (run.path / "run.json").write_text(recorded)
    run.resume()
    assert run.result() == 1
    assert said(run, "the job has shelf 2.0 (the kernel has 1.0)")
