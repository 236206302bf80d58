"""What watching costs a login node, through the magics in a real kernel.

python -m benchmarks.watching [queries] [panel] [large] [many] [reading]
"""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import psutil

import notebook_slurm as ns
from benchmarks.common import on_cluster, report, timed
from notebook_slurm import job
from notebook_slurm.store.metrics import Metrics, ProgressReport, Series, columns, journal
from notebook_slurm.store.metrics.frame import to_frame
from notebook_slurm.store.metrics.outlines import saved_outlines
from notebook_slurm.store.metrics.tables import tables_of
from tests.support import cluster as clusters
from tests.support.cluster import sh, until
from tests.support.folders import released_copy
from tests.support.kernel import MODEL_CELL, Kernel
from tests.support.lab import ask, server

LOAD = "%load_ext notebook_slurm\nimport os, time, notebook_slurm as ns\nfrom notebook_slurm import job"


def loaded_kernel():
    kernel = Kernel()
    kernel.run(LOAD)
    return kernel, psutil.Process(kernel.value("os.getpid()"))


def drain(kernel, seconds):
    give_up = time.monotonic() + seconds
    while time.monotonic() < give_up:
        while kernel.client.iopub_channel.msg_ready():
            kernel.client.get_iopub_msg()
        time.sleep(0.2)


def percent_of_a_core(kernel, process, seconds):
    process.cpu_percent()
    drain(kernel, seconds)
    return [process.cpu_percent()]


def queries(cluster):
    clusters.TOPOLOGY = clusters.TOPOLOGY.replace("CPUs=4", "CPUs=10")
    cluster.configure(MinJobAge=301)  # any new setting restarts it
    (folder := Path("bin").absolute()).mkdir()
    (counted := Path("queries").absolute()).touch()
    for name in ("squeue", "scontrol", "sinfo"):
        (folder / name).write_text(f'#!/bin/sh\necho >>{counted}\nexec {shutil.which(name)} "$@"\n')
        (folder / name).chmod(0o755)
    kernel, process = loaded_kernel()
    kernel.run(f"os.environ['PATH'] = '{folder}:' + os.environ['PATH']")
    kernel.run(
        "def work():\n    while not os.path.exists('end'): job.log(x=time.time() % 9), print('.'), time.sleep(1)"
    )
    kernel.run("runs = [ns.submit(work, mem='200M') for _ in range(20)]\nfor run in runs: display(run)\n%slurm_panel")
    for state, target in (("running", "at most 4"), ("completed", "none")):
        until(lambda state=state: kernel.value("{run.state for run in runs}") == {state}, every=1)
        drain(kernel, 5)
        before = counted.stat().st_size
        share = percent_of_a_core(kernel, process, 60)
        report(f"20 runs, {state}", [counted.stat().st_size - before], unit="queries a minute", target=target)
        report(f"their 20 panels and the list, {state}", share, unit="% of a core")
        Path("end").touch()
    kernel.close()


BUSY = """
class Busy(Net):
    def on_train_batch_end(self, *_):
        self.log_dict({"norm": torch.rand(()), "lr": 0.1 / self.global_step})
        print(f"\\x1b[32mstep\\x1b[0m {self.global_step}")
        time.sleep(0.005)
run = %slurm_fit Busy(Config(), Twice()) dm dict(logger=False, enable_checkpointing=False) --max-epochs 100000
"""


def panel(cluster):
    """A fit that logs three metrics and prints a coloured line at every step."""
    kernel, process = loaded_kernel()
    kernel.run(MODEL_CELL)
    kernel.run(BUSY)
    until(lambda: kernel.value("run.step") > 3000, every=1)
    memory, first = process.memory_info().rss, kernel.value("run.step")
    shares = [share for _ in range(3) for share in percent_of_a_core(kernel, process, 40)]
    report("a live panel", shares, unit="% of a core", target="under 5")
    steps = kernel.value("run.step") - first
    report(f"growth over {steps:,} steps", [(process.memory_info().rss - memory) / 1e6], unit="MB", target="flat")
    kernel.run("run.stop()")
    drain(kernel, 3)
    report("a finished panel", percent_of_a_core(kernel, process, 20), unit="% of a core", target="none")
    kernel.close()


def seconds_until_shown(cell, *signs):
    """In a new kernel, until widgets that hold each sign have left it."""
    kernel, _ = loaded_kernel()
    began, awaited = time.monotonic(), set(signs)
    kernel.client.execute(cell)
    while awaited:
        content = str(kernel.client.get_iopub_msg(timeout=60)["content"].get("data"))
        awaited = {sign for sign in awaited if sign not in content}
    took = time.monotonic() - began
    kernel.close()
    return took


def line_of_one_step(step):
    """Return what a step of 0.2 s or more adds to the journal, which is the slowest form to read."""
    series = Series.from_logged([step], [1 / (step + 9) + step % 7 / 99])
    tables = tables_of((name, series) for name in ("loss", "norm", "lr"))
    return journal.encode(journal.Line(time.time(), ProgressReport(step), tables=tables))


def large(cluster):
    def work():
        from notebook_slurm.runtime.worker import link

        for start in range(0, 1_000_000, 1000):
            journal.append(link.current.folder.metrics, b"".join(map(line_of_one_step, range(start, start + 1000))))
            os.write(1, (b"x" * 99 + b"\n") * 10_000)
            time.sleep(0.02)
        job.log(step=1_000_000, loss=0)
        print("the last line")

    run = ns.submit(work).wait()
    show = f"%slurm_attach {run.id}", "<svg", "the last line"
    report("a 1 GB log and a million rows", [seconds_until_shown(*show) for _ in range(5)], target="under 2 s")
    saved_outlines(run.tracker.folder).unlink()
    columns.beside(run.tracker.folder.metrics).unlink()
    report("the same from the journal alone", [seconds_until_shown(*show)])
    from notebook_slurm.ui.views import logs

    began = time.monotonic()
    assert logs.search(run.tracker.history, "The last", None)[0] == 1
    report("searching that log", [time.monotonic() - began])
    shutil.rmtree(run.path)


def reading(cluster):
    def work(names):
        for step in range(1_000_000):
            job.log(**{f"metric_{number}": 1 / (step + 9) + (step + number) % 7 / 99 for number in range(names)})

    def read_anew():
        metrics = Metrics(run.tracker.folder.metrics, Series)
        metrics.refresh()
        return to_frame(metrics.series)

    run = ns.submit(work, 3).wait()
    run.metrics.to_csv("metrics.csv", index=False)
    report("pandas reads three million values from CSV", [timed(lambda: pd.read_csv("metrics.csv")) for _ in range(5)])
    report("run.metrics reads them", [timed(read_anew) for _ in range(5)], target="half of that")
    shutil.rmtree(run.path)
    run = ns.submit(work, 20).wait()
    shown = [seconds_until_shown(f"%slurm_attach {run.id}", "<svg") for _ in range(5)]
    report("a million steps of 20 metrics in the panel", shown, target="under 1 s")
    shutil.rmtree(run.path)


def many(cluster):
    shutil.rmtree("slurm_runs", ignore_errors=True)
    for count, target in ((1000, "under 1 s"), (10_000, "")):
        for number in range(len(list(Path().glob("slurm_runs/*"))), count):
            released_copy(f"net-{number:04}")
        report(f"nbslurm ls, {count:,} runs", [timed(lambda: sh("nbslurm", "ls")) for _ in range(5)], target=target)
        shown = [seconds_until_shown("%slurm_panel", f"of {count:,}") for _ in range(5)]
        report(f"%slurm_panel, {count:,} runs", shown, target=target)
        with tempfile.TemporaryDirectory() as scratch, server(Path(scratch)) as (url, _):
            first = timed(lambda url=url: ask(url, "nbslurm/runs"))
            report(f"the sidebar's first list, {count:,} runs", [first], target=target)


if __name__ == "__main__":
    with on_cluster() as cluster:
        for name in sys.argv[1:] or ["queries", "panel", "large", "many", "reading"]:
            globals()[name](cluster)
