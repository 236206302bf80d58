"""`nbslurm doctor`, on a cluster."""

import json
import os
import sys
from pathlib import Path

import pytest

from notebook_slurm.client.doctor import nodes
from notebook_slurm.ui.cli import main
from tests.support.programs import examine, program


def test_the_doctor_proves_a_cluster_through_a_container(cluster, as_root, capsys):
    # As a container does, it gives the task mounts of its own, and the task's Python exists only among them.
    Path("image").mkdir(), Path("inside").mkdir()
    program("image/python", f'exec {sys.executable} "$@"')
    box = program("a box", '''exec unshare --mount bash -c 'mount --bind "$0" inside && exec "$@"' "$@"''')
    python = Path("inside/python").absolute()
    status, found, lines = examine(capsys, "-p", "debug", "-N2", "--wrapper", f"'{box}' image", "--python", python)
    assert status == 0, lines
    for subject in ("settings", "Slurm", "shared folder", "signals", "requeue", "interpreter", "locks", "training"):
        assert found[subject].startswith("ok"), lines
    assert "n[1-2]" in found["shared folder"]
    assert "after a requeue" in found["requeue"]
    assert found["process group"] == "ok: 2 ranks on n[1-2] added up a tensor with gloo"
    assert "on 2 CPU tasks, a fit that resumed exactly at step" in found["training"]
    assert "Lab extension" in found
    assert os.listdir("slurm_runs") == []


def test_the_doctor_says_what_to_fix(any_cluster, capsys, monkeypatch):
    cluster = any_cluster(ProctrackType="proctrack/cgroup")  # where a signal reaches a wrapper and not its children

    def failure(*words):
        status, _, lines = examine(capsys, *words)
        (line,) = (line for line in lines if line.startswith("FAIL"))
        assert status == 1
        return line

    assert "Partitions: main" in failure("-p", "nope")
    assert "Set root to a folder that the nodes share" in failure("--root", cluster.local)
    assert "Set root to one" in failure("--root", f"{sys.executable}/runs")
    monkeypatch.setattr(nodes, "_SIGNAL_SECONDS", 2)
    assert "must exec its command or pass signals on" in failure("--wrapper", program("deaf", '"$@"; exit'))
    Path("notebook_slurm.toml").write_text("partiton = 'main'")
    assert "Did you mean partition?" in failure()


@pytest.mark.both_sites
def test_the_doctor_finds_nodes_that_cannot_form_a_process_group(cluster, capsys):
    status, found, lines = examine(capsys, "-N2", "--setup", "export GLOO_SOCKET_IFNAME=nothing")
    assert status == 1, lines
    assert found["process group"].startswith("FAIL") and "--interface" in found["process group"]
    assert "training" not in found


@pytest.mark.second_site
def test_the_doctor_passes_where_a_user_may_have_one_job(cluster, capsys):
    with cluster.submit_limit(1):
        status, found, lines = examine(capsys, "-N2")
    assert status == 0, lines
    assert [found[subject][:2] for subject in ("locks", "process group", "training")] == ["ok"] * 3


def test_the_report_names_no_person_place_or_secret(cluster, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    setup = "echo denied $HF_TOKEN on $(hostname) in $PWD/x >&2; false grant-4711"
    assert main.main(["doctor", "--json", "-t", "3", "--comment", "grant-4711", "--setup", setup]) == 1
    printed = capsys.readouterr().out
    report = json.loads(printed)
    assert not report["passed"]
    assert (report["options"]["time"], report["options"]["setup"]) == ("00:03:00", "<set>")
    assert report["slurm"]["ProctrackType"].startswith("proctrack/")
    assert report["findings"][-2] == {
        "verdict": "FAIL",
        "subject": "job",
        "mentions": ["ended before the work began", "the setup line", "the run is failed"],
    }
    assert [
        word for word in ("hunter2", "grant-4711", "scavenger", "n1", os.getcwd(), sys.prefix) if word in printed
    ] == []
