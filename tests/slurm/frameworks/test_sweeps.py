"""Sweeps. Ray only ever starts inside the test cluster, which has no route out."""

import gc
import json
import os
import random
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import lightning as L
import pytest
import ray
import torch
from ray import tune
from ray.tune.integration.pytorch_lightning import TuneReportCheckpointCallback

import notebook_slurm as ns
from notebook_slurm.frameworks.ray.trial_link import TrialLink
from tests.conftest import require
from tests.support.cluster import IS_SECOND_SITE, NODES, sh, until
from tests.training import QUIET, Brake, Net, loaders, said

BEST = {"metric": "val_loss", "mode": "min"}


def states(sweep):
    return list(sweep.trials["state"])


@pytest.fixture(autouse=True)
def nothing_outside_is_contacted(request):
    """The nodes have no route out, and count each time that a process looks for one."""
    if "any_cluster" not in request.fixturenames:
        yield
        return
    hosts = request.getfixturevalue("tracked_cluster" if "tracked_cluster" in request.fixturenames else "cluster")

    def counts():
        tables = [sh(*hosts.on(node), "cat", "/proc/net/snmp").splitlines()[:2] for node in NODES]
        return [dict(zip(*map(str.split, table), strict=True))["OutNoRoutes"] for table in tables]

    before = counts()
    yield
    assert counts() == before


def assert_nothing_is_left(cluster, sweep):
    from notebook_slurm.runtime.task import Task, scratch_folder

    until(lambda: not cluster.jobs())
    assert cluster.job_processes() == []
    for attempt in sweep.tracker.history.attempts:
        assert not any(scratch_folder(attempt, Task("", 0, rank, 0, 0, "")).exists() for rank in (0, 1))


def test_the_lightning_tutorial_on_two_nodes(cluster, monkeypatch):
    (long := Path("t" * 100).absolute()).mkdir()
    monkeypatch.setenv("TMPDIR", str(long))
    (hosts := Path("hosts").absolute()).mkdir()
    leaks, data = [], loaders()
    data[1].dataset.noise = 0

    def objective(config, data):
        signal.signal(signal.SIGHUP, print)  # only the main thread may
        inherited = len(leaks) + torch.are_deterministic_algorithms_enabled() + ("LEAK" in os.environ)
        draw = random.random() + float(torch.rand(()))
        leaks.append(1), torch.use_deterministic_algorithms(True), os.environ.update(LEAK="1")
        if config["width"] == 3:
            raise ValueError("too narrow")
        (hosts / socket.gethostname()).touch()
        until(lambda: len(list(hosts.iterdir())) == 2)
        report = TuneReportCheckpointCallback(["val_loss"], on="validation_end")
        trainer = L.Trainer(max_epochs=2, callbacks=[report], enable_progress_bar=False)
        trainer.fit(Net(width=config["width"]), *data)
        Path("seen").write_text(json.dumps([inherited, trainer.global_rank, draw]))
        L.seed_everything(0)

    trainable = tune.with_resources(tune.with_parameters(objective, data=data), {"cpu": 1})
    sweep = ns.tune(trainable, {"width": tune.grid_search([3, 4, 8, 16, 32, 64])}, **BEST, nodes=2)
    grid, trials = sweep.result(), sweep.trials
    assert list(trials["state"]) == ["failed"] + ["completed"] * 5
    assert trials["error"][0] == "ValueError: too narrow"
    assert set(trials["host"][1:]) == {"n1", "n2"}
    seen = [json.loads(Path(result.path, "seen").read_text()) for result in grid if not result.error]
    assert [each[:2] for each in seen] == [[0, 0]] * 5
    assert len({each[2] for each in seen}) == 5
    assert len(list(sweep.path.glob("tune/*/lightning_logs/version_0/checkpoints/*.ckpt"))) == 5
    assert len(sweep.metrics) == 10

    assert sweep.best_config == grid.get_best_result().config
    [score] = L.Trainer(**QUIET).validate(sweep.load(), data[1], verbose=False)
    assert sweep.load().hparams.width == sweep.best_config["width"]
    assert score["val_loss"] == pytest.approx(trials["val_loss"].min())
    assert_nothing_is_left(cluster, sweep)
    assert not ray.is_initialized()


def test_a_requeue_after_three_of_six_trials(tracked_cluster):
    def objective(config):
        with Path(log).open("a") as file:
            file.write(f"{tune.get_context().get_trial_id()} start\n")
        ordinal = Path(log).read_text().count("start")
        callbacks = [TuneReportCheckpointCallback(["val_loss"], save_checkpoints=False), Steps()]
        model = Net()
        model.scale = config["scale"]
        L.Trainer(**QUIET, max_epochs=4, callbacks=callbacks + [brake] * (ordinal > 3)).fit(model, *loaders())

    class Steps(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            with Path(log).open("a") as file:
                file.write(f"{tune.get_context().get_trial_id()} {trainer.global_step}\n")

    class Remembers(tune.schedulers.ASHAScheduler):
        def on_trial_result(self, controller, trial, result):
            Path(log + "-rung").write_text(str(len(self._brackets[0]._rungs[-1][1])))
            super().on_trial_result(controller, trial, result)
            return self.CONTINUE

    log, brake = str(Path("log").absolute()), Brake(0.3)
    space = {"scale": tune.uniform(0.5, 1)}
    sweep = ns.tune(objective, space, samples=6, **BEST, scheduler=Remembers(), search="optuna", partition="scavenger")
    until(lambda: states(sweep).count("completed") == 3 and sweep.trials["iteration"].sum() > 12)
    if tracked_cluster.settings.get("ProctrackType") == "proctrack/linuxproc":
        tracked_cluster.preempt()
        tracked_cluster.lift_hold(sweep.job_id)
    else:
        sweep.requeue()
    brake.release()
    assert len(sweep.result()) == 6
    assert states(sweep) == ["completed"] * 6
    assert list(sweep.trials["iteration"]) == [4] * 6
    assert sweep.trials["config/scale"].nunique() == 6  # a searcher that forgot would repeat itself
    lines = Path(log).read_text().splitlines()
    steps = [line for line in lines if "start" not in line]
    assert len(steps) == len(set(steps)) == 6 * 48
    assert len(lines) - len(steps) == 7
    assert Path(log + "-rung").read_text() == "6"
    assert said(sweep, "resumed exactly at step")
    assert_nothing_is_left(tracked_cluster, sweep)


def test_a_trial_with_a_search_two_fits_and_a_test_is_interrupted_in_each(cluster):
    def objective(config):
        import lightning
        from lightning.pytorch.tuner import Tuner

        def pause_here(name):
            if config["interrupted"] and not (marker := here / name).exists():
                marker.touch()
                while name == "after" or not tune_orders():
                    time.sleep(0.01)

        class Searched(Net):
            lr = 0.1

            def on_train_batch_end(self, *_):
                if self.global_step == 30 and self.trainer.max_epochs == 4:
                    pause_here("second fit")

        tune.report({"note": 1})
        model, data = Searched(), loaders()
        model.losses.append(torch.ones(()))
        callbacks = [lightning.pytorch.callbacks.ModelCheckpoint(monitor="val_loss"), TuneReportCheckpointCallback()]
        trainer = lightning.Trainer(max_epochs=2, callbacks=callbacks, enable_progress_bar=False)
        Tuner(trainer).lr_find(model, *data, num_training=3, update_attr=False)
        trainer.fit(model, *data)
        trainer.fit_loop.max_epochs = 4
        trainer.fit(model, *data)
        pause_here("after")
        tune.report({"final": float(trainer.callback_metrics["train_loss_epoch"])})
        trainer.callbacks.remove(callbacks[1])
        trainer.validate(model, data[1], ckpt_path="best", verbose=False)

    def tune_orders():
        return any(isinstance(each, TrialLink) and not each._orders.empty() for each in gc.get_objects())

    here, sweeps = Path.cwd(), []
    for interrupted in (False, True):
        random.seed(0)
        sweeps.append(ns.tune(objective, {"interrupted": interrupted}, **BEST, mem="3G"))
    for name in ("second fit", "after"):
        until((here / name).exists)
        sweeps[1].requeue()
    calm, rough = (sweep.wait().metrics.drop(columns="trial_id") for sweep in sweeps)
    assert len(list(sweeps[1].path.glob("tune/*/lightning_logs/*"))) == 1
    assert states(sweeps[1]) == ["completed"]
    assert list(rough["step"]) == list(range(1, 7))
    assert rough[["val_loss", "final"]].equals(calm[["val_loss", "final"]])


def test_a_misspelt_metric_and_too_few_cpus_for_ray_train_are_named(cluster):
    def trains(config):
        from ray.train import ScalingConfig
        from ray.train.torch import TorchTrainer

        TorchTrainer(lambda: None, scaling_config=ScalingConfig(num_workers=2)).fit()

    misspelt, crowded = ns.tune(lambda config: {"loss": 1}, samples=50, **BEST), ns.tune(trains, mem="3G")
    with pytest.raises(ns.RunFailed, match="none has reported val_loss; they report loss"):
        misspelt.result()
    with pytest.raises(ns.RunFailed, match=r"A trial needs 2 CPUs, but the job has 1 CPU\. Ask for -c 2"):
        crowded.result()


def test_pbt_over_a_lightning_module_survives_a_pause(cluster):
    class Learner(Net):
        def __init__(self, lr):
            super().__init__()
            self.lr = lr

        def on_train_epoch_end(self):
            self.log_dict({"rate": self.optimizers().param_groups[0]["lr"], "asked": self.lr})

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=self.lr)

    brake = Brake(0.05)
    trainer = {"max_epochs": 10, "callbacks": [brake]}
    space = {"lr": tune.loguniform(1e-5, 0.3)}
    sweep = ns.tune(
        Learner, space, data=loaders(), trainer=trainer, samples=3, scheduler="pbt", **BEST, cpus_per_task=2
    )
    until(lambda: sweep.trials["iteration"].sum() >= 10)
    sweep.pause()
    brake.release()
    sweep.resume()
    sweep.result()
    results = sweep.metrics
    assert list(results["rate"]) == pytest.approx(list(results["asked"]))
    assert results["asked"].nunique() > 3
    assert list(sweep.trials["iteration"]) == [10] * 3
    assert sweep.load().lr == sweep.best_config["lr"]


def test_a_resumed_sweep_does_not_draw_its_first_configs_again(cluster):
    def objective(config):
        while sum(1 for _ in here.glob("done-*")) == 2 and not (here / "go").exists():
            time.sleep(0.05)
        (here / f"done-{os.urandom(4).hex()}").touch()
        return {"score": 1}

    here = Path.cwd()
    sweep = ns.tune(objective, {"x": tune.uniform(0, 1)}, samples=8, max_concurrent=1)
    until(lambda: states(sweep).count("completed") == 2)
    sweep.pause()
    Path("go").touch()
    sweep.resume()
    assert sweep.wait().trials["config/x"].nunique() == 8


def test_a_hung_trial_is_stopped_and_a_stranger_is_refused(cluster):
    def objective(config):
        if config["hangs"]:
            print("address", ray_address(), flush=True)
            sum(range(10**15))  # holds the interpreter, so nothing in this process could end it
        return {"score": 1}

    def ray_address():
        return next(Path(os.environ["RAY_TMPDIR"]).glob("session_2*/gcs_server_port*")).read_text()

    space = {"hangs": tune.grid_search([True, False])}
    sweep, other = (ns.tune(objective, space, nodelist="n1", mem="2G") for _ in range(2))
    until(lambda: "address" in sweep.logs() and "address" in other.logs())
    assert states(sweep)[0] == "running"
    other.cancel()

    port = sweep.logs().partition("address")[2].split()[0]
    ask = f"import ray; ray._raylet.GcsClient(address='127.0.0.1:{port}').internal_kv_put(b'a', b'b', True)"
    patience = ["RAY_py_gcs_connect_timeout_s=2", "RAY_gcs_server_request_timeout_seconds=2"]
    refused = subprocess.run([*cluster.on("n1"), "env", *patience, sys.executable, "-c", ask], capture_output=True)
    assert refused.returncode
    assert b"uthentic" in refused.stderr + refused.stdout

    sweep.stop_trial(sweep.trials["trial_id"][0])
    assert sweep.wait(timeout=60).state == "completed"
    assert states(sweep) == ["stopped", "completed"]
    assert_nothing_is_left(cluster, other)


def test_when_every_trial_fails_so_does_the_sweep(cluster):
    def objective(config):
        if config["how"] == "raise":
            raise KeyError("no such column")
        os._exit(1)

    with pytest.raises(ns.RunFailed, match=r"(?s)every trial failed.*KeyError: 'no such column'.*raise KeyError"):
        ns.tune(objective, {"how": tune.grid_search(["raise", "die"])}).result()
    assert "process died" in ns.attach("objective").trials["error"][1]


def test_a_function_that_calls_ray_gives_the_same_results(cluster):
    def square(value):
        return value**2

    def through_ray(value):
        return ray.get(ray.remote(num_cpus=0)(square).remote(value))

    def objective(config):
        tune.report({"draw": random.random()})
        tune.report({"score": config["how"](config["x"]) + random.random()})

    def sweep(how):
        random.seed(0)
        return ns.tune(objective, {"x": tune.grid_search([2, 3]), "how": how}, mem="3G")

    plain, calling = sweep(square), sweep(through_ray)
    found, expected = (each.wait().metrics.drop(columns="trial_id") for each in (calling, plain))
    assert len(expected) == 4
    assert found.equals(expected)


def test_trials_share_out_the_allocations_gpus(cluster):
    def objective(config):
        (seen / os.environ["CUDA_VISIBLE_DEVICES"]).touch()
        until(lambda: len(list(seen.iterdir())) == 2)
        return {"threads": int(os.environ["OMP_NUM_THREADS"])}

    (seen := Path("seen").absolute()).mkdir()
    sweep = ns.tune(objective, samples=2, gpus=2, cpus_per_task=4).wait()
    assert list(sweep.trials["threads"]) == [2, 2]
    assert sorted(os.listdir(seen)) == ["0", "1"]


def test_a_trainable_class_resumes_from_its_checkpoint(cluster):
    class Counter(tune.Trainable):
        def setup(self, config, by):
            self.total, self.by = 0, by * config["x"]

        def step(self):
            self.total += self.by
            time.sleep(0.3 * os.path.exists(brake))
            return {"total": self.total, "should_checkpoint": True}

        def save_checkpoint(self, folder):
            return {"total": self.total}

        def load_checkpoint(self, saved):
            self.total = saved["total"]

    (brake := Path("brake").absolute()).touch()
    sweep = ns.tune(tune.with_parameters(Counter, by=2), {"x": 3}, stop={"training_iteration": 40}, mem="3G")
    until(lambda: sweep.trials["iteration"].sum() > 2)
    sweep.stop()
    assert 12 < sweep.result()[0].metrics["total"] < 240
    brake.unlink()
    sweep.resume()
    assert sweep.result()[0].metrics["total"] == 240
    assert list(sweep.metrics["total"]) == list(range(6, 241, 6))


def test_two_worker_torch_trainers_back_to_back(cluster):
    from ray import train
    from ray.train.torch import TorchTrainer

    def loop(config):
        if not config["x"]:
            print("this one hangs")
            time.sleep(600)
        torch.distributed.all_reduce(total := torch.tensor([float(config["x"])]))
        with tempfile.TemporaryDirectory() as folder:
            torch.save({"weight": total[None]}, Path(folder, "weights.pt"))
            is_first = train.get_context().get_world_rank() == 0
            train.report({"total": float(total)}, train.Checkpoint.from_directory(folder) if is_first else None)

    trainer = TorchTrainer(loop, scaling_config=train.ScalingConfig(num_workers=2))
    space = {"train_loop_config": {"x": tune.grid_search([0, 2])}}
    sweep = ns.tune(trainer, space, metric="total", mode="max", nodes=2, mem="4G")
    until(lambda: all("this one hangs" in sweep.logs(rank) for rank in (0, 1)))
    sweep.stop_trial(sweep.trials["trial_id"][0])
    assert sweep.result().get_best_result().metrics["total"] == 4
    assert states(sweep) == ["stopped", "completed"]
    assert sweep.load(torch.nn.Linear(1, 1, bias=False)).weight.item() == 4
    assert not ray.is_initialized()


def test_a_node_that_never_joins_is_named(cluster):
    def objective(config, stall):
        return 1

    class StallsOnN2:
        def __reduce__(self):
            return eval, ("__import__('time').sleep(600 * (__import__('socket').gethostname() == 'n2'))",)

    with pytest.raises(ns.RunFailed, match="n2 did not join the Ray cluster"):
        ns.tune(tune.with_parameters(objective, stall=StallsOnN2()), nodes=2, ray_timeout="2s").result()


def test_an_ordinary_user_with_few_processes_and_a_head_that_starts_late(cluster, as_root, monkeypatch):
    """Slurm carries the submitter's limits into the job."""
    # The tests' own Python may lie under root's home, so the system's runs the same packages.
    python = sys.executable if IS_SECOND_SITE else f"/usr/bin/python3.{sys.version_info.minor}"
    require(not os.path.exists(python) and f"running as another user needs {python}")
    packages = [sysconfig.get_path("purelib"), str(Path(ns.__file__).parents[1])]
    home = cluster.path / "home"
    home.mkdir(exist_ok=True)
    os.chown(home, 65534, 65534)
    (home / "sitecustomize.py").write_text(
        "import os, sys, time\n"
        "if os.environ.get('SLURM_PROCID') == '0' and 'SLURM_STEP_ID' in os.environ: time.sleep(3)"
    )
    code = (
        "import notebook_slurm as ns, resource, sys\n"
        "limit = lambda config: {'limit': resource.getrlimit(resource.RLIMIT_NPROC)[0]}\n"
        "sweep = ns.tune(limit, samples=6, nodes=2, cpus_per_task=2, mem='2G')\n"
        "sweep.result(); print(sweep.logs(), file=sys.stderr); print(list(sweep.trials['limit']))"
    )
    monkeypatch.chdir(home)
    variables = [
        f"HOME={home}",
        f"XDG_STATE_HOME={home}",
        f"XDG_CONFIG_HOME={home}",
        f"PYTHONPATH={home}:{':'.join(packages)}",
    ]
    output = sh(*cluster.as_nobody(), "prlimit", "--nproc=300", "env", *variables, python, "-c", code)
    assert output.splitlines()[-1] == str([300.0] * 6)
