"""Ray's node start-up, Tune's controller, and the session through which a trial reports."""

import importlib
import io
import pickle
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import ray

# With these Ray starts a quarter of the threads, which matters under a limit on processes.
FRUGAL = {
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
STATE_FILES = ("experiment_state-*.json", "search*.pkl", "basic-variant-state-*.json", "callback-states-*.pkl")


def _leave_out_the_dashboard_agent() -> None:
    """It serves only the dashboard, and costs each node a second and sixteen threads. The raylet insists on
    starting something, and waits to be told its ports."""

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


def resources_of(trainable: Any) -> Any:
    """What `with_resources` gave a function."""
    return getattr(trainable, "_resources", None)


def mode_of(scheduler: Any) -> str | None:
    return getattr(scheduler, "_mode", None)


def keep_parameters_at_hand() -> None:
    """`with_parameters` moves its values into Ray as Ray starts, which for a pickled trainable never happens."""
    from ray.tune.registry import _ParameterRegistry

    def get(self: Any, key: str) -> Any:
        return self.to_flush[key] if key in self.to_flush else ray.get(self.references[key])

    def leave_for_an_actor(self: Any) -> Any:
        self.flush()
        return vars(self)

    _ParameterRegistry.get = get
    _ParameterRegistry.__getstate__ = leave_for_an_actor


def relaying_trainable(relay: Callable[["Actor"], None], name: str, resources: Callable[[Any], Any]) -> type:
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


class Actor:
    """A function trial, as its actor sees it."""

    def __init__(self, trainable: Any) -> None:
        self._trainable = trainable
        self.config: dict[str, Any] = trainable.config
        self.iteration: int = trainable._iteration
        self.context = {
            "trial_id": trainable.trial_id,
            "trial_name": trainable.trial_name,
            "trial_resources": trainable.trial_resources,
            "trial_dir": trainable._storage.trial_fs_path,
            "experiment_name": trainable._storage.experiment_dir_name,
            "storage": trainable._storage,
        }

    def set_iteration(self, iteration: int) -> None:
        self._trainable._iteration = iteration


def open_session(
    context: dict[str, Any], checkpoint: Any, report: Callable[..., None], queue: Callable[[], Any]
) -> None:
    """Make `tune.report`, `tune.get_checkpoint` and `tune.get_context` work in this process."""
    from ray.train._internal import session

    session._session = types.SimpleNamespace(
        report=report, loaded_checkpoint=checkpoint, world_rank=None, _get_or_create_inter_actor_queue=queue, **context
    )


def on_first_use_of_ray(listener: Callable[..., None]) -> None:
    from ray._private import auto_init_hook

    auto_init_hook.auto_init_ray = ray.init = listener


def prepare_ray_train(check: Callable[[dict[str, float]], None]) -> None:
    """`check` sees what each run needs. Ray Train's cleaner is left out: it asks the API server, which is not there,
    and holds up each run for 12 s."""
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    create = DataParallelTrainer._create_default_callbacks

    def create_without_it(self: Any) -> list[Any]:
        check(self.scaling_config.total_resources)
        return [each for each in create(self) if type(each).__name__ != "PlacementGroupCleanerCallback"]

    DataParallelTrainer._create_default_callbacks = create_without_it


def free_reservations_of_dead_actors() -> None:
    from ray._private.state import state
    from ray.core.generated.gcs_pb2 import PlacementGroupTableData
    from ray.util.placement_group import PlacementGroup, remove_placement_group

    for row in state._connect_and_get_accessor().get_placement_group_table():
        group = PlacementGroupTableData.FromString(row)
        is_orphan = group.creator_actor_dead and not ray.ActorID(group.creator_actor_id).is_nil()
        if is_orphan and group.state != PlacementGroupTableData.REMOVED and not group.is_detached:
            remove_placement_group(PlacementGroup(ray.PlacementGroupID(group.placement_group_id)))


def around_steps(before_first: Callable[["Controller"], None], after_each: Callable[[], None]) -> None:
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
    def __init__(self, controller: Any) -> None:
        self._controller = controller

    @property
    def trials(self) -> list[Any]:
        return list(self._controller.get_trials())

    @property
    def was_resumed(self) -> bool:
        return bool(self._controller.resumed)

    @property
    def total(self) -> float:
        return float(self._controller.search_alg.total_samples)

    def spare_the_searcher_other_results(self, metric: str | None) -> None:
        """Optuna raises on a result that lacks its metric."""
        searcher, tell = self._controller._search_alg, self._controller._search_alg.on_trial_result
        type(searcher).on_trial_result = lambda _, trial, result: metric in result and tell(trial, result)

    def stop_trial(self, trial: Any) -> None:
        """Asking is not enough for a trial that hangs, and its actor must not be used again."""
        controller, actor = self._controller, trial.temporary_state.ray_actor
        reuses, controller._reuse_actors = controller._reuse_actors, False
        controller.stop_trial(trial)
        controller._reuse_actors = reuses
        if actor:
            ray.kill(actor)

    def state_files(self) -> list[Path]:
        """Tune's own snapshot, written now, on this node."""
        self._controller._checkpoint_manager._storage.syncer.wait()  # it may be reading the last one
        self._controller.save_to_dir()
        return state_files_in(Path(self._controller._storage.experiment_driver_staging_path))

    def sync_results(self) -> None:
        self._controller.checkpoint(force=True, wait=True)

    def capture_scheduler(self) -> bytes:
        """Tune's snapshot leaves it out, and with it ASHA's rungs and PBT's population."""
        from ray.train._internal.session import _FutureTrainingResult
        from ray.tune.experiment import Trial

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, value: object) -> str | None:
                return value.trial_id if isinstance(value, Trial) else None

            def reducer_override(self, value: Any) -> Any:
                if type(value) is _FutureTrainingResult:
                    result = value.resolve(block=False)
                    return pickle.loads, (cloudpickle.dumps(result and result.checkpoint),)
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
    return [path for pattern in STATE_FILES for path in folder.glob(pattern)]
