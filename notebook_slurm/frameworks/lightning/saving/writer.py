"""Writes ordinary Lightning checkpoints, with every rank's extra state under one more key."""

import functools
from typing import Any

from notebook_slurm.frameworks.lightning import fork_start
from notebook_slurm.frameworks.lightning.private import Internals
from notebook_slurm.frameworks.lightning.save_channel import SaveChannel
from notebook_slurm.frameworks.lightning.saving import rank_states
from notebook_slurm.lifecycle.messages import AfterSave, CheckpointDetails, SaveOrder
from notebook_slurm.lifecycle.states import Cause
from notebook_slurm.resume import verify


class Writer:
    def __init__(self, channel: SaveChannel, internals: Internals) -> None:
        self._channel, self._internals = channel, internals
        self._count = 0
        self.last_name = ""
        self._beginnings: dict[str, Any] = {}

    def note_beginnings(self) -> None:
        """Note the optimizers' first settings, before a checkpoint is loaded into them."""
        self._beginnings = fork_start.beginnings(self._internals.trainer)

    def write(self, order: SaveOrder, state: bytes | None, entries: dict[str, Any]) -> AfterSave:
        """Save on every rank, and return what the fit is to do next. `entries` replace the checkpoint's own."""
        channel, trainer = self._channel, self._internals.trainer
        self._count += 1
        self.last_name = f"step-{trainer.global_step}-a{channel.attempt_number}.{self._count}.ckpt"
        path = channel.checkpoint_folder / self.last_name
        checkpoint = self._internals.dump_checkpoint() | entries | {fork_start.KEY: self._beginnings}
        if state is not None:
            every_rank_writes = not self._internals.saves_one_plain_file()
            checkpoint[rank_states.KEY] = rank_states.collect(
                state, channel.rank, channel.world_size, every_rank_writes
            )
        is_result = order.cause is Cause.RESULT
        details = CheckpointDetails(trainer.global_step, keep=is_result, resumable=not is_result)
        if self._internals.saves_one_plain_file():
            return channel.save(
                order, path, functools.partial(verify.write, checkpoint) if channel.rank == 0 else None, details
            )
        # It counts only once it is announced, so the strategy may write in place.
        trainer.strategy.save_checkpoint(checkpoint, path)
        trainer.strategy.barrier()
        return channel.save(order, path, None, details)
