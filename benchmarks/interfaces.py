"""Each feature through each interface, on a usual input and on ten times that.

python -m benchmarks.interfaces [controls] [reading] [submitting]
"""

import sys
import tempfile
import time
from pathlib import Path

import notebook_slurm as ns
from benchmarks.common import on_cluster, report, timed
from benchmarks.waiting import prepared_kernel
from tests.support.cluster import sh, until
from tests.support.lab import ask, server

WIDE = """
import notebook_slurm as ns
class Wide(Net):
    def __init__(self, megabytes):
        super().__init__(Config(), Twice())
        self.register_buffer("ballast", torch.rand(megabytes * 250_000))
    def on_train_batch_end(self, *_):
        time.sleep(0.01)
"""


def thrice(action):
    return [timed(action) for _ in range(3)]


def controls(cluster):
    kernel = prepared_kernel()
    kernel.run(WIDE)
    with tempfile.TemporaryDirectory() as scratch, server(Path(scratch)) as (url, _):
        for megabytes in (30, 300):
            kernel.run(f"run = %slurm_fit Wide({megabytes}) dm quiet --max-epochs 9999 --mem 4G")
            until(lambda: kernel.value("run.step"))
            key = kernel.value("run.id")

            def by_sidebar(action, key=key):
                until(lambda: ask(url, f"nbslurm/runs/{key}/{action}", "POST")[0] == 200)
                until(lambda: not ask(url, f"nbslurm/runs/{key}")[1]["controls"][action]["busy"])

            for action in ("checkpoint", "signal", "stacks"):
                call = f"run.{action}({'10' * (action == 'signal')});"
                for interface, act in {
                    "call": lambda call=call: kernel.run(call),
                    "command": lambda action=action, key=key: sh("nbslurm", action, key),
                    "sidebar": lambda action=action: by_sidebar(action),
                }.items():
                    report(f"{action}, {megabytes} MB, {interface}", thrice(act))
            report(f"load, {megabytes} MB, call", thrice(lambda: kernel.run("run.load();")))
            report(f"fork, {megabytes} MB, call", thrice(lambda: kernel.run("run.fork(hold=True);")))
            report(f"pause, {megabytes} MB, call", [timed(lambda: kernel.run("run.pause()"))])
            report(f"resume, {megabytes} MB, command", [timed(lambda key=key: sh("nbslurm", "resume", key))])
            report(f"cancel, {megabytes} MB, sidebar", [timed(lambda: by_sidebar("cancel"))])
            cluster.clear()
    kernel.close()


def reading(cluster):
    def work(steps):
        from notebook_slurm import job

        for step in range(steps):
            job.log(**{f"metric{each}": step % (each + 7) for each in range(10)})
            print("step", step, "of a run that prints a line at each")
        time.sleep(5)

    with tempfile.TemporaryDirectory() as scratch, server(Path(scratch)) as (url, _):
        for steps in (30_000, 300_000):
            key, kernel = ns.submit(work, steps).wait().id, prepared_kernel()
            until(lambda key=key: key in str(ask(url, "nbslurm/runs")))
            for what, act in {
                "attach, magic": lambda key=key, kernel=kernel: kernel.run(f"run = %slurm_attach {key}"),
                "metrics, call": lambda kernel=kernel: kernel.run("run.metrics;"),
                "plot, call": lambda kernel=kernel: kernel.run("run.plot();"),
                "logs, call": lambda kernel=kernel: kernel.run("run.logs();"),
                "show, command": lambda key=key: sh("nbslurm", "show", key),
                "logs, command": lambda key=key: sh("nbslurm", "logs", key),
                "open, sidebar": lambda key=key: ask(url, f"nbslurm/runs/{key}"),
            }.items():
                report(f"{what}, {steps:,} steps of 10 metrics, first time", [timed(act)])
            kernel.close()


def submitting(cluster):
    kernel = prepared_kernel()
    kernel.run("import notebook_slurm as ns, importlib")
    for count in (50, 500):
        (package := Path(f"package{count}")).mkdir()
        for number in range(count):
            (package / f"module{number}.py").write_text("import os\n" + "def f(): return os.sep\n" * 300)
        (package / "__init__.py").touch()
        kernel.run(f"importlib.invalidate_caches(); import {package}")
        fit = "run = %slurm_fit model dm quiet --max-epochs 1 --hold"
        report(f"%slurm_fit with {count} helper files", thrice(lambda fit=fit: kernel.run(fit)))
        kernel.run(f"import sys; del sys.modules['{package}']")
        mapping = f"ns.map(abs, range({count}), hold=True);"
        report(f"ns.map of {count}", thrice(lambda mapping=mapping: kernel.run(mapping)))
        cluster.clear()
    report("%slurm_fit --check", [timed(lambda: kernel.run(f"{fit} --check"))])
    kernel.close()
    cluster.clear()
    report("nbslurm doctor", [timed(lambda: sh("nbslurm", "doctor"))])
    report("nbslurm clean of those 1,650 runs", [timed(lambda: sh("nbslurm", "clean", "--older-than=0s", "--yes"))])


if __name__ == "__main__":
    with on_cluster() as cluster:
        for name in sys.argv[1:] or ["controls", "reading", "submitting"]:
            globals()[name](cluster)
