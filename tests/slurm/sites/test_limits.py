"""Sites that limit the size of an array and the number of submitted jobs."""

import time

import pytest

import notebook_slurm as ns
from notebook_slurm.backends.slurm_tools import commands
from tests.support.cluster import sh, until

pytestmark = pytest.mark.both_sites


@pytest.mark.parametrize(("largest", "at_once"), [(11, None), (11, 3), (4, 2)])
def test_a_map_larger_than_an_array_is_split(any_cluster, largest, at_once):
    any_cluster(MaxArraySize=largest)

    def square(number):
        began = time.time()
        print("item", number)
        return number**2, began, time.time()

    count = 23 if largest == 11 else 5
    runs = ns.map(square, range(count), max_concurrent=at_once, mem="400M", hold=True)
    queue = commands.queue()
    assert [queue[run.tracker.folder.job_script(1)].id for run in runs] == [run.job_id for run in runs]
    assert [run.id.rpartition("-")[2] for run in runs] == list(map(str, range(count)))
    if at_once:
        throttled, last = (sh("scontrol", "show", "job", run.job_id) for run in (runs[0], runs[-1]))
        assert "Dependency=afterany" in last and ("ArrayTaskThrottle=3" in throttled or largest == 4)
    sh("scontrol", "release", ",".join(dict.fromkeys(run.job_id.partition("_")[0] for run in runs)))
    results = [run.result() for run in runs]
    assert [value for value, _, _ in results] == [number**2 for number in range(count)]
    assert all("job starts" in (run.path / "jobs/1.log").read_text() for run in runs)


@pytest.mark.second_site
def test_a_map_over_the_submit_limit_is_refused_whole(cluster):
    with cluster.submit_limit(15), pytest.raises(ns.SlurmError, match="you may have no more jobs in the queue"):
        ns.map(abs, range(23), hold=True)
    until(lambda: not cluster.jobs())
    assert ns.runs() == []
