"""The `job` module outside a job."""

from notebook_slurm import job


def test_outside_a_job_it_is_all_harmless():
    assert list(job.steps(3, model=object())) == [0, 1, 2]
    job.log(loss=1.0)
    assert job.received("USR1") is False
