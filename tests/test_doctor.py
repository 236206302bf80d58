"""`nbslurm doctor`, and the ways to start a task that it has to prove: another interpreter and a wrapper."""

import os
import sys
from pathlib import Path

import pytest

import notebook_slurm as ns
from notebook_slurm import cli
from notebook_slurm.client import doctor


def program(name, text):
    (path := Path(name).absolute()).write_text(f"#!/bin/bash\n{text}\n")
    path.chmod(0o755)
    return path


def examine(capsys, *words):
    status = cli.main(["doctor", *map(str, words)])
    lines = capsys.readouterr().out.splitlines()
    return status, {line[6:20].strip(): f"{line[:5].strip()}: {line[21:]}" for line in reversed(lines)}, lines


def test_the_doctor_proves_a_cluster_through_a_container(cluster, capsys):
    # As a container does, it gives the task mounts of its own, and the task's Python exists only among them.
    Path("image").mkdir(), Path("inside").mkdir()
    program("image/python", f'exec {sys.executable} "$@"')
    box = program("a box", '''exec unshare --mount bash -c 'mount --bind "$0" inside && exec "$@"' "$@"''')
    python = Path("inside/python").absolute()
    status, found, lines = examine(capsys, "-p", "debug", "-N2", "--wrapper", f"'{box}' image", "--python", python)
    assert status == 0, lines
    for subject in ("settings", "Slurm", "shared folder", "signals", "requeue", "interpreter"):
        assert found[subject].startswith("ok"), lines
    assert "n[1-2]" in found["shared folder"]
    assert "after a requeue" in found["requeue"]
    assert "Lab extension" in found
    assert os.listdir("slurm_runs") == []


def test_the_doctor_says_what_to_fix(cluster, capsys, monkeypatch):
    def failure(*words):
        status, _, lines = examine(capsys, *words)
        (line,) = (line for line in lines if line.startswith("FAIL"))
        assert status == 1
        return line

    assert "Partitions: main" in failure("-p", "nope")
    assert "Set root to a folder that the nodes share" in failure("--root", cluster.local)
    assert "Set root to one" in failure("--root", f"{sys.executable}/runs")
    monkeypatch.setattr(doctor, "_SIGNAL_SECONDS", 2)
    assert "must exec its command or pass signals on" in failure("--wrapper", program("deaf", '"$@"; exit'))
    Path("notebook_slurm.toml").write_text("partiton = 'main'")
    assert "Did you mean partition?" in failure()


@pytest.mark.slow
def test_the_doctor_works_without_slurm_and_a_missing_lab_extension_is_advice(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "_LAB_FILES", ["no/such/file"])
    status, found, lines = examine(capsys)
    assert status == 0, lines
    assert [found[subject][:2] for subject in ("Slurm", "Lab extension", "requeue")] == ["no", "no", "ok"]


def test_another_interpreter_and_a_wrapper_stay_with_the_run(backend, monkeypatch):
    program("other", f'OTHER=yes exec {sys.executable} "$@"')
    Path("look.py").write_text("import os; print(os.environ['OTHER'], os.environ['WRAPPED']); raise ValueError")
    monkeypatch.setenv("WHERE", "$(touch made); here")
    run = ns.script("look.py", python="./other", wrapper="env WRAPPED=$WHERE").wait()
    monkeypatch.chdir("..")
    run.resume()
    assert run.wait().logs().count("yes $(touch made); here\n") == 2
    assert not list(Path().rglob("made"))
