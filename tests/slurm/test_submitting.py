"""What reaches the job, and what must not."""

import functools
import hashlib
import importlib
import multiprocessing
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import notebook_slurm as ns
from tests.support.cluster import sh, until
from tests.training import QUIET, Net, assert_same_weights, loaders, plain_ddp_fit, said, submit_fit


def environment():
    return lambda: dict(os.environ)


def files_with(word, *folders):
    files = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    return [path for path in files if word.encode() in path.read_bytes()]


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


def test_tokens(backend, monkeypatch, tmp_path):
    hub, mine = os.urandom(16).hex(), os.urandom(4).hex()
    for name in ("JUPYTERHUB_API_TOKEN", "JPY_API_TOKEN", "JUPYTER_TOKEN", "COPIED"):
        monkeypatch.setenv(name, hub)
    monkeypatch.setenv("HF_TOKEN", mine)
    monkeypatch.setenv("DATABASE_URL", f"postgres://me:{mine}@db/x")

    def look():
        values = "".join(os.environ.values())
        return "JUPYTERHUB_API_TOKEN" in os.environ, "COPIED" in os.environ, os.environ["HF_TOKEN"][::-1], len(values)

    run = ns.submit(look)
    assert run.result()[:3] == (False, False, mine[::-1])
    places = (tmp_path, ".", os.environ["XDG_STATE_HOME"])
    assert files_with(hub, *places) == files_with(mine, *places) == []
    assert run.path.stat().st_mode & 0o777 == 0o700


@pytest.mark.slow
def test_the_same_work_five_times_draws_five_streams_and_seeded_work_repeats():
    def draw():
        return [torch.rand(50).tolist(), np.random.rand(50).tolist(), [random.random() for _ in range(50)]]

    torch.manual_seed(1), np.random.seed(1), random.seed(1)
    runs = [ns.submit(draw) for _ in range(5)]
    torch.manual_seed(1), np.random.seed(1), random.seed(1)
    drawn = [run.result() for run in runs]
    assert drawn[0] == draw()
    assert len({value for each in drawn for stream in each for value in stream}) == 5 * 3 * 50


@pytest.mark.slow
def test_torchs_flags_and_large_data_travel():
    big, array = torch.arange(1_000_000.0), np.arange(500_000)
    view = big[10:]

    def look(big, view, array):
        big[10], array[0] = -1, -1
        mapped = Path("/proc/self/maps").read_text().count("/.data-")
        flags = torch.get_default_dtype(), torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark
        return float(view[0]), int(array.sum()), mapped, flags

    torch.set_default_dtype(torch.float64), torch.set_float32_matmul_precision("medium")
    torch.backends.cudnn.benchmark = True
    try:
        run = ns.submit(look, big, view, array)
    finally:
        torch.set_default_dtype(torch.float32), torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.benchmark = False
    assert run.result() == (-1, array.sum() - 1, 2, (torch.float64, "medium", True))
    assert (run.path / "payload.pkl").stat().st_size < 100_000

    def data_files():
        return {path: path.stat().st_mtime_ns for path in Path("slurm_runs").glob(".data-*/*")}

    written = data_files()
    assert len(written) == 2
    assert ns.submit(lambda big: float(big[10]), big).result() == 10
    assert data_files() == written


def test_every_attempt_runs_the_code_as_submitted(cluster, monkeypatch, tmp_path):
    Path("helper.py").write_text("import pathlib\nVALUE = 1\nDATA = pathlib.Path(__file__).with_name('d').read_text()")
    Path("lazy.py").write_text("VALUE = 1")
    Path("d").write_text("data")
    (editable := tmp_path / "checkout/package").mkdir(parents=True)
    (editable / "__init__.py").write_text("")
    (editable / "inner.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(os.getcwd())
    monkeypatch.syspath_prepend(editable.parent)
    helper, _ = importlib.import_module("helper"), importlib.import_module("package")

    def read():
        import lazy
        from package import inner

        print("values", helper.VALUE, lazy.VALUE, inner.VALUE, helper.DATA)
        raise ValueError

    def edit(value):
        for path in (Path("helper.py"), Path("lazy.py"), editable / "inner.py"):
            path.write_text(f"VALUE = {value}")

    run = ns.submit(read, hold=True)
    edit(22)
    until(lambda: "held" in run.summary().reason)
    sh("scontrol", "release", run.job_id)
    assert run.wait().state == "failed"
    edit(333)
    run.resume(hold=False)
    assert run.wait().logs().count("values 1 1 1 data") == 2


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


def test_setup_lines_run_first_and_their_failure_is_named(backend):
    assert ns.submit(environment(), setup="export FROM_SETUP=$((1 + 2))").result()["FROM_SETUP"] == "3"
    with pytest.raises(ns.RunFailed, match=r"before the work began.*modulle: command not found"):
        ns.submit(environment(), setup=["modulle load cuda"]).result()


def test_a_folder_that_the_nodes_cannot_see_is_named(cluster):
    with pytest.raises(ns.RunFailed, match=f"the node cannot write to {cluster.local}"):
        ns.submit(environment(), root=cluster.local).result(timeout=40)


def wrap_command(monkeypatch, name, lines):
    """Put a shell script in front of a real Slurm command, which it knows as $REAL."""
    (folder := Path("bin").absolute()).mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/bash\nREAL={shutil.which(name)}\n{lines}\n")
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


def test_a_lost_reply_from_sbatch_gives_exactly_one_job(cluster, monkeypatch):
    complaint = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"
    wrap_command(monkeypatch, "sbatch", f'$REAL "$@" >/dev/null; echo "{complaint}" >&2; exit 1')
    run = ns.submit(lambda: 1, hold=True)
    assert cluster.jobs() == [run.job_id]


def test_a_requeue_goes_on_where_nodes_may_neither_requeue_nor_submit(cluster, monkeypatch):
    wrap_command(monkeypatch, "sbatch", '[[ $(hostname) == login ]] && exec $REAL "$@"; echo "not from here"; exit 1')

    def count():
        from notebook_slurm import job

        for _ in job.steps(100):
            time.sleep(0.2 * (os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"))

    run = ns.submit(count, no_requeue=True)
    until(lambda: run.step)
    run.requeue()
    assert (run.wait().state, run.attempt) == ("completed", 2)
    assert said(run, "not from here")


def test_one_query_covers_all_runs_and_backs_off(cluster, monkeypatch):
    wrap_command(monkeypatch, "squeue", f'date +%s.%N >>{Path.cwd()}/queries; exec $REAL "$@"')
    with ThreadPoolExecutor(4) as threads:
        runs = list(threads.map(lambda _: ns.submit(lambda: 1, hold=True), range(8)))
    assert len({run.job_id for run in runs}) == 8

    def gaps():
        return np.diff(list(map(float, Path("queries").read_text().split())))

    until(lambda: all("held" in run.summary().reason and run.state == "pending" for run in runs))
    until(lambda: gaps().max(initial=0) > 3)
    assert len(gaps()) < 20


def test_ranks_meet_though_the_usual_ports_are_taken_and_the_job_is_named_bash(cluster):
    def build():
        return Net(), loaders(), {"max_epochs": 1}

    squat = "import socket, sys; s = [socket.create_server(('', p)) for p in (29500, 29400, 12910)]; sys.stdin.read()"
    squatter = subprocess.Popen([*cluster.on("n1"), sys.executable, "-c", squat], stdin=subprocess.PIPE)
    try:
        expected = plain_ddp_fit(build, nodes=2).result()
        run = submit_fit(lambda: (*build()[:2], {"max_epochs": 1, "num_nodes": 2}), job_name="bash")
        assert_same_weights(run.result(), expected)
    finally:
        squatter.communicate()
    assert said(run, "attempt 1 on n[1-2]")
    assert run.step == 6


def test_a_fit_gets_one_task_per_gpu_and_every_task_sees_its_nodes_gpus(cluster):
    Path("look.py").write_text("import os; print('sees', os.environ['CUDA_VISIBLE_DEVICES'], os.environ['WORLD_SIZE'])")
    assert ns.script("look.py", gpus=4, nodes=2).wait().logs().count("sees 0,1 4") == 4
    assert ns.submit(environment(), gpus=2).result()["WORLD_SIZE"] == "1"


@pytest.mark.slow
def test_every_logged_metric_arrives_and_the_users_callbacks_and_loggers_work():
    import pytorch_lightning as pl

    class Old(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = None

        def setup(self, stage):
            self.layer = torch.nn.Linear(8, self.trainer.max_epochs)

        def training_step(self, batch, index):
            self.log("hidden", float(index), logger=False)
            if index == 3:
                self.log("rare", 7.0)
            return self.layer(batch[0]).mean()

        def validation_step(self, batch, index, dataloader_idx):
            self.log("which", float(dataloader_idx))

        def on_train_epoch_end(self):
            self.log("at_end", 9.0)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.25)

    train, validation = loaders()
    monitor = pl.callbacks.LearningRateMonitor()
    trainer = pl.Trainer(max_epochs=1, logger=pl.loggers.CSVLogger("mine"), callbacks=monitor, log_every_n_steps=6)
    trainer.callbacks.append(pl.callbacks.LambdaCallback(on_train_end=lambda *_: print("my callback")))
    run = ns.fit(Old(), train, [validation, validation], trainer=trainer).wait()
    metrics = {name: column.dropna().to_dict() for name, column in run.metrics.set_index("step").items()}
    assert metrics.pop("hidden") == {step + 1: step for step in range(12)}
    assert set(metrics.pop("lr-SGD").values()) == {0.25}
    assert metrics == {
        "rare": {4: 7},
        "which/dataloader_idx_0": {12: 0},
        "which/dataloader_idx_1": {12: 1},
        "at_end": {12: 9},
    }
    assert "my callback" in run.logs()
    assert torch.equal(run.result().layer.bias, torch.load(run.checkpoints[-1])["state_dict"]["layer.bias"])
    assert "at_end" in Path("mine/lightning_logs/version_0/metrics.csv").read_text()


def test_what_cannot_be_pickled_is_named_by_its_path():
    database = socket.socket()

    def lookup():
        return database.fileno()

    class Uses(Net):
        def training_step(self, batch):
            return lookup()

    with database, pytest.raises(ns.UsageError, match=r"^Uses.training_step -> lookup -> database cannot be sent"):
        ns.fit(Uses(), *loaders(), trainer=QUIET)
    with pytest.raises(ns.UsageError, match=r"^argument 1.lock"):
        ns.submit(functools.partial(print, end=""), {"lock": multiprocessing.Lock()})
    assert os.listdir() == []


def test_back_to_back_distributed_runs_never_clash(cluster):
    def add():
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        return int(total), os.environ["MASTER_PORT"]

    runs = [ns.submit(add, nodes=2) for _ in range(2)]
    totals, ports = zip(*(run.result() for run in runs), strict=True)
    assert totals == (2, 2)
    assert len(set(ports)) == 2


@pytest.mark.slow
def test_the_demo_trains_locally_where_there_is_no_slurm(monkeypatch):
    monkeypatch.delenv("NOTEBOOK_SLURM_LOCAL")
    Path("bin").mkdir()
    Path("bin/bash").symlink_to(shutil.which("bash"))
    output = sh("env", "-u", "SLURM_CONF", f"PATH={Path('bin').absolute()}", shutil.which("nbslurm"), "demo")
    assert "local: on this machine" in output
    assert "resumed exactly at step" in output
    assert int(re.search(r"Accuracy went from \d+% to (\d+)%", output)[1]) > 90


@pytest.mark.slow
def test_data_of_any_shape_is_written_once_and_a_changed_element_is_never_missed():
    table = np.random.rand(300_000, 4)
    data = {
        "gaps": table[:, :-1],
        "columns": np.asfortranarray(table)[:-1],
        "times": np.arange(200_000).astype("datetime64[s]"),
        "tensors": [torch.rand(25_000) for _ in range(300)],
        "arrays": [np.random.rand(3_001) for _ in range(500)],
    }

    def files():
        return {path: path.stat().st_size for path in Path("slurm_runs").glob(".data-*/*")}

    def digest(data):
        parts = [part for each in data.values() for part in (each if isinstance(each, list) else [each])]
        return [(part.shape, hashlib.md5(np.asarray(part).tobytes()).hexdigest()) for part in parts]

    run = ns.submit(digest, data)
    assert run.result() == digest(data)
    assert (run.path / "payload.pkl").stat().st_size < 5_000_000
    before = files()
    ns.submit(len, data).cancel()
    assert files() == before
    table[123_456, 1] += 1
    data["tensors"][250].numpy()[7] += 1  # unseen by torch's count of writes
    assert ns.submit(digest, data).result() == digest(data)
    assert len(files()) <= len(before) + 3
    for path, size in files().items():
        path.chmod(0o600), os.truncate(path, size // 2)
    with pytest.raises(ns.UsageError, match="is cut short"):
        run.outputs.unpack()
    assert ns.submit(digest, data).result() == digest(data)
