"""What a user waits for, through the magics in a real kernel.

python -m benchmarks.waiting [load] [start] [log] [requeue]
"""

import random
import re
import statistics
import sys
import time
from pathlib import Path

from benchmarks.common import on_cluster, report
from tests.support.cluster import sh, until
from tests.support.kernel import MODEL_CELL, Kernel

STAMPED = """
from benchmarks.common import by_hand

class Stamped(Net):
    def on_train_batch_end(self, *_):
        if not hasattr(self, "stamp"):
            self.stamp = open("stamps", "a", buffering=1).write
            self.stamp(f"{time.time()}\\n")

model = Stamped(Config(), Twice())
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
"""
OWN_OPTIONS = "run = %slurm_fit model dm quiet --max-epochs {}"
THEIRS = "job = by_hand(lambda: L.Trainer(max_epochs={}, **quiet).fit(model, dm))"


def prepared_kernel():
    kernel = Kernel()
    for cell in ("%load_ext notebook_slurm", MODEL_CELL, STAMPED):
        kernel.run(cell)
    return kernel


def seconds_to_first_step(action):
    stamps = Path("stamps")
    stamps.unlink(missing_ok=True)
    began = time.time()
    action()
    return float(until(lambda: stamps.exists() and stamps.read_text(), timeout=400)) - began


def load(cluster):
    samples = []
    for _ in range(5):
        kernel = Kernel()
        kernel.run(
            "import time; began = time.perf_counter()\n%load_ext notebook_slurm\ntook = time.perf_counter() - began"
        )
        samples.append(kernel.value("took"))
        kernel.close()
    report("%load_ext", samples, target="under 0.3 s")


def start(cluster):
    """Slurm starts batch jobs on a three-second beat, so each pair is submitted at the same point of it."""
    kernel, samples, pairs = prepared_kernel(), {OWN_OPTIONS: [], THEIRS: []}, 10
    for pair in range(pairs):
        for cell in random.Random(pair).sample(list(samples), 2):
            sh("sbatch", "-o", "/dev/null", "--wrap", "true")
            until(lambda: not cluster.jobs())
            time.sleep(3 * pair / pairs)
            samples[cell].append(seconds_to_first_step(lambda cell=cell: kernel.run(cell.format(1))))
            until(lambda: not cluster.jobs())
    report("submit to first step", samples[OWN_OPTIONS], samples[THEIRS], target="ratio at most 1.15")
    kernel.close()


def log(cluster):
    """From print() in the job to the widget's update leaving the kernel, while curves are being drawn."""
    kernel, lines = prepared_kernel(), 200
    kernel.run(
        "import random\nclass Prints(Net):\n"
        "    def on_train_batch_end(self, *_):\n"
        "        time.sleep(random.random() * 0.3); print(f'<{time.time()}>')"
    )
    kernel.run(f"run = %slurm_fit Prints(Config(), Twice()) dm quiet --max-steps {lines}")
    delays = {}
    while len(delays) < lines:
        content = kernel.client.get_iopub_msg(timeout=60)["content"]
        for printed in re.findall(r"&lt;([\d.]+)&gt;", str(content.get("data", {}).get("state", {}).get("value"))):
            delays.setdefault(printed, time.time() - float(printed))
    report("printed line to panel", list(delays.values()))
    report("printed line to panel, p95", statistics.quantiles(delays.values(), n=20)[-1:], target="0.5 s")
    kernel.close()


def requeue(cluster):
    kernel = prepared_kernel()
    Path("brake").touch()
    seconds_to_first_step(lambda: kernel.run(OWN_OPTIONS.format(1000)))
    ours = [seconds_to_first_step(lambda: kernel.run("run.requeue()")) for _ in range(7)]
    kernel.run("run.cancel()")
    seconds_to_first_step(lambda: kernel.run(THEIRS.format(1000)))
    theirs = [seconds_to_first_step(lambda: sh("scancel", "--signal=USR1", kernel.value("job.job_id")))]
    report("Requeue to next step", ours, theirs, target="ratio at most 0.1")
    Path("brake").unlink()
    cluster.clear()
    kernel.close()


if __name__ == "__main__":
    with on_cluster() as cluster:
        for name in sys.argv[1:] or ["load", "start", "log", "requeue"]:
            globals()[name](cluster)
