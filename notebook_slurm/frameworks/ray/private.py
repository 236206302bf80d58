"""Every use of Ray's private names: a node's start-up, Tune's controller, and the session in which a trial reports."""

import fnmatch
import importlib
import io
import json
import logging
import math
import pickle
import types
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import cloudpickle
import ray

if TYPE_CHECKING:
    from ray.tune import PlacementGroupFactory, ResultGrid

RayTrial: TypeAlias = Any  # a `ray.tune.experiment.Trial`, which Ray does not annotate fully

# With these Ray starts a quarter of the threads, which matters under a limit on processes.
FEW_THREADS = {
    **dict.fromkeys(
        (
            "RAY_enable_worker_prestart",
            "RAY_prestart_worker_first_driver",
            "RAY_enable_metrics_collection",
            "RAY_task_events_report_interval_ms",
        ),
        "0",
    ),
    **dict.fromkeys(
        (
            "RAY_worker_num_grpc_internal_threads",
            "RAY_num_grpc_internal_threads",
            "RAY_num_server_call_thread",
            "RAY_core_worker_num_server_call_thread",
            "RAY_gcs_server_rpc_server_thread_num",
            "RAY_gcs_server_rpc_client_thread_num",
        ),
        "1",
    ),
}
_IDLE_AGENT = '--dashboard_agent_command=sh -c "exec sleep infinity"'
_EXPERIMENT_STATE = "experiment_state-*.json"
_STATE_FILES = (_EXPERIMENT_STATE, "search*.pkl", "basic-variant-state-*.json", "callback-states-*.pkl")


def _leave_out_the_dashboard_agent() -> None:
    """Start an idle process in place of the agent, which costs each node a second and sixteen threads.

    The raylet insists on starting something, and waits to be told its ports.
    """
    from ray._private import services

    raylet: Any = importlib.import_module("ray._raylet")
    start = services.start_ray_process

    def start_without_it(command: list[str], *args: Any, **kwargs: Any) -> Any:
        flags = dict(word.partition("=")[::2] for word in command)
        if agent := flags.get("--dashboard_agent_command"):
            command[command.index(f"--dashboard_agent_command={agent}")] = _IDLE_AGENT
            for name in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
                raylet.persist_port(
                    flags["--session_dir"], flags["--node_id"], getattr(raylet, f"{name}_PORT_NAME"), -1
                )
        return start(command, *args, **kwargs)

    services.start_ray_process = start_without_it


class Node:
    """One node's daemons, on free ports. With no `head_address` it is the head."""

    def __init__(self, head_address: str | None, ip: str, temp_dir: str, name: str, **resources: int) -> None:
        from ray._private import node, parameter

        # The API server asks the cloud metadata addresses where it is, whatever the usage settings say.
        node.Node.start_api_server = lambda *args, **kwargs: None
        _leave_out_the_dashboard_agent()
        ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
        arguments: dict[str, Any] = {"gcs_address": head_address, "temp_dir": temp_dir, **ports, **resources}
        parameters = parameter.RayParams(
            node_ip_address=ip, node_name=name, no_monitor=True, include_log_monitor=False, **arguments
        )
        self._node = node.Node(parameters, head=head_address is None, shutdown_at_exit=False, spawn_reaper=False)
        self.address: str = self._node.gcs_address

    def dead_daemons(self) -> list[str]:
        return [name for name, _ in self._node.dead_processes() if name in ("raylet", "gcs_server")]


def connect(head_address: str, ip: str) -> None:
    """Connect this process to a Ray cluster that is running, through the node that has this IP address."""
    ray.init(head_address, logging_level="warning", _node_ip_address=ip)


def resources_of(trainable: Any) -> Any:
    """Return what `with_resources` gave a function."""
    return getattr(trainable, "_resources", None)


def mode_of(scheduler: Any) -> str | None:
    return getattr(scheduler, "_mode", None)


def keep_parameters_at_hand() -> None:
    """Let a function read the values of `with_parameters` from its own process.

    Ray moves them into its object store as it starts, which for a trainable from a payload never happens.
    """
    from ray.tune.registry import _ParameterRegistry

    def get(self: Any, key: str) -> Any:
        return self.to_flush[key] if key in self.to_flush else ray.get(self.references[key])

    def leave_for_an_actor(self: Any) -> Any:
        self.flush()
        return vars(self)

    _ParameterRegistry.get = get
    _ParameterRegistry.__getstate__ = leave_for_an_actor


def relaying_trainable(relay: Callable[["Actor"], None], name: str, resources: Callable[[Any], Any]) -> type:
    """Return a trainable whose trials call `relay` with their actor."""
    from ray.tune.trainable import FunctionTrainable

    class Relay(FunctionTrainable):
        _name = name

        def _trainable_func(self, config: dict[str, Any]) -> None:
            from ray.train._internal.session import get_session
            from ray.tune.result import RESULT_DUPLICATE

            relay(Actor(self))
            get_session().report({RESULT_DUPLICATE: True})

        @classmethod
        def default_resource_request(cls, config: dict[str, Any]) -> Any:
            return resources(config)

    Relay.__name__ = name
    return Relay


@dataclass(frozen=True)
class TrialContext:
    """What `tune.get_context()` tells a trial, under the names that Ray's session has for it."""

    trial_id: str
    trial_name: str
    trial_resources: "PlacementGroupFactory"
    trial_dir: str
    experiment_name: str
    storage: object


class Actor:
    """A function trial, as its actor sees it."""

    def __init__(self, trainable: Any) -> None:
        self._trainable = trainable
        self.config: dict[str, Any] = trainable.config
        self.iteration: int = trainable._iteration
        self.context = TrialContext(
            trial_id=trainable.trial_id,
            trial_name=trainable.trial_name,
            trial_resources=trainable.trial_resources,
            trial_dir=trainable._storage.trial_fs_path,
            experiment_name=trainable._storage.experiment_dir_name,
            storage=trainable._storage,
        )

    def set_iteration(self, iteration: int) -> None:
        self._trainable._iteration = iteration


def open_session(context: TrialContext, checkpoint: Any, report: Callable[..., None], queue: Callable[[], Any]) -> None:
    """Make `tune.report`, `tune.get_checkpoint` and `tune.get_context` work in this process."""
    from ray.train._internal import session

    session._session = types.SimpleNamespace(
        report=report,
        loaded_checkpoint=checkpoint,
        world_rank=None,
        _get_or_create_inter_actor_queue=queue,
        **vars(context),
    )


def on_first_use_of_ray(listener: Callable[..., None]) -> None:
    """Call `listener` where this process would have connected to Ray."""
    from ray._private import auto_init_hook

    auto_init_hook.auto_init_ray = ray.init = listener


def prepare_ray_train(check: Callable[[dict[str, float]], None]) -> None:
    """Show `check` the resources that each run of Ray Train needs, and leave out Ray Train's cleaner.

    The cleaner asks the API server, which is not there, and so holds up each run for 12 s.
    """
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    create = DataParallelTrainer._create_default_callbacks

    def create_without_it(self: Any) -> list[Any]:
        check(self.scaling_config.total_resources)
        return [each for each in create(self) if type(each).__name__ != "PlacementGroupCleanerCallback"]

    DataParallelTrainer._create_default_callbacks = create_without_it


def free_reservations_of_dead_actors() -> None:
    """Do the work of Ray Train's cleaner: release the CPUs and GPUs that a stopped trial's workers had."""
    from ray._private.state import state
    from ray.core.generated.gcs_pb2 import PlacementGroupTableData
    from ray.util.placement_group import PlacementGroup, remove_placement_group

    for row in state._connect_and_get_accessor().get_placement_group_table():
        group = PlacementGroupTableData.FromString(row)
        is_orphan = group.creator_actor_dead and not ray.ActorID(group.creator_actor_id).is_nil()
        if is_orphan and group.state != PlacementGroupTableData.REMOVED and not group.is_detached:
            remove_placement_group(PlacementGroup(ray.PlacementGroupID(group.placement_group_id)))


def keep_loggers_from_fetching() -> None:
    """Leave it to `result_files` to bring a trial's earlier rows to this node.

    Tune does so only for a trial with a checkpoint, and again at each start, over rows that it has not copied back yet.
    """
    from ray.tune.logger import LoggerCallback

    LoggerCallback._restore_from_remote = lambda *_: None


def checkpoints_of(trial: RayTrial, metric: str | None) -> dict[str, float]:
    """Return the paths of a trial's checkpoints, oldest first, each with its value of the metric or NaN."""
    from ray.tune.utils import unflattened_lookup

    scores = {}
    for result in trial.run_metadata.checkpoint_manager._checkpoint_results:
        score = unflattened_lookup(metric, result.metrics, default=None) if metric else None
        if getattr(score, "shape", None) == ():  # a Trainable class may report a tensor
            score = score.item()  # type: ignore[union-attr]
        scores[result.checkpoint.path] = float(score) if isinstance(score, Real) else math.nan
    return scores


def around_steps(before_first: Callable[["Controller"], None], after_each: Callable[[], None]) -> None:
    """Have Tune call these two around the steps of its main loop."""
    from ray.tune.execution.tune_controller import TuneController

    step, has_begun = TuneController.step, False

    def wrapped(self: Any) -> None:
        nonlocal has_begun
        if not has_begun:
            has_begun = True
            before_first(Controller(self))
        step(self)
        after_each()

    TuneController.step = wrapped


class Controller:
    """Tune's controller, which holds the trials, the scheduler and the searcher."""

    def __init__(self, controller: Any) -> None:
        self._controller = controller

    @property
    def trials(self) -> list[RayTrial]:
        return list(self._controller.get_trials())

    @property
    def was_resumed(self) -> bool:
        return bool(self._controller.resumed)

    @property
    def is_finished(self) -> bool:
        return bool(self._controller.is_finished())

    @property
    def total(self) -> float:
        """The number of trials that the sweep will have, which may be infinite."""
        return float(self._controller.search_alg.total_samples)

    def tell_searcher_only_results_with(self, metric: str | None) -> None:
        """Keep results that lack the metric from the searcher, since Optuna raises on them."""
        searcher, tell = self._controller._search_alg, self._controller._search_alg.on_trial_result
        type(searcher).on_trial_result = lambda _, trial, result: metric in result and tell(trial, result)

    def stop_trial(self, trial: RayTrial) -> None:
        """End a trial and kill its actor, since a trial that hangs does not stop when it is asked to."""
        controller, actor = self._controller, trial.temporary_state.ray_actor
        reuses, controller._reuse_actors = controller._reuse_actors, False
        controller.stop_trial(trial)
        controller._reuse_actors = reuses
        if actor:
            ray.kill(actor)

    def forget_checkpoint(self, trial: RayTrial, path: str) -> None:
        """Take a checkpoint off the trial's list, which becomes `best_checkpoints` in its result."""
        manager = trial.run_metadata.checkpoint_manager
        manager._checkpoint_results = [each for each in manager._checkpoint_results if each.checkpoint.path != path]
        self._mark_changed(trial)

    def go_back_to_listed_checkpoint(self, trial: RayTrial) -> None:
        """Have a trial start from the newest checkpoint on its list, or from its beginning if there is none."""
        manager = trial.run_metadata.checkpoint_manager
        manager._latest_checkpoint_result = manager._checkpoint_results[-1] if manager._checkpoint_results else None
        self._mark_changed(trial)

    def _mark_changed(self, trial: RayTrial) -> None:
        trial.run_metadata.invalidate_cache()
        self._controller._mark_trial_to_checkpoint(trial)

    def save_state(self) -> list[Path]:
        """Have Tune write its state and copy the trials' results to their folders. Return the state's files."""
        self._controller.checkpoint(force=True, wait=True)
        return state_files_in(Path(self._controller._storage.experiment_driver_staging_path))

    def capture_scheduler(self) -> bytes:
        """Return the scheduler's state, such as ASHA's rungs or PBT's population, which Tune does not save."""
        return self._pickle_scheduler(on_checkpoint=lambda path: None)

    def checkpoints_held_by_scheduler(self) -> list[str]:
        """Return the paths of the checkpoints that the scheduler refers to, wherever it keeps them."""
        paths: list[str] = []
        self._pickle_scheduler(on_checkpoint=paths.append)
        return paths

    def _pickle_scheduler(self, on_checkpoint: Callable[[str], None]) -> bytes:
        from ray.train import Checkpoint
        from ray.train._internal.session import _FutureTrainingResult
        from ray.tune.experiment import Trial

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, value: object) -> str | None:
                return value.trial_id if isinstance(value, Trial) else None

            def reducer_override(self, value: Any) -> Any:
                if type(value) is _FutureTrainingResult:
                    result = value.resolve(block=False)
                    checkpoint = result and result.checkpoint
                    if checkpoint:
                        on_checkpoint(checkpoint.path)
                    return pickle.loads, (cloudpickle.dumps(checkpoint),)
                if isinstance(value, Checkpoint):
                    on_checkpoint(value.path)
                return super().reducer_override(value)

        Pickler(buffer := io.BytesIO()).dump(vars(self._controller._scheduler_alg))
        return buffer.getvalue()

    def restore_scheduler(self, saved: bytes) -> None:
        trials = {trial.trial_id: trial for trial in self.trials}

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, trial_id: str) -> Any:
                return trials[trial_id]

        vars(self._controller._scheduler_alg).update(Unpickler(io.BytesIO(saved)).load())


def state_files_in(folder: Path) -> list[Path]:
    """Return the files that hold Tune's state. Unlike `Path.glob`, this raises if the folder cannot be read."""
    names = sorted(path.name for path in folder.iterdir())
    return [folder / name for pattern in _STATE_FILES for name in fnmatch.filter(names, pattern)]


def has_saved_trials(experiment: Path) -> bool:
    """Return whether the newest state in Tune's folder is whole and has trials, so that Tune can resume from it."""
    try:
        states = [path for path in state_files_in(experiment) if path.match(_EXPERIMENT_STATE)]
        return bool(states and json.loads(states[-1].read_bytes())["trial_data"])
    except FileNotFoundError:  # the sweep has not run yet
        return False
    except ValueError:  # an attempt was killed while Tune copied the file
        return False


def read_results(experiment: Path, metric: str | None, mode: str | None, locate: Callable[[str], Path]) -> "ResultGrid":
    """Return the results in Tune's folder. `locate` says where a checkpoint is now that was written at a given path."""
    from ray.tune import ExperimentAnalysis, ResultGrid

    logging.getLogger(ExperimentAnalysis.__module__).setLevel(logging.ERROR)  # it warns of trials that never ran
    analysis = ExperimentAnalysis(str(experiment), default_metric=metric, default_mode=mode)
    for trial in analysis.trials:
        # Ray corrects some of these paths itself, but not Ray Train's, nor one that PBT took from another trial.
        manager = trial.run_metadata.checkpoint_manager
        for result in filter(None, [*manager._checkpoint_results, manager.latest_checkpoint_result]):
            result.checkpoint.path = str(locate(result.checkpoint.path))
        if isinstance(path := trial.run_metadata.last_result.get("checkpoint_path"), str):
            trial.run_metadata.last_result["checkpoint_path"] = str(locate(path))
        try:
            trial.get_pickled_error()
        except (ImportError, AttributeError):  # its class has moved since, so Ray is to use the error's text
            trial.run_metadata.pickled_error_filename = None
    return ResultGrid(analysis)
