"""`setup` lines do what they would do in a job script."""

import os
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import notebook_slurm as ns
from tests.support.work import environment
from tests.training import said


def test_the_failing_line_and_its_complaint_are_quoted(backend):
    with pytest.raises(ns.RunFailed) as raised:
        ns.submit(print, setup=["set -x", "modulle load cuda && echo loaded"]).result()
    headline = str(raised.value).splitlines()[0]
    assert "the setup line `modulle load cuda && echo loaded` failed" in headline
    assert headline.endswith("modulle: command not found")


def test_the_work_runs_where_setup_ends_up(backend):
    Path("project/inner").mkdir(parents=True)
    runs = [
        ns.submit(os.getcwd, setup="cd project"),
        ns.submit(os.getcwd, setup="cd inner", chdir="project"),
        ns.submit(os.getcwd, setup="true", chdir="project"),
    ]
    assert [os.path.relpath(run.result()) for run in runs] == ["project", "project/inner", "project"]


def make_environment(name, has_packages):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", name], check=True)
    if has_packages:
        packages = Path(sysconfig.get_path("purelib", vars={"base": name}))
        (packages / "ours.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")
    return Path(name).absolute()


def test_an_environment_that_setup_activates_is_used_or_the_history_says_why_not(backend, monkeypatch):
    whole, bare = make_environment("whole", has_packages=True), make_environment("bare", has_packages=False)
    monkeypatch.setenv("PATH", f"{whole}/bin:{os.environ['PATH']}")  # as when Jupyter itself runs from there
    assert ns.submit(lambda: sys.prefix, setup="true spack env activate cuda").result() == sys.prefix
    in_whole, in_bare, as_told = (
        ns.submit(lambda: sys.prefix, setup=f"source {prefix}/bin/activate", **options)
        for prefix, options in ((whole, {}), (bare, {}), (whole, {"python": sys.executable}))
    )
    assert [run.result() for run in (in_whole, in_bare, as_told)] == [str(whole), sys.prefix, sys.prefix]
    assert said(in_whole, f"the work runs in {whole}/bin/python")
    assert said(in_bare, f"setup activates {bare}/bin/python, which lacks notebook-slurm")


def test_the_module_function_reaches_setup(cluster, monkeypatch):
    monkeypatch.setenv("BASH_FUNC_module%%", '() { export LOADED="$2"; }')
    assert ns.submit(lambda: os.environ["LOADED"], setup="module load cuda").result() == "cuda"


def test_a_job_that_dies_before_it_can_speak_is_explained_by_its_log(backend):
    # Each breaks the job's own code at another moment: on import, and once the attempt has been recorded.
    faults = {"on import": "import sys; sys.modules['select'] = None", "later": "import os; del os.pipe2"}
    runs = {}
    for name, code in faults.items():
        Path(name).mkdir()
        Path(name, "sitecustomize.py").write_text(code)
        runs[name] = ns.submit(print, wrapper=["env", f"PYTHONPATH={Path(name).absolute()}"])
    runs["no program"] = ns.submit(print, wrapper="no-such-program")
    reasons = {name: run.wait().summary().reason for name, run in runs.items()}
    assert reasons["on import"].startswith("the job ended before the work began: ModuleNotFoundError: import of select")
    assert reasons["later"].startswith("its job died: AttributeError: module 'os' has no attribute 'pipe2'")
    assert reasons["no program"].endswith("no-such-program: not found")


def test_setup_lines_run_first_and_their_failure_is_named(backend):
    assert ns.submit(environment(), setup="export FROM_SETUP=$((1 + 2))").result()["FROM_SETUP"] == "3"
    with pytest.raises(ns.RunFailed, match=r"before the work began.*modulle: command not found"):
        ns.submit(environment(), setup=["modulle load cuda"]).result()
