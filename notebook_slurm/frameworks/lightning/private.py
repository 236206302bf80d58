"""Reaches into Lightning's loops, since it has no public way to stop between steps or to restore what it drops.

Everything is done to one Trainer's own objects, so both `lightning` and `pytorch_lightning` work.
"""

import copy
import csv
import dataclasses
import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from notebook_slurm.private import torch as torch_private

_RESULT_FIELDS = ("has_reset", "_update_count", "_forward_cache", "_computed")
_CONNECTOR_FIELDS = (
    "_callback_metrics",
    "_logged_metrics",
    "_progress_bar_metrics",
    "_first_loop_iter",
    "_current_fx",
)
_CHECKPOINT_CALLBACK_FIELDS = (
    "_last_global_step_saved",
    "_last_checkpoint_saved",
    "_defer_save_until_validation",
)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Route calls of one object's method through `wrapper`, which gets the original first."""
    setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))


def _fields(owner: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(owner, name) for name in names if hasattr(owner, name)}


def warm_up(family: str) -> None:
    """Fill the caches that each forked process's first Trainer would. A small fit would too, but it starts CUDA."""
    import torch

    fabric = "lightning.fabric" if family.startswith("lightning") else "lightning_fabric"
    registry = importlib.import_module(f"{fabric}.utilities.registry")
    vars(registry)["entry_points"] = found = functools.cache(registry.entry_points)  # it reads every package's metadata
    for each in ("lightning.pytorch", "pytorch_lightning"):
        found(group=f"{each}.callbacks_factory")
    results = importlib.import_module(f"{family}.trainer.connectors.logger_connector.result")._ResultCollection(True)
    results.log("training_step", "loss", torch.zeros(()), on_step=True, batch_size=1)
    results.to("cpu")


def load_sharded(path: Path) -> dict[str, Any]:
    """Return a sharded checkpoint's folder as one ordinary checkpoint."""
    from lightning.fabric.utilities.load import _load_distributed_checkpoint
    from lightning.pytorch.utilities.consolidate_checkpoint import _format_checkpoint

    checkpoint = _load_distributed_checkpoint(path)
    return _format_checkpoint(checkpoint) if "model" in checkpoint else checkpoint


class Internals:
    """The hooks into one Trainer, and the access to its state, that need Lightning's private names.

    `family` is the package that the Trainer is from: `lightning.pytorch` or `pytorch_lightning`.
    """

    def __init__(self, trainer: Any, family: str) -> None:
        self.trainer = trainer
        self.family = family
        self._fit = trainer.fit_loop
        self._epoch = trainer.fit_loop.epoch_loop
        self._validation = self._epoch.val_loop
        self._wrapped: list[tuple[Any, str, Any]] = []

    def _module(self, name: str) -> Any:
        return importlib.import_module(f"{self.family}.{name}")

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._wrapped.append((owner, name, vars(owner).get(name)))
        wrap(owner, name, wrapper)

    def _call_after(self, owner: object, name: str, listener: Callable[[], object]) -> None:
        def wrapper(original: Callable[..., object], *args: object) -> None:
            original(*args)
            listener()

        self._wrap(owner, name, wrapper)

    def _call_before(self, owner: object, name: str, listener: Callable[[], object]) -> None:
        def wrapper(original: Callable[..., object], *args: object) -> object:
            listener()
            return original(*args)

        self._wrap(owner, name, wrapper)

    # Taking over

    def release(self) -> None:
        """Give the Trainer back as it was, for whatever else the user does with it."""
        while self._wrapped:
            owner, name, before = self._wrapped.pop()
            if before:
                setattr(owner, name, before)
            else:
                delattr(owner, name)

    def is_only_a_search(self) -> bool:
        """Return whether `fit` was called by `Tuner.lr_find` or `Tuner.scale_batch_size`."""
        return any(getattr(callback, "_early_exit", False) for callback in self.trainer.callbacks)

    def drop_learning_rate_finders(self) -> None:
        finder = self._module("callbacks").LearningRateFinder
        self.trainer.callbacks = [each for each in self.trainer.callbacks if not isinstance(each, finder)]

    def before_training(self, listener: Callable[[], object]) -> None:
        """Call the listener after `on_fit_start`, in which a finder may have run the loops for its own search."""
        self._call_before(self.trainer, "_run_stage", listener)

    def skip_sanity_check(self) -> None:
        self._wrap(self.trainer, "_run_sanity_check", lambda _: None)

    def instead_of_training(self, replacement: Callable[[], None]) -> None:
        self._wrap(self.trainer, "_run_stage", lambda _: replacement())

    def set_up_loaders(self) -> None:
        self._fit.setup_data()
        self._set_up_validation()

    def _set_up_validation(self) -> None:
        if self.trainer.enable_validation:
            self.trainer.validating = True
            self._validation.setup_data()
            self.trainer.training = True

    def leave_signals_and_resuming_to_us(self, checkpoint: object) -> None:
        self.trainer._signal_connector.register_signal_handlers = lambda: None
        self._epoch._broadcast_sigterm_tensor = lambda: None
        # Under Slurm it would otherwise resume any hpc_ckpt file that lies in its root folder.
        self._wrap(
            self.trainer._checkpoint_connector,
            "_select_ckpt_path",
            lambda select, *args, **kwargs: checkpoint and select(*args, **kwargs),
        )

    def read_checkpoints_with(self, load: Callable[[Any], dict[str, Any]]) -> None:
        self._wrap(self.trainer.strategy, "load_checkpoint", lambda _, path, *args, **kwargs: load(path))

    def around_checkpoint_reading(self, wrapper: Callable[[Callable[[], None]], None]) -> None:
        """Wrap the reading of the file that the fit starts from. The wrapper may repeat it."""
        self._wrap(
            self.trainer._checkpoint_connector,
            "resume_start",
            lambda original, *args, **kwargs: wrapper(functools.partial(original, *args, **kwargs)),
        )

    def on_checkpoint_read(self, listener: Callable[[dict[str, Any]], None]) -> None:
        """Call the listener with the first checkpoint that is read. A callback may load others later."""
        connector, waiting = self.trainer._checkpoint_connector, [listener]

        def read(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            if connector._loaded_checkpoint and waiting:
                waiting.pop()(connector._loaded_checkpoint)

        self._wrap(connector, "resume_start", read)

    def before_fit_start(self, listener: Callable[[], object]) -> None:
        self._call_after(self.trainer.strategy, "setup", listener)

    def after_train_start(self, listener: Callable[[], object]) -> None:
        self._call_after(self._fit, "on_run_start", listener)

    def around_batch(self, wrapper: Callable[[Callable[[], None]], None]) -> None:
        """Wrap each training step, from just before its batch is fetched until the step is complete."""
        self._wrap(self._epoch, "advance", lambda original, fetcher: wrapper(functools.partial(original, fetcher)))

    def around_validation(self, wrapper: Callable[[Callable[[], None]], None]) -> None:
        """Wrap what follows a training batch, whenever that includes a validation."""

        def after_batch(original: Callable[[Any], None], fetcher: Any) -> None:
            due = self._epoch._should_check_val_fx(fetcher)
            if getattr(self.trainer, "_val_check_time_interval", None) is not None:
                due = False  # each rank goes by its own clock
            return wrapper(lambda: original(fetcher)) if due else original(fetcher)

        self._wrap(self._epoch, "on_advance_end", after_batch)

    def before_validation_batch(self, listener: Callable[[], object]) -> None:
        self._call_before(self._validation, "_evaluation_step", listener)

    def exit_exception(self) -> BaseException:
        """Return an exception that, when raised, tears the Trainer down and returns from `fit` without a failure."""
        exit: BaseException = self._module("utilities.exceptions")._TunerExitException()
        return exit

    def run_end_of_training_hooks(self) -> None:
        self.trainer.training = True
        self._fit.on_run_end()

    def dump_checkpoint(self) -> dict[str, Any]:
        checkpoint: dict[str, Any] = self.trainer._checkpoint_connector.dump_checkpoint(False)
        return checkpoint

    def saves_one_plain_file(self) -> bool:
        strategies, io = self._module("strategies"), self.trainer.strategy.checkpoint_io
        while hasattr(io, "checkpoint_io"):
            io = io.checkpoint_io
        plain_strategy = type(self.trainer.strategy).save_checkpoint is strategies.Strategy.save_checkpoint
        return plain_strategy and type(io) is self._module("plugins.io").TorchCheckpointIO

    def attribute_names_of_its_own(self) -> set[str]:
        """Return the names of a LightningModule's attributes that are Lightning's, not the user's."""
        own = set(vars(self._module("core").LightningModule())) | {"_hparams", "log", "log_dict", "trainer"}
        return own - {"training"}

    # Where the loops stand

    @property
    def batches_done(self) -> int:
        """Return the number of training batches that this epoch has completed."""
        return int(self._epoch.batch_progress.current.completed)

    @property
    def is_accumulating(self) -> bool:
        if self.trainer.accumulate_grad_batches == 1:
            return False
        return bool(self._epoch.batch_progress.current.ready and self._epoch._should_accumulate())

    @property
    def logger_step(self) -> int:
        return int(self._epoch._batches_that_stepped)

    def capture_checkpoint_entries(self) -> dict[str, Any]:
        """Return a copy of the entries of a checkpoint that a validation changes."""
        callbacks = self._module("trainer.call")._call_callbacks_state_dict(self.trainer)
        return copy.deepcopy(
            {"loops": self.trainer._checkpoint_connector._get_loops_state_dict(), "callbacks": callbacks}
        )

    def capture_loops(self) -> dict[str, Any]:
        trainer = self.trainer
        return {
            "progress": {key: value for key, value in self._fit.state_dict().items() if key != "state_dict"},
            "should_stop": trainer.should_stop,
            "accumulate": trainer.accumulate_grad_batches,
            "train_loaded_in": self._fit._last_train_dl_reload_epoch,
            "validation_loaded_in": self._validation._last_val_dl_reload_epoch,
            "validation_batches": dict(self._validation._seen_batches_per_dataloader),
            "checkpointers": [_fields(each, _CHECKPOINT_CALLBACK_FIELDS) for each in trainer.checkpoint_callbacks],
        }

    def restore_loops(self, saved: dict[str, Any]) -> None:
        """Restore the loops' counters, undoing what Lightning adjusted by guessing where the checkpoint was made."""
        trainer = self.trainer
        self._fit.load_state_dict(saved["progress"])
        for loop in (self._fit, self._epoch, self._validation):
            loop.on_iteration_done()
        trainer.should_stop, trainer.accumulate_grad_batches = saved["should_stop"], saved["accumulate"]
        self._fit._last_train_dl_reload_epoch = saved["train_loaded_in"]
        self._set_up_validation()
        self._validation._last_val_dl_reload_epoch = saved["validation_loaded_in"]
        self._validation._seen_batches_per_dataloader.update(saved["validation_batches"])
        for callback, fields in zip(trainer.checkpoint_callbacks, saved["checkpointers"], strict=False):
            vars(callback).update(fields)

    def move_to_batch(self, done: int) -> None:
        current = self._epoch.batch_progress.current
        current.ready = current.started = current.processed = current.completed = done

    def allow_extra_steps(self, extra: int) -> None:
        if self._epoch.max_steps >= 0:
            self._epoch.max_steps += extra

    # The training data

    def on_new_loaders(self, listener: Callable[[Any], None], keep_loader_states: bool) -> None:
        """Call the listener with each new CombinedLoader, before its first `iter()`."""

        def load_states(original: Callable[[], None]) -> None:
            if keep_loader_states:
                original()
            listener(self._fit._combined_loader)

        self._wrap(self._fit, "_load_combined_loader_states", load_states)

    def before_building_loaders(self, listener: Callable[[], None]) -> None:
        def setup_data(original: Callable[[], None]) -> None:
            if self._fit._combined_loader is None or self._fit._should_reload_train_dl:
                listener()
            original()

        self._wrap(self._fit, "setup_data", setup_data)

    @property
    def fetcher(self) -> Any:
        return self._fit._data_fetcher

    def on_next_batch(self, listener: Callable[[Any], None]) -> None:
        """Call the listener once, with the next training batch as the loader gave it."""
        fetcher, base = self.fetcher, type(self.fetcher)

        def fetch(_: object) -> Any:
            fetcher.__class__ = base
            fetched = next(fetcher)
            listener(fetched[0] if isinstance(fetched, tuple) else None)
            return fetched

        fetcher.__class__ = type(base.__name__, (base,), {"__next__": fetch})

    def take_batch(self) -> Any:
        """Fetch the next batch. Return None at the epoch's end, or if `training_step` takes the iterator itself."""
        fetched = None if self.fetcher.done else next(self.fetcher, None)
        return fetched[0] if isinstance(fetched, tuple) else None

    @property
    def training_loaders(self) -> list[Any]:
        return list(self._fit._combined_loader.flattened)

    @property
    def validation_loaders(self) -> list[Any]:
        combined = self._validation._combined_loader
        return [] if combined is None else list(combined.flattened)

    def live_validation_loaders(self) -> list[bool]:
        return [torch_private.has_live_workers(loader) for loader in self.validation_loaders]

    # Logged values

    def capture_logged(self) -> dict[str, Any]:
        """Return the epoch's running means, and the values that callbacks and plateau schedulers read."""
        results = {}
        for key, result in self._epoch._results.items():
            meta, sync = result.meta, result.meta.sync
            if sync.group is None:
                described = {field.name: getattr(meta, field.name) for field in dataclasses.fields(meta)}
                results[key] = {
                    "meta": described | {"_sync": None},
                    "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
                    "is_tensor": result.is_tensor,
                    "state": _fields(result, (*_RESULT_FIELDS, *result._defaults)),
                }
        return {"results": results, "connector": _fields(self.trainer._logger_connector, _CONNECTOR_FIELDS)}

    def restore_logged(self, saved: dict[str, Any]) -> None:
        module = self._module("trainer.connectors.logger_connector.result")

        class Sync(module._Sync):  # type: ignore[misc,name-defined]
            """`sync_dist` is off with one process, so after a resize `self.log` would find its arguments changed."""

            def __eq__(self, other: Any) -> bool:
                if self.should != other.should:  # type: ignore[has-type]
                    self.should = other.should
                return True

        for key, each in saved["results"].items():
            meta = module._Metadata(**each["meta"])
            meta.sync = Sync(fn=self.trainer.strategy.reduce, **each["sync"])
            result = self._epoch._results[key] = module._ResultMetric(meta, each["is_tensor"])
            vars(result).update(each["state"])
            if not each["is_tensor"]:
                result.value = self.trainer.lightning_module.get_submodule(meta.metric_attribute)
        vars(self.trainer._logger_connector).update(saved["connector"])

    def on_values_logged(self, listener: Callable[[dict[str, Any], bool], None]) -> None:
        """Call the listener with the new values of `self.log`, and whether they come from a validation.

        It gets every value, whatever the Trainer's logging interval.
        """
        seen: dict[tuple[str, bool], Any] = {}
        names: dict[tuple[str, bool], str] = {}

        def after(on_step: bool, original: Callable[[], Any]) -> Any:
            returned = original()
            stage = self.trainer.state.stage.value
            if stage == "sanity_check":
                return returned
            results = (self._epoch if stage == "train" else self._validation)._results
            fresh = {}
            for key, result in results.items():
                value = result._forward_cache if on_step else result._computed
                # A value stays there until it is logged anew, as another tensor.
                if value is not None and seen.get(place := (key, on_step)) is not value:
                    if place not in names:
                        wanted = result.meta.on_step if on_step else result.meta.on_epoch
                        names[place] = results._forked_name(result, on_step)[1] if wanted else ""
                    seen[place] = fresh[names[place]] = value
            fresh.pop("", None)
            if fresh:
                listener(fresh, stage != "train")
            return returned

        connector = self.trainer._logger_connector
        for name in ("on_batch_end", "on_epoch_end", "update_eval_epoch_metrics"):
            self._wrap(connector, name, functools.partial(after, name == "on_batch_end"))

    def on_logger_called_directly(self, listener: Callable[[dict[str, Any]], None]) -> None:
        """Call the listener with metrics that bypass `self.log`, as LearningRateMonitor's do."""
        by_lightning = False

        def from_connector(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            nonlocal by_lightning
            by_lightning = True
            try:
                original(*args, **kwargs)
            finally:
                by_lightning = False

        def to_logger(original: Callable[..., None], metrics: dict[str, Any], *args: Any, **kwargs: Any) -> None:
            if not by_lightning:
                listener(metrics)
            original(metrics, *args, **kwargs)

        if self.trainer.logger is not None:
            self._wrap(self.trainer._logger_connector, "log_metrics", from_connector)
            self._wrap(self.trainer.logger, "log_metrics", to_logger)


def has_version(logger: Any) -> bool:
    """Return False for a CSV or TensorBoard logger that would take the next free version."""
    return getattr(logger, "_version", "") is not None


def set_logger_version(logger: Any, version: int | str) -> None:
    if hasattr(logger, "_wandb_init"):
        logger._id = logger._wandb_init["id"] = version
    else:
        logger._version = version


def open_csv_keeping_rows(logger: Any, family: str) -> None:
    """Open a CSVLogger so that it appends to its file, which it would otherwise delete."""
    writer_class = importlib.import_module(f"{family}.loggers.csv_logs").ExperimentWriter
    writer_class._check_log_dir_exists = lambda self: None
    try:
        writer = logger.experiment
    finally:
        del writer_class._check_log_dir_exists
    if Path(writer.metrics_file_path).exists():
        with open(writer.metrics_file_path, newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])
