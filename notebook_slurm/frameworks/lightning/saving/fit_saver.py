"""Saves a fit when the leader says so, and resumes it.

There are two places to save: just before a batch is fetched, and just before a validation. An order that
comes during a validation saves the state from before it, and the validation is run again on resume.
"""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from notebook_slurm.frameworks.lightning.loggers import Loggers
from notebook_slurm.frameworks.lightning.private import Internals
from notebook_slurm.frameworks.lightning.reporting import Reporter
from notebook_slurm.frameworks.lightning.save_channel import SaveChannel
from notebook_slurm.frameworks.lightning.saving import rank_states, writer
from notebook_slurm.frameworks.lightning.saving.position import DataPosition
from notebook_slurm.frameworks.lightning.saving.snapshot import Snapshots
from notebook_slurm.lifecycle.messages import AfterSave, SaveOrder
from notebook_slurm.lifecycle.states import Cause
from notebook_slurm.resume import verify

_EPOCH_IS_OVER = "end of epoch"
_SHORT_VALIDATION_SECONDS = 2  # not worth preparing to interrupt


def _digest(batch: object) -> str:
    return _EPOCH_IS_OVER if batch is None else verify.digest(batch)


@dataclass
class _Before:
    """The state from before the validation that is running."""

    state: bytes
    entries: dict[str, Any]
    weights: str
    gates_left: float
    is_checked: bool = False


class FitSaver:
    def __init__(self, channel: SaveChannel, internals: Internals, loggers: Loggers, reporter: Reporter | None) -> None:
        self.after_save = AfterSave.CONTINUE
        self._channel, self._internals, self._loggers, self._reporter = channel, internals, loggers, reporter
        self._trainer = internals.trainer
        self._writer = writer.Writer(channel, internals)
        self._position = DataPosition(internals, is_resuming=channel.resumes_from is not None)
        self._to_resume: tuple[dict[str, Any], int, dict[str, Any]] | None = None
        self._before: _Before | None = None
        self._validation_seconds = math.inf
        self._on_next_batch: list[Callable[[str], None]] = []
        if channel.resumes_from:
            internals.drop_learning_rate_finders()  # the rate that it found is in the checkpoint
            internals.on_checkpoint_read(self._read)
        internals.before_fit_start(self._set_up)
        internals.before_training(self._enter_loops)

    @property
    def _is_sharded(self) -> bool:
        return not self._internals.saves_one_plain_file()

    def _set_up(self) -> None:
        self._writer.note_beginnings()
        self._snapshots = Snapshots(self._internals, self._position, self._is_sharded)

    def _enter_loops(self) -> None:
        if self._to_resume:
            self._internals.skip_sanity_check()
        self._internals.after_train_start(self._start)
        self._internals.around_batch(self._batch)
        self._internals.around_validation(self._validation)
        self._internals.before_validation_batch(self._validation_batch)

    def _start(self) -> None:
        self._snapshots.begin_training()
        self._channel.announce_loop()

    def _batch(self, train: Callable[[], None]) -> None:
        if self._to_resume and self._resume() == "validation":
            return
        if not self._internals.is_accumulating:
            if self._snapshots.parallel:
                self._snapshots.parallel.stop_watching()
            if order := self._channel.save_order():
                self._save(order, self._freeze("batch"), {})
        if self._on_next_batch:
            self._internals.on_next_batch(self._report_next_batch)
        train()
        if self._reporter:
            self._reporter.progress()

    # Saving

    def _weights(self) -> str:
        return "" if self._is_sharded else verify.sample_of_weights(self._trainer.lightning_module)

    def _freeze(self, before: str) -> bytes:
        extra = {"before": before, "loggers": self._loggers.capture(), "weights": self._weights()}
        return verify.to_bytes(self._snapshots.capture() | extra)

    def _save(self, order: SaveOrder, state: bytes, entries: dict[str, Any]) -> None:
        self._loggers.flush()
        self.after_save = self._writer.write(order, state, entries)
        record = functools.partial(self._channel.record_next_batch, self._writer.last_name)
        if self.after_save is AfterSave.CONTINUE:
            if self._before is None:
                self._on_next_batch.append(record)
            elif self._internals.fetcher.done:
                record(_EPOCH_IS_OVER)
            return
        record(self._peek(verify.load(state, self._trainer.strategy.root_device)))
        if self.after_save is AfterSave.STOP:
            self._internals.run_end_of_training_hooks()
        raise self._internals.exit_exception()

    def _peek(self, state: dict[str, Any]) -> str:
        """Return the hash of the batch that follows this state. That uses the batch up."""
        self._snapshots.generators().restore(state["random"])
        return _digest(self._internals.take_batch())

    def _report_next_batch(self, batch: Any) -> None:
        digest = _digest(batch)
        while self._on_next_batch:
            self._on_next_batch.pop(0)(digest)

    def _validation(self, validate: Callable[[], None]) -> None:
        # Every rank must pass the same number of gates, so the one with the fewest batches sets it.
        gates = sum(self._trainer.num_val_batches) if self._validation_seconds > _SHORT_VALIDATION_SECONDS else 0
        if self._is_sharded or self._internals.is_accumulating:
            gates = 0
        elif self._channel.world_size > 1:
            gates = min(rank_states.gather(gates if math.isfinite(gates) else 0, self._channel.world_size))
        if gates:
            entries = self._internals.capture_checkpoint_entries()
            self._before = _Before(self._freeze("validation"), entries, self._weights(), gates)
        began = time.monotonic()
        validate()
        self._before, self._validation_seconds = None, time.monotonic() - began
        if self._reporter:
            self._reporter.validated()

    def _validation_batch(self) -> None:
        if (before := self._before) is None or before.gates_left <= 0:
            return
        # Weight averaging validates with other weights than those that it trains.
        if not before.is_checked and self._weights() != before.weights:
            self._before = None
            return
        before.is_checked = True
        before.gates_left -= 1
        if order := self._channel.save_order():
            self._save(order, before.state, before.entries)

    def save_result(self, for_later_code: bool = False) -> str:
        """Save the fit as it has ended, and return the checkpoint's name."""
        state = verify.to_bytes(self._snapshots.capture_end()) if for_later_code else None
        self._writer.write(SaveOrder(Cause.RESULT), state, {})
        return self._writer.last_name

    def close_loggers(self) -> None:
        self._loggers.close(
            finished=self.after_save is not AfterSave.EXIT, left_early=self.after_save is not AfterSave.CONTINUE
        )

    # Resuming

    def _read(self, checkpoint: dict[str, Any]) -> None:
        state = verify.load(rank_states.of_rank(checkpoint, self._channel.rank), self._trainer.strategy.root_device)
        self._to_resume = (state, rank_states.count(checkpoint), checkpoint.get("state_dict", {}))
        self._position.build_with = state["data"]["built_with"]
        # At its last step Lightning would call the fit done, and leave out the validation that was cut short.
        self._extra_steps = int(checkpoint.get("global_step") == self._trainer.max_steps)
        self._internals.allow_extra_steps(self._extra_steps)

    def _resume(self) -> str:
        """Restore the saved state, and return what comes next: "batch" or "validation"."""
        assert self._to_resume
        (state, world_size, weights), self._to_resume = self._to_resume, None
        self._internals.allow_extra_steps(-self._extra_steps)
        if self._weights() != state["weights"]:  # a start-up hook has initialised them again
            self._trainer.lightning_module.load_state_dict(weights, strict=False)
        differing = self._snapshots.restore(state, world_size)
        before = str(state["before"])
        if self._channel.is_resumed:  # a fork's loggers start empty
            self._loggers.restore(state["loggers"], self._internals.logger_step + (before == "validation"))
        if self._reporter:
            self._reporter.progress()
        expected = self._channel.expected_batch() if world_size == self._channel.world_size else None

        doubts = state.get("doubts", [])  # formats 1 and 2 have none

        def report(digest: str | None) -> None:
            if digest != expected:
                differing.append("the next batch is not the one that would have come")
            everyones = rank_states.gather((differing, expected is not None), self._channel.world_size)
            text = verify.describe_resume(
                self._trainer.global_step, [each for found, _ in everyones for each in found], doubts
            )
            if not doubts and not any(found for found, _ in everyones) and not all(checked for _, checked in everyones):
                text = (
                    f"resumed at step {self._trainer.global_step:,}; the next batch was not recorded, so is unchecked"
                )
            if self._channel.rank == 0 and self._channel.is_resumed:
                self._channel.note(text)

        if before == "batch":
            self._on_next_batch.append(lambda digest: report(expected and digest))
        elif expected is None or self._internals.fetcher.done:
            report(expected and _EPOCH_IS_OVER)
        else:
            report(self._peek(state))
            self._snapshots.restore_data(state)
        return before
