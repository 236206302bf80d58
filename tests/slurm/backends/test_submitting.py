"""Submitting from inside another job, and from folders that are oddly named or not shared."""

import os
import sys
from pathlib import Path

import pytest

import notebook_slurm as ns
from tests.support.cluster import sh
from tests.support.work import environment


def test_a_kernel_inside_a_job_gets_the_same_job_as_one_on_a_login_node(cluster):
    Path("inner.py").write_text("""
import json, os, notebook_slurm as ns
before = dict(os.environ)
seen = ns.submit(lambda: dict(os.environ), nodes=2, cpus_per_task=2).result()
assert before == dict(os.environ)
names = "WORLD_SIZE SLURM_CPUS_ON_NODE SLURM_MEM_PER_NODE CUDA_VISIBLE_DEVICES SLURM_JOB_PARTITION MINE".split()
print(json.dumps({name: seen.get(name) for name in names}))
""")
    from_login = sh("env", "MINE=1", sys.executable, "inner.py")
    portal = ["env", "MINE=1", "SBATCH_EXPORT=NONE", "SLURM_EXPORT_ENV=NONE", "SBATCH_GRES=gpu:2"]
    from_job = sh("srun", "-p", "debug", "--mem=900", "--gres=gpu:1", *portal, sys.executable, "inner.py")
    assert from_job == from_login
    assert '"WORLD_SIZE": "2", "SLURM_CPUS_ON_NODE": "2"' in from_job
    assert '"MINE": "1"' in from_job


def test_odd_folder_names_and_option_values_stay_text(backend, monkeypatch):
    (folder := Path("""it's a "100%" $(touch made) %j #x""").absolute()).mkdir()
    monkeypatch.chdir(folder)
    comment = """a 'b' "c" \\d #e $(touch made)"""
    run = ns.submit(lambda: (print("here"), os.getcwd())[1], comment=comment, name="a b/../c")
    assert run.result() == str(folder)
    assert "here" in run.logs()
    assert "job starts" in (run.path / "jobs/1.log").read_text()
    assert run.path.parent == folder / "slurm_runs"
    assert not list(folder.parent.rglob("made"))
    if backend == "slurm":
        assert sh("squeue", "-h", "-t", "all", "-j", run.job_id, "-o", "%k") == comment


def test_a_folder_that_the_nodes_cannot_see_is_named(cluster):
    with pytest.raises(ns.RunFailed, match=f"the node cannot write to {cluster.local}"):
        ns.submit(environment(), root=cluster.local).result(timeout=40)
