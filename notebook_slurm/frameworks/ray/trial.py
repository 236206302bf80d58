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
from typing import Any, NoReturn, cast

import cloudpickle
import ray
import xxhash
from ray import tune

from notebook_slurm.config.trial_slots import Slots
from notebook_slurm.frameworks.ray import private, trainables
from notebook_slurm.frameworks.ray.messages import CountFrom, Done, Failed, FromTrial, NeedsRay, Report, Start
from notebook_slurm.frameworks.ray.trial_link import TrialLink
from notebook_slurm.frameworks.ray.work import SweepWork
from notebook_slurm.payload import code_copy
from notebook_slurm.runtime.worker import failures
from notebook_slurm.runtime.worker.unpack import unpack
from notebook_slurm.store.folder import RunFolder


def _seed(sweep_seed: int, ordinal: int) -> None:
    """Give a trial its own random streams, the same in every attempt. Forks would otherwise all draw alike."""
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
    """Calls the user's function, and passes what it reports to the trial's actor."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._start: Start = connection.recv()
        os.environ.update(self._start.environment)
        self._reporting = threading.Lock()
        self._metric: str | None = None
        self._passing_on: threading.Thread | None = None
        self._link = TrialLink(self._start)
        started_from = self._link.state.started_from
        checkpoint = tune.Checkpoint.from_directory(started_from) if started_from else None
        private.open_session(self._start.context, checkpoint, self._report, self._queue)

    def _tell(self, message: FromTrial) -> None:
        self._connection.send_bytes(cloudpickle.dumps(message))

    def _report(self, metrics: dict[str, Any], checkpoint: Any = None) -> None:
        plain = {
            name: value.item() if getattr(value, "shape", None) == () else value for name, value in metrics.items()
        }
        # Ray judges a trial by its last result, which may be about something else, such as a test.
        state = self._link.state
        if self._metric is not None and self._metric in plain:
            state.score = {self._metric: float(plain[self._metric])}
        if self._link.is_catching_up:
            return
        with self._reporting:
            self._tell(Report(state.score | plain, checkpoint))
            self._connection.recv()  # when the scheduler lets it go on
            state.iteration += 1

    @functools.cache  # noqa: B019
    def _queue(self) -> Any:
        """Return the queue through which Ray Train's controller, which is another actor, reports."""
        from ray.util.queue import Queue

        queue = Queue(1, actor_options={"num_cpus": 0})

        def pass_on() -> None:
            while (metrics := queue.get()) is not None:
                self._report(metrics)

        self._passing_on = threading.Thread(target=pass_on, daemon=True)
        self._passing_on.start()
        return queue

    def _call(self, work: SweepWork) -> None:
        context, self._metric = self._start.context, work["metric"]
        os.environ.update(PL_TRAINER_DEFAULT_ROOT_DIR=context.trial_dir, PL_TRAINER_DEVICES="1")
        threads = max(int(context.trial_resources.head_cpus), 1)
        os.environ["OMP_NUM_THREADS"] = str(threads)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(threads)
        os.makedirs(context.trial_dir, exist_ok=True)
        if work["form"] == "function":
            os.chdir(context.trial_dir)  # as under Ray, so that trials do not overwrite each other's files
        _seed(work["seed"], self._link.ordinal)
        if self._link.is_catching_up:
            self._tell(CountFrom(self._link.state.iteration))
        self._link.manage_fits()

        returned = trainables.function_of(work)(_unpack_config(self._start.config))
        for output in returned if inspect.isgenerator(returned) else [returned]:
            if isinstance(output, Number):
                output = {work["metric"] or "_metric": output}
            if isinstance(output, dict) and output:
                self._report(output)
        if self._passing_on:
            self._queue().put(None)
            self._passing_on.join()

    def run(self, work: SweepWork) -> None:
        try:
            self._call(work)
            self._tell(Done())
        except BaseException as error:
            described = failures.describe(error)
            print(f"trial {self._link.trial_id} failed:\n{described.traceback}", end="", file=sys.stderr)
            self._tell(Failed(described.reason, described.traceback))

    def leave_for_ray(self, *_: object, **__: object) -> NoReturn:
        self._tell(NeedsRay())
        os._exit(0)


def run_forked(work: SweepWork, connection: Connection, to_unpack_again: RunFolder | None) -> None:
    """Run a trial in a fork. Work with tensors from the kernel's GPU is unpacked again, onto this trial's GPU."""
    trial = Trial(connection)
    if to_unpack_again:
        sys.modules["__main__"] = types.ModuleType("__main__")
        work = cast(SweepWork, unpack(to_unpack_again).work)
    private.on_first_use_of_ray(trial.leave_for_ray)
    trial.run(work)


def _require_room(needed: dict[str, float]) -> None:
    """Refuse a run of Ray Train that needs more than the job has, for which it would wait for ever."""
    nodes, total = len(ray.nodes()), ray.cluster_resources()
    cpus, gpus = (int(total.get(name, 0)) // nodes for name in ("CPU", "GPU"))
    Slots(nodes, cpus, gpus, needed.get("CPU", 0), needed.get("GPU", 0), spreads=True).require_fit()


def run_connected_to_ray(run_path: str, connection: Connection) -> None:
    """Run a trial in a Ray worker, which has to load the work first."""
    folder = RunFolder(Path(run_path))
    spec = folder.read_spec()
    gc.disable()
    os.chdir(spec.cwd)
    code_copy.install(folder.code, spec.origins, spec.import_paths)
    rays_main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    atexit.register(id, rays_main)  # it is still running, so it must not be collected
    private.keep_parameters_at_hand()
    # The trial comes first, since it says which GPUs the work's imports and tensors may use.
    trial = Trial(connection)
    work = cast(SweepWork, unpack(folder).work)
    private.prepare_ray_train(_require_room)
    trial.run(work)
