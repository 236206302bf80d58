"""What the benchmarks share: the test cluster with Slurm's default timings, the peer, and the report."""

import os
import statistics
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support import cluster as clusters

REPOSITORY = str(Path(__file__).parents[1])


@contextmanager
def on_cluster():
    if why := clusters.obstacle():
        sys.exit(why)
    cluster = clusters.Cluster()
    (work := cluster.path / "work").mkdir()
    os.chdir(work)
    os.environ |= {
        "XDG_STATE_HOME": str(work),
        "XDG_CONFIG_HOME": str(work),
        "PYTHONPATH": os.pathsep.join(filter(None, [REPOSITORY, os.environ.get("PYTHONPATH")])),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "OMP_NUM_THREADS": "1",
        "PYTHONWARNINGS": "ignore",
    }
    try:
        yield cluster.configure()
    finally:
        os.chdir("/")
        cluster.close()


def by_hand(function, nodes=1, hold=False, max_pickle_size_gb=1.0, **parameters):
    """The peer: submitit as its documentation uses it, with the signal that Lightning's documentation asks for."""
    import submitit

    executor = submitit.AutoExecutor("submitit", slurm_max_pickle_size_gb=max_pickle_size_gb)
    executor.update_parameters(
        timeout_min=60,
        nodes=nodes,
        tasks_per_node=1,
        slurm_additional_parameters={"signal": "USR1@90", "requeue": True} | ({"hold": True} if hold else {}),
        **parameters,
    )
    return executor.submit(function)


def timed(action):
    began = time.monotonic()
    action()
    return time.monotonic() - began


def report(what, ours, theirs=None, unit="s", target=""):
    """Medians, with the range of the samples."""

    def summary(samples):
        spread = f" ({min(samples):.3g} to {max(samples):.3g}, n={len(samples)})" if len(samples) > 1 else ""
        return f"{statistics.median(samples):.4g} {unit}{spread}"

    line = f"{what}: ours {summary(ours)}"
    if theirs:
        line += f"; peer {summary(theirs)}; ratio {statistics.median(ours) / statistics.median(theirs):.3f}"
    print(line + f"  [target: {target}]" * bool(target), flush=True)
