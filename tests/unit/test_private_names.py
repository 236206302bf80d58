"""Each private name of another library that the package relies on. A failure here names the one that moved."""

import importlib
import inspect
import operator

import pytest
import torch

pytestmark = pytest.mark.both_ends
IN_MODULES = {
    "atexit": "_run_exitfuncs",
    "multiprocessing.context": "_default_context._default_context",
    "torch._dynamo.utils": "counters",
    "dataclasses": "_FIELD_INITVAR",
    "weakref": "finalize._registry",
    "threading": "_shutdown",
    "lightning.fabric.utilities.registry": "entry_points",
    "cloudpickle.cloudpickle": "_builtin_type _class_setstate _code_reduce _make_skeleton_class _make_skeleton_enum",
    "submitit.slurm.slurm": "_make_sbatch_string SlurmExecutor._get_job_id_from_submission_command",
    "submitit.local.local": "Controller.start_tasks Controller.wait Controller.run LOCAL_REQUEUE_RETURN_CODE",
    "torch": "Tensor._version distributed.Reducer._rebuild_buckets distributed.Reducer.prepare_for_forward",
    "torch.utils.data._utils.worker": "_worker_loop",
    "ray._private.node": "Node.start_api_server Node.dead_processes Node.gcs_address",
    "ray._private.services": "start_ray_process",
    "ray._private.state": "state._connect_and_get_accessor",
    "ray._private.auto_init_hook": "auto_init_ray",
    "ray._raylet": "persist_port METRICS_AGENT_PORT_NAME METRICS_EXPORT_PORT_NAME DASHBOARD_AGENT_LISTEN_PORT_NAME",
    "ray.train._internal.session": "get_session _FutureTrainingResult _TrainSession._get_or_create_inter_actor_queue",
    "ray.train.v2.api.data_parallel_trainer": (
        "DataParallelTrainer._create_default_callbacks PlacementGroupCleanerCallback"
    ),
    "ray.tune.registry": "_ParameterRegistry.flush",
    "ray.tune.trainable": "FunctionTrainable._trainable_func",
    "ray.tune.execution.tune_controller": (
        "TuneController.step TuneController.checkpoint TuneController.stop_trial"
        " TuneController._mark_trial_to_checkpoint"
    ),
    "lightning.fabric.utilities.load": "_load_distributed_checkpoint",
    "lightning.pytorch.utilities.consolidate_checkpoint": "_format_checkpoint",
    "lightning.pytorch.utilities.exceptions": "_TunerExitException",
    "lightning.pytorch.trainer.call": "_call_callbacks_state_dict",
    "lightning.pytorch.loggers.csv_logs": "ExperimentWriter._check_log_dir_exists",
    "lightning.pytorch.trainer.connectors.logger_connector.result": (
        "_Metadata _Sync _ResultMetric _ResultCollection._forked_name _ResultCollection.log"
        " _ResultCollection.valid_items"
    ),
}
ON_A_TRAINER = {
    "fit_loop.trainer": "_run_stage _run_sanity_check",
    "_signal_connector": "register_signal_handlers",
    "_checkpoint_connector": "_select_ckpt_path resume_start _loaded_checkpoint dump_checkpoint _get_loops_state_dict",
    "_logger_connector": (
        "_callback_metrics _logged_metrics _progress_bar_metrics _first_loop_iter _current_fx"
        " on_batch_end on_epoch_end update_eval_epoch_metrics log_metrics"
    ),
    "checkpoint_callback": "_last_global_step_saved _last_checkpoint_saved",
    "logger": "_version _experiment",
    "fit_loop": (
        "on_run_start on_run_end on_iteration_done setup_data _load_combined_loader_states _combined_loader"
        " _data_fetcher _last_train_dl_reload_epoch _should_reload_train_dl"
    ),
    "fit_loop.epoch_loop": (
        "advance on_advance_end _should_check_val_fx _should_accumulate _batches_that_stepped _results batch_progress"
    ),
    "fit_loop.epoch_loop.val_loop": (
        "_evaluation_step _combined_loader _last_val_dl_reload_epoch _seen_batches_per_dataloader"
    ),
}


def flat(table):
    return [(owner, name) for owner, names in table.items() for name in names.split()]


@pytest.mark.parametrize(("module", "name"), flat(IN_MODULES))
def test_in_a_module(module, name):
    assert operator.attrgetter(name)(importlib.import_module(module)) is not None


@pytest.mark.parametrize(("owner", "name"), flat(ON_A_TRAINER))
def test_on_a_trainer(owner, name):
    import lightning

    assert name in dir(operator.attrgetter(owner)(lightning.Trainer()))


def test_on_objects():
    import cloudpickle.cloudpickle as cloudpickle
    from submitit.local.local import LOCAL_REQUEUE_RETURN_CODE

    from notebook_slurm.backends.local import REQUEUE_STATUS

    assert REQUEUE_STATUS == LOCAL_REQUEUE_RETURN_CODE
    for make in (cloudpickle._make_skeleton_class, cloudpickle._make_skeleton_enum):
        assert list(inspect.signature(make).parameters)[-2] == "class_tracker_id"
    assert "_iterator" in vars(torch.utils.data.DataLoader([1]))
    assert "_untyped_storage" in vars(torch.ones(1)._typed_storage())


def test_on_the_list_of_a_trials_checkpoints():
    from ray.train._internal.checkpoint_manager import _CheckpointManager

    assert {"_checkpoint_results", "_latest_checkpoint_result"} <= vars(_CheckpointManager(None)).keys()
