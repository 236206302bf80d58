"""Starting a task with another interpreter and a wrapper."""

import sys
from pathlib import Path

import notebook_slurm as ns
from tests.support.programs import program


def test_another_interpreter_and_a_wrapper_stay_with_the_run(backend, monkeypatch):
    program("other", f'OTHER=yes exec {sys.executable} "$@"')
    Path("look.py").write_text("import os; print(os.environ['OTHER'], os.environ['WRAPPED']); raise ValueError")
    monkeypatch.setenv("WHERE", "$(touch made); here")
    run = ns.script("look.py", python="./other", wrapper="env WRAPPED=$WHERE").wait()
    monkeypatch.chdir("..")
    run.resume()
    assert run.wait().logs().count("yes $(touch made); here\n") == 2
    assert not list(Path().rglob("made"))
