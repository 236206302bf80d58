"""Sixteen short Lightning trials, two at a time, from submitting to the results.

python -m benchmarks.tuning
"""

import os
import time

import lightning as L
import ray
from ray import tune
from ray.tune.integration.pytorch_lightning import TuneReportCheckpointCallback

import notebook_slurm as ns
from benchmarks.common import by_hand, on_cluster, report
from tests.support.cluster import until
from tests.training import Net, loaders

TRIALS, SPACE = 16, {"width": tune.randint(8, 64)}


def objective(config):
    reports = TuneReportCheckpointCallback(["val_loss"], on="validation_end")
    L.Trainer(max_epochs=2, callbacks=[reports], enable_progress_bar=False).fit(Net(**config), *loaders())


def ours():
    return ns.tune(objective, SPACE, samples=TRIALS, metric="val_loss", mode="min", cpus_per_task=2, mem="7G").result()


def as_rays_docs_have_it():
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        del os.environ[name]
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=10**9)
    tuning = tune.TuneConfig(metric="val_loss", mode="min", num_samples=TRIALS)
    where = tune.RunConfig(storage_path=os.path.abspath("ray_results"))
    grid = tune.Tuner(objective, param_space=SPACE, tune_config=tuning, run_config=where).fit()
    return [result.metrics for result in grid if not result.error]


def theirs():
    job = by_hand(as_rays_docs_have_it, cpus_per_task=2, mem_gb=7)
    until(job.paths.result_pickle.exists, timeout=600)
    return job.result()


if __name__ == "__main__":
    with on_cluster() as cluster:
        # The cluster has no route out; with this file Ray does not even try the cloud metadata addresses.
        os.environ |= {"HOME": os.getcwd(), "RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": str(cluster.local)}
        with open("ray_bootstrap_config.yaml", "w") as file:
            file.write("{}")
        samples = {ours: [], theirs: []}
        for side in (ours, theirs, ours, theirs):
            began = time.monotonic()
            assert len(side()) == TRIALS
            samples[side].append(time.monotonic() - began)
            until(lambda: not cluster.jobs())
        report("16 trials", samples[ours], samples[theirs], target="ratio at most 0.25")
