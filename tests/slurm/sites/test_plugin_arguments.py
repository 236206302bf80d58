"""Sites whose plugins take their own arguments to sbatch and srun."""

import os

import pytest

import notebook_slurm as ns
from tests.support.cluster import sh

pytestmark = pytest.mark.both_sites


def test_extra_words_reach_sbatch_and_srun(cluster):
    words = {"sbatch_args": ["--comment", "it's a \\ #1"], "srun_args": "--job-name='a step'"}
    run = ns.submit(lambda: os.popen("squeue -hs -o %j").read(), **words)
    assert "a step" in run.result()
    assert sh("squeue", "-h", "-t", "all", "-j", run.job_id, "-o", "%k") == "it's a \\ #1"
