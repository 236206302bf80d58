"""What a session saves, and what large data costs to submit, through the magics in a real kernel.

python -m benchmarks.sessions [start] [idle] [data]
"""

import os
import sys
import time
from pathlib import Path

import psutil

from benchmarks.common import on_cluster, report
from benchmarks.waiting import OWN_OPTIONS, THEIRS, prepared_kernel, seconds_to_first_step
from tests.support.cluster import sh, until

IN_A_CELL = "%%slurm\nL.Trainer(max_epochs=1, **quiet).fit(model, dm)"
DASK = """
from dask_jobqueue import SLURMCluster
from distributed import Client
scheduler = {"dashboard_address": None, "host": "login"}
workers = SLURMCluster(cores=1, memory="1400MB", n_workers=1, scheduler_options=scheduler)
dask = Client(workers)
on_dask = lambda: dask.submit(lambda: L.Trainer(max_epochs=1, **quiet).fit(model, dm), pure=False).result()
on_dask()
"""


def start(cluster):
    kernel = prepared_kernel()

    def sample(cell, count):
        samples = []
        for place in range(count):
            until(lambda: kernel.value("not any(run.tracker.is_live for run in ns.runs() if run.name != 'session')"))
            time.sleep(1 + 3 * place / count if cell.startswith("job") else 1)  # over Slurm's three-second beat
            samples.append(seconds_to_first_step(lambda: kernel.run(cell)))
            if cell.startswith("job"):
                until(lambda: not cluster.jobs())
        return samples

    kernel.run("import notebook_slurm as ns")
    theirs = sample(THEIRS.format(1), 10)
    kernel.run("%slurm_session start --wait")
    for what, cell in (("%slurm_fit", OWN_OPTIONS.format(1)), ("%%slurm", IN_A_CELL)):
        report(f"{what} to first step in a session", sample(cell, 15), theirs, target="ratio at most 0.067")
    kernel.run("def timed():\n    began = time.time()\n    ns.submit(abs, -1).result()\n    return time.time() - began")
    report("ns.submit to its result in a session", [kernel.value("timed()") for _ in range(15)])
    kernel.run("%slurm_session stop")
    kernel.run(DASK)
    report("a warm dask-jobqueue worker, to first step", sample("on_dask()", 15))
    kernel.run("dask.close(); workers.close()")
    kernel.close()


def idle(cluster):
    kernel = prepared_kernel()
    kernel.run("%slurm_session start --wait")
    processes = cluster.job_processes()
    time.sleep(3)
    for process in processes:
        process.cpu_percent()
    time.sleep(60)
    report("an idle session", [sum(each.cpu_percent() for each in processes)], unit="% of a core", target="under 1")
    kernel.run("%slurm_session stop")
    kernel.close()


DATA = {
    "one tensor": "torch.rand(250_000, 1000)",
    "an array's columns": "np.random.rand(125_000, 1001)[:, :-1]",
    "a DataFrame": "pd.DataFrame({f'c{each}': np.random.rand(1_250_000) for each in range(100)})",
    "10,000 tensors": "[torch.rand(25_000) for _ in range(10_000)]",
}
HOLDER = """
import numpy as np, pandas as pd
class Holder(Data):
    pass
dm = Holder()
dm.data = {}
"""
PEERS = "job = by_hand(lambda: L.Trainer(**quiet).fit(model, dm), hold=True, max_pickle_size_gb=10)"


def data(cluster):
    """Jobs are held, so that only the submitting is measured."""
    for shape, making in DATA.items():
        kernel = prepared_kernel()
        kernel.run("run = %slurm_fit model dm quiet --max-epochs 1 --hold")
        kernel.run(HOLDER.format(making))
        process = psutil.Process(kernel.value("os.getpid()"))

        def measured(cell, kernel=kernel, process=process):
            os.sync()
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
            before, written, began = process.memory_info().rss, process.io_counters().write_chars, time.monotonic()
            kernel.run(cell)
            peak = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
            return time.monotonic() - began, (peak - before) / 1e6, (process.io_counters().write_chars - written) / 1e6

        ours = [measured(OWN_OPTIONS.format(1) + " --hold") for _ in range(4)]
        theirs = [measured(PEERS) for _ in range(3)]
        report(f"{shape}: first submit", [ours[0][0]], [theirs[0][0]])
        report(f"{shape}: second submit", *([each[0] for each in side] for side in (ours[1:], theirs)), target="0.5")
        peaks = ([max(each[1] for each in side)] for side in (ours, theirs))
        report(f"{shape}: added memory", *peaks, unit="MB", target="100 MB")
        report(f"{shape}: written again", [each[2] for each in ours[1:]], unit="MB")
        kernel.close()
        cluster.clear()
        sh("rm", "-r", "submitit", "slurm_runs")


if __name__ == "__main__":
    with on_cluster() as cluster:
        for name in sys.argv[1:] or ["start", "idle", "data"]:
            globals()[name](cluster)
