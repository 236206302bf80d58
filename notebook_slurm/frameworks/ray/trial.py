"""The process in which one function trial runs."""

import atexit
import functools
import gc
import inspect
import io
import os
import pickle
import random
import sys
import threading
import types
from multiprocessing.connection import Connection
from numbers import Number
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle
import ray
import xxhash
from ray import tune

from notebook_slurm.config.trial_slots import Slots
from notebook_slurm.frameworks.ray import private, trainables
from notebook_slurm.frameworks.ray.trial_link import TrialLine
from notebook_slurm.payload import code_copy
from notebook_slurm.runtime.worker import main
from notebook_slurm.runtime.worker.unpack import unpack
from notebook_slurm.store.folder import RunFolder


def _seed(sweep_seed: int, ordinal: int) -> None:
    """Its own streams, and the same ones in every attempt. Forks would otherwise all draw alike."""
    seed = xxhash.xxh32_intdigest(f"{sweep_seed} {ordinal}".encode())
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _unpack_config(packed: bytes) -> dict[str, Any]:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            return getattr(sys.modules["__main__"], name)

    config: dict[str, Any] = Unpickler(io.BytesIO(packed)).load()
    return config


class Trial:
    def __init__(self, work: dict[str, Any], connection: Connection) -> None:
        self._work, self._connection = work, connection
        self._order = order = connection.recv()
        os.environ.update(order["environment"])  # its GPUs
        self._reporting = threading.Lock()
        self._line = line = TrialLine(order["driver"], order["context"], order["iteration"], order["checkpoint"])
        checkpoint = line.started_from and tune.Checkpoint.from_directory(line.started_from)
        private.open_session(order["context"], checkpoint, self._report, self._queue)

    def _tell(self, *message: Any) -> None:
        self._connection.send_bytes(cloudpickle.dumps(message))

    def _report(self, metrics: dict[str, Any], checkpoint: Any = None) -> None:
        plain = {
            name: value.item() if getattr(value, "shape", None) == () else value for name, value in metrics.items()
        }
        # Ray judges a trial by its last result, which may be about something else, such as a test.
        if (metric := self._work["metric"]) in plain:
            self._line.score = {metric: float(plain[metric])}
        if self._line.is_catching_up:
            return
        with self._reporting:
            self._tell("report", self._line.score | plain, checkpoint)
            self._connection.recv()  # when the scheduler lets it go on
            self._line.iteration += 1

    @functools.cache  # noqa: B019
    def _queue(self) -> Any:
        """Through which Ray Train's controller, an actor, reports."""
        from ray.util.queue import Queue

        queue = Queue(1, actor_options={"num_cpus": 0})

        def pass_on() -> None:
            while (metrics := queue.get()) is not None:
                self._report(metrics)

        self._passing_on = threading.Thread(target=pass_on, daemon=True)
        self._passing_on.start()
        return queue

    def _call(self) -> None:
        order, context = self._order, self._order["context"]
        os.environ.update(PL_TRAINER_DEFAULT_ROOT_DIR=context["trial_dir"], PL_TRAINER_DEVICES="1")
        threads = max(int(context["trial_resources"].head_cpus), 1)
        os.environ["OMP_NUM_THREADS"] = str(threads)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(threads)
        os.makedirs(context["trial_dir"], exist_ok=True)
        if self._work["form"] == "function":
            os.chdir(context["trial_dir"])  # as under Ray, so that trials do not overwrite each other's files
        _seed(self._work["seed"], self._line.ordinal)
        if self._line.is_catching_up:
            self._tell("iteration", self._line.iteration)
        self._line.manage_fits()

        returned = trainables.function_of(self._work)(_unpack_config(order["config"]))
        for output in returned if inspect.isgenerator(returned) else [returned]:
            if isinstance(output, Number):
                output = {self._work["metric"] or "_metric": output}
            if isinstance(output, dict) and output:
                self._report(output)
        if hasattr(self, "_passing_on"):
            self._queue().put(None)
            self._passing_on.join()

    def run(self) -> None:
        try:
            self._call()
            self._tell("done")
        except BaseException as error:
            described = main.describe(error)
            print(f"trial {self._line.trial_id} failed:\n{described['traceback']}", end="", file=sys.stderr)
            self._tell("failed", described["cause"], described["traceback"])

    def leave_for_ray(self, *_: object, **__: object) -> NoReturn:
        self._tell("needs ray")
        os._exit(0)


def run_forked(work: dict[str, Any], connection: Connection, to_unpack_again: RunFolder | None) -> None:
    """Work that held tensors on the kernel's GPU is unpacked again, now that they can go to this trial's."""
    trial = Trial(work, connection)
    if to_unpack_again:
        sys.modules["__main__"] = types.ModuleType("__main__")
        work.update(unpack(to_unpack_again).work)
    private.on_first_use_of_ray(trial.leave_for_ray)
    trial.run()


def _require_room(needed: dict[str, float]) -> None:
    """Ray Train would wait for ever."""
    nodes, total = len(ray.nodes()), ray.cluster_resources()
    cpus, gpus = (int(total.get(name, 0)) // nodes for name in ("CPU", "GPU"))
    Slots(nodes, cpus, gpus, needed.get("CPU", 0), needed.get("GPU", 0), spreads=True).require_fit()


def run_connected_to_ray(run_path: str, connection: Connection) -> None:
    folder = RunFolder(Path(run_path))
    spec = folder.read_spec()
    gc.disable()
    os.chdir(spec.cwd)
    code_copy.install(folder.code, spec.origins, spec.import_paths)
    rays_main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    atexit.register(id, rays_main)  # it is still running, so it must not be collected
    private.keep_parameters_at_hand()
    # The trial comes first, since it says which GPUs the work's imports and tensors may use.
    work: dict[str, Any] = {}
    trial = Trial(work, connection)
    work.update(unpack(folder).work)
    private.prepare_ray_train(_require_room)
    trial.run()
